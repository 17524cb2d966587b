"""Reads several files as one export, in which each table holds facts, entity metadata or only a header."""

import re
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

from kgrl.data.discovery import PART_FILE_PATTERN
from kgrl.data.raw_graph import RawGraph
from kgrl.data.readers import rdf
from kgrl.data.readers.columns import detect_fact_header
from kgrl.data.readers.decoding import get_suffix, read_bytes
from kgrl.data.readers.facts import FactTable, extract_facts, locate_facts
from kgrl.data.readers.formats import read_tables
from kgrl.data.readers.headers import attach_header, normalize_header
from kgrl.data.readers.metadata import detect_metadata_header, extract_metadata, has_metadata_columns
from kgrl.data.readers.negatives import NO_TRUTH_COLUMN, find_truth_column, is_negatives_file
from kgrl.data.readers.review_table import is_review_table
from kgrl.data.readers.table import Table
from kgrl.data.readers.typed_ids import detect_typed_ids
from kgrl.data.source import InputFile
from kgrl.errors import KgrlError
from kgrl.layout import Layout

Export = list[RawGraph | FactTable | Table]
"""The parsed parts of one split: RDF graphs, tables of facts, and tables of entities."""


def parse_export(paths: Sequence[Path], layout: Layout) -> Export:
    """Parse `paths`, and find out what each of their tables holds."""
    parts: Export = []
    tables = []
    for path in paths:
        if (suffix := get_suffix(path)) in rdf.SUFFIXES:
            parts.append(rdf.parse_rdf(InputFile(str(path)), read_bytes(path), suffix))
        else:
            tables += _select_sheets(path, read_tables(path, layout), layout)
    tables = [table for table in tables if not _is_empty_partition(table)] or tables
    tables = [subtable for table in _attach_header_files(tables) for subtable in _split_nodes_and_edges(table)]
    return parts + [table if _is_entity_table(table, layout) else locate_facts(table, layout) for table in tables]


def resolve_layout(exports: Sequence[Export], layout: Layout, known_ids: Container[str]) -> Layout:
    """Check that `layout` fits some table of `exports`, and decide `layout.typed_ids` for all of them at once."""
    tables = [part for export in exports for part in export if isinstance(part, FactTable) and not part.is_review]
    if layout.relation and tables and all("relation" in table.indices for table in tables):
        header = tables[0].header
        head, relation, tail = (header[tables[0].indices[role]] for role in ("head", "relation", "tail"))
        cause = f'--relation is for a table without relations, but this has them in "{relation}".'
        raise tables[0].body.source.make_error(
            f"{cause} Omit it or, to ignore that column, add --columns {head},{tail}."
        )
    is_truth_column_missing = all(find_truth_column(table.body, table.header, layout) is None for table in tables)
    if layout.truth_column not in (None, NO_TRUTH_COLUMN) and tables and is_truth_column_missing:
        cause = f'--truth-column matches no unique column with "{layout.truth_column}".'
        raise tables[0].body.source.make_error(f"{cause} The columns are: {', '.join(tables[0].header)}.")
    if layout.typed_ids is not None:
        return layout
    columns = [
        (table.body, table.indices[role], index) for table in tables for role, index in table.type_indices.items()
    ]
    return replace(layout, typed_ids=detect_typed_ids(columns, known_ids))


def extract_graph(export: Export, layout: Layout, detects_negatives_files: bool) -> RawGraph:
    """Return the parts of `export` as one graph, and raise a KgrlError if none of them has a fact."""
    graphs = []
    for part in export:
        if isinstance(part, Table):
            graphs.append(RawGraph(entity_metadata=extract_metadata(part, "entities", layout), sources=[part.source]))
            continue
        graph = extract_facts(part, layout) if isinstance(part, FactTable) else part
        source = graph.sources[0]
        has_marks = graph.rejected or graph.review_rows or source.is_unlabeled or layout.truth_column == NO_TRUTH_COLUMN
        if detects_negatives_files and not has_marks and is_negatives_file(source):
            source.warn_inferred(
                f"its name says that every row is false. If not, add --truth-column {NO_TRUTH_COLUMN}."
            )
            graph = graph.reject_rows([True] * len(graph.facts))
        graphs.append(graph)
    graph = RawGraph.concatenate(graphs)
    if not graph.facts and not graph.rejected and not any(source.unsure_row_count for source in graph.sources):
        names = ", ".join(dict.fromkeys(source.file for source in graph.sources))
        raise KgrlError(f"There are only names or values in {names}. Add the fact file, or pass --columns.")
    return graph


