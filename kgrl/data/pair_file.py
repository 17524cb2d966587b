"""Reads the input of `score`: a fact or a pair of entities on each row. A bad row is kept, with its cause."""

import json
import os
from collections.abc import Iterator, Sized
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from kgrl.data.dataset import Dataset
from kgrl.data.entity_list import has_type_header
from kgrl.data.loader import Data, read_facts
from kgrl.data.readers import rdf
from kgrl.data.readers.columns import ColumnMapping, detect_fact_header, find_columns
from kgrl.data.readers.decoding import get_suffix, read_bytes
from kgrl.data.readers.formats import read_tables
from kgrl.data.readers.headers import get_column_stem, normalize_header, prefix_id_space
from kgrl.data.readers.in_memory import convert_object
from kgrl.data.readers.review_table import KEY_COLUMN, find_review_column, is_review_table, restore_ids, unescape_table
from kgrl.data.readers.table import Table
from kgrl.data.readers.typed_ids import find_type_column
from kgrl.errors import KgrlError
from kgrl.layout import Layout

MAX_ROWS = 1_000_000
_AMBIGUOUS_RELATION_COLUMNS = ("label", "type")
"""In a list of pairs, a column with one of these names more often holds a class than a relation."""


class PairRow(NamedTuple):
    line: int
    head: str
    relation: str
    """Empty if it is left out."""
    tail: str
    extra: dict[str, Any]
    """The row's other columns."""
    error: str | None = None


def read_pairs(data: Data, layout: Layout, dataset: Dataset) -> list[PairRow]:
    """Return each row of `data` below its header. The ids of `dataset` decide whether a column holds relations."""
    if layout.relation:
        dataset.relations.index(layout.relation)  # It raises for an unknown relation, which would fail every row.
    if isinstance(data, str | os.PathLike) and get_suffix(Path(data)) in rdf.SUFFIXES:
        data = read_facts(data, keep_duplicates=True)
    if isinstance(data, Iterator | list | tuple):
        data = _pad_pairs(list(data))
    table = _read_table(data, layout)
    records = _read_typed_records(data, table)
    is_file = isinstance(data, str | os.PathLike)
    row_count = len(records or (data if isinstance(data, Sized) and not is_file and not isinstance(data, dict) else ()))
    if max(row_count, len(table) - 1) > MAX_ROWS:
        raise KgrlError(f"{table.source.name} has more than {MAX_ROWS:,} rows, which is the limit. Score it in parts.")
    rows_by_line = {}
    first_line = 1
    if table:
        if is_review := table.has_header is not False and is_review_table(table):
            table = unescape_table(table)
        header_row, indices = _find_pair_columns(table, layout, dataset)
        if header_row is not None:
            first_line = table.lines[header_row] + 1
            key_index = find_review_column(table, table.get_row(header_row), KEY_COLUMN) if is_review else None
            if key_index is not None:
                table = restore_ids(table, key_index, indices)
        rows_by_line = {row.line: row for row in _extract_rows(table, header_row, indices, layout, dataset, records)}
    lines = range(first_line, max(row_count, max(rows_by_line, default=0)) + 1)
    continued_lines = _find_continued_lines(table) if is_file and not records else set()
    blank_row = PairRow(0, "", "", "", {}, "The row is blank.")
    return [
        rows_by_line.get(line) or blank_row._replace(line=line)
        for line in lines
        if line in rows_by_line or line not in continued_lines
    ]


def _pad_pairs(rows: list[Any]) -> list[Any]:
    """Give each (head, tail) of `rows` an empty relation, if other rows have one."""
    is_pair = [isinstance(row, list | tuple) and len(row) == 2 for row in rows]
    if all(is_pair):
        return rows
    return [(row[0], "", row[1]) if pair else row for row, pair in zip(rows, is_pair, strict=True)]


def _read_table(data: Data, layout: Layout) -> Table:
    if not isinstance(data, str | os.PathLike):
        return convert_object(data)
    tables = read_tables(Path(data), layout)
    if len(tables) > 1:
        tables = [table for table in tables if detect_fact_header(table)]
    if len(tables) != 1:
        raise KgrlError(f"{data} has several sheets that could hold the pairs. Choose one with --sheet.")
    table = tables[0]
    if len(table.columns) == 1 and any(" " in cell for cell in table.columns[0]):  # As in some benchmarks.
        return Table.from_rows(table.source, table.lines, map(str.split, table.columns[0]))
    return table