def _is_empty_partition(table: Table) -> bool:
    is_empty = not table or (len(table) == 1 and detect_fact_header(table) is not None)
    return is_empty and bool(PART_FILE_PATTERN.match(table.source.stem))


def _is_entity_table(table: Table, layout: Layout) -> bool:
    header_row = detect_metadata_header(table) if table else None
    if header_row is None or is_review_table(table, bool(layout.columns)):
        return False
    header = table.get_row(header_row)
    column_names = set(map(normalize_header, header))
    if layout.columns and {name.strip() for name in layout.columns.split(",")} <= set(header):
        return False
    if detected := detect_fact_header(table):  # Named entities, such as events, can also have a start and an end.
        return (
            "name" in column_names and table.get_row(detected.row)[detected.candidates["head"][0]].casefold() == "start"
        )
    if "relation" in column_names:
        return False
    return has_metadata_columns(header) or not (layout.columns or "entity" in column_names)


def _select_sheets(path: Path, sheets: list[Table], layout: Layout) -> list[Table]:
    """Return the entity sheets and the one fact sheet of a workbook, and warn about the other sheets."""
    candidates = [sheet for sheet in sheets if not _is_entity_table(sheet, layout)]
    fact_sheets = candidates if len(candidates) < 2 else [sheet for sheet in candidates if detect_fact_header(sheet)]
    if len(candidates) > 1 and len(fact_sheets) != 1:
        names = ", ".join(f"[{sheet.source.sheet}]" for sheet in candidates)
        raise KgrlError(f"{path} has several sheets that could hold the facts: {names}. Choose one with --sheet.")
    ignored = [sheet for sheet in candidates if sheet is not fact_sheets[0]]
    for sheet in ignored:
        fact_sheets[0].source.warn_dropped(f"{sheet.source.name} has no known header, and is not read.")
    return [sheet for sheet in sheets if sheet not in ignored]


def _attach_header_files(tables: list[Table]) -> list[Table]:
    """Attach Neo4j's header files: "roles_header.csv" is the header of "roles.csv" and "roles-part2.csv"."""
    stems = {table: table.source.stem.casefold() for table in tables}
    headers = [table for table in tables if len(table) == 1 and "header" in stems[table] and len(tables) > 1]
    header_by_prefix = {re.sub(r"[-_ ]?headers?[-_ ]?", "", stems[header]): header for header in headers}
    result = []
    for table in tables:
        if table not in header_by_prefix.values():
            prefixes = [prefix for prefix in header_by_prefix if stems[table].startswith(prefix)]
            result.append(attach_header(header_by_prefix[max(prefixes, key=len)], table) if prefixes else table)
    return result


def _split_nodes_and_edges(table: Table) -> list[Table]:
    """Split a Neo4j export that has nodes and edges in one table. Any other table is returned whole."""
    header = table.get_row(0) if table else []
    if not {"_id", "_start", "_end", "_type"} <= set(header):
        return [table]
    start_cells = table.columns[header.index("_start")][1:]
    subtables = []
    for is_edge in (False, True):
        subtable = table.filter_rows([True, *(bool(cell) == is_edge for cell in start_cells)])
        source = table.source if is_edge else InputFile(table.source.file, table.source.format, table.source.sheet)
        nonempty_columns = [column for column in subtable.columns if any(column[1:])]
        subtables.append(replace(subtable, source=source, columns=nonempty_columns))
    return [subtable for subtable in subtables if len(subtable) > 1]