def _read_typed_records(data: Any, table: Table) -> list[dict[str, Any]]:
    """Return a dict for each line of `data` if its format has typed values, which `table` has converted to text."""
    import pyarrow.parquet as pq

    records: list[Any] = []
    match table.source.format:
        case "pandas" if table.has_header:
            records = data.astype(object).where(data.notna(), None).to_dict("records")
        case "Arrow":
            records = pa.table(data).to_pylist()
        case "Parquet" if Path(data).is_file():
            records = pq.read_table(pa.BufferReader(read_bytes(Path(data)))).to_pylist()
        case "JSON" if Path(data).is_file():
            content = read_bytes(Path(data)).rstrip()
            with suppress(ValueError):
                records = json.loads(content) if content.startswith(b"[") else []
            with suppress(ValueError):
                records = records or [json.loads(line.strip() or b"{}") for line in content.splitlines()]
        case "Python" if isinstance(data, list):
            records = data
    return records if all(isinstance(record, dict) for record in records) else []


def _find_pair_columns(table: Table, layout: Layout, dataset: Dataset) -> ColumnMapping:
    """Return `find_columns` for a table whose relation column is optional, and whose rows may be incomplete."""
    with_relation = replace(layout, relation=None)
    without_relation = replace(layout, relation=layout.relation or "any")
    if layout.columns:
        return find_columns(table, without_relation if layout.columns.count(",") == 1 else with_relation)
    if layout.header is not False and (detected := detect_fact_header(table)):
        header_row, indices = find_columns(table, without_relation)
        if (index := indices.get("relation")) is not None:
            name, *cells = table.columns[index][detected.row :]
            is_ambiguous = normalize_header(name) in _AMBIGUOUS_RELATION_COLUMNS
            if is_ambiguous and not any(map(dataset.relations.has_id_or_name, cells)):
                del indices["relation"]
        return ColumnMapping(header_row, indices)
    if len(table.columns) < 2:
        return ColumnMapping(0 if table.has_header or layout.header else None, {"head": 0})
    roles = ["head", "tail"]
    if len(table.columns) > 2 and not layout.relation:
        distinct_cells = set(table.columns[1])
        relation_count = sum(map(dataset.relations.has_id_or_name, distinct_cells))
        is_tuples = table.has_header is False  # They are documented as (head, relation, tail).
        if is_tuples or relation_count >= sum(map(dataset.entities.has_id_or_name, distinct_cells)):
            roles.insert(1, "relation")
    first_row = table.get_row(0)[: len(roles)]
    has_header = table.has_header or layout.header
    if table.has_header and layout.header is None:
        table.source.warn_inferred(f"{table.format_row(0)} is read as {', '.join(roles)}. Override with --columns.")
    elif table.has_header is None and layout.header is None:
        has_header = has_type_header(table, len(roles), dataset.entities)
        has_known_id = any(map(dataset.entities.has_id_or_name, first_row))
        if not has_header and not has_known_id and not any(map(dataset.relations.has_id_or_name, first_row)):
            table.source.warn_inferred(f"{table.format_row(0)} is read as data. Add --header if it is a header.")
    return ColumnMapping(0 if has_header else None, {role: index for index, role in enumerate(roles)})


def _extract_rows(
    table: Table,
    header_row: int | None,
    indices: dict[str, int],
    layout: Layout,
    dataset: Dataset,
    records: list[dict[str, Any]],
) -> Iterator[PairRow]:
    header = [""] * len(table.columns) if header_row is None else table.get_row(header_row)
    ids = {role: [""] * len(table) for role in ("head", "relation", "tail")}
    for role, index in indices.items():
        ids[role] = prefix_id_space(header[index], table.columns[index])
        type_index = find_type_column(header, get_column_stem(header[index]))
        if role != "relation" and type_index is not None and type_index not in indices.values():
            typed_ids = map("{}:{}".format, table.columns[type_index], ids[role])
            pairs = zip(typed_ids, ids[role], strict=True)
            ids[role] = [typed_id if typed_id in dataset.entities else id_ for typed_id, id_ in pairs]
    extra_columns = {}
    for index, name in enumerate(header):
        if index not in indices.values() and (name or any(table.columns[index])):
            is_new_name = name and name not in extra_columns
            extra_columns[name if is_new_name else f"{name or 'column'}_{index + 1}"] = table.columns[index]
    for row in range(0 if header_row is None else header_row + 1, len(table)):
        line = table.lines[row]
        head, relation, tail = (cells[row] for cells in ids.values())
        record = records[line - 1] if line <= len(records) else None
        extra = {
            name: record.get(name, cells[row] or None) if record else cells[row]
            for name, cells in extra_columns.items()
        }
        error = None if head and tail else f"{table.format_row(row)} has no {'tail' if head else 'head'}."
        yield PairRow(line, head, relation or layout.relation or "", tail, extra, error)


def _find_continued_lines(table: Table) -> set[int]:
    """Return the lines of a file that continue the row above them, and so are not blank rows."""
    if table.source.format == "JSON":
        return set(range(max(table.lines, default=0)))
    if not table.source.format.endswith("text"):
        return set()
    rows = zip(table.lines, map("".join, zip(*table.columns, strict=True)), strict=True)
    return {line + offset + 1 for line, text in rows for offset in range(text.count("\n"))}
