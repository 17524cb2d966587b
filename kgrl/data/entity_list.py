"""Reads a list of entities, such as a `--candidates` file, and resolves it to indices."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kgrl.data.readers.decoding import FilePath, read_bytes
from kgrl.data.readers.formats import read_tables
from kgrl.data.readers.headers import normalize_header
from kgrl.data.readers.in_memory import convert_object
from kgrl.data.readers.table import Table
from kgrl.data.review_validation import find_originals
from kgrl.data.source import InputFile
from kgrl.data.vocabulary import Vocabulary
from kgrl.errors import KgrlError, format_suggestion
from kgrl.layout import Layout

log = logging.getLogger(__name__)

EntityList = FilePath | Iterable[str] | None
"""A file, a data frame, or ids and names."""
MAX_DISPLAYED_UNKNOWN = 10
_QUOTED_LINE = re.compile(rb'^(\xef\xbb\xbf)?"', re.MULTILINE)
_ID_HEADERS = ("id", "identifier", "entity", "entityid", "nodeid", "candidate", "candidates")
_NAME_HEADERS = ("name", "names", "ids", "entities", "label", "title")


class _Column(NamedTuple):
    """One interpretation of a table as a list."""

    source: InputFile
    cells: list[tuple[int, str]]
    """The line number and the text of each entry."""
    has_id_header: bool = False


def read_entity_list(data: EntityList, entities: Vocabulary) -> np.ndarray:
    """Return the sorted indices of the `entities` that `data` lists, and warn about the entries that match none."""
    columns = [column for table in _read_interpretations(data) for column in _extract_columns(table, entities)]

    def compute_match_key(column: _Column) -> tuple[bool, int, int]:
        match_count = sum(entities.has_id_or_name(cell) for _, cell in column.cells)
        id_count = sum(cell in entities for _, cell in column.cells)
        return column.has_id_header and match_count > 0, match_count, id_count

    if not any(column.cells for column in columns):
        name = data if isinstance(data, str | os.PathLike) else "The candidate list"
        raise KgrlError(f"{name} has no entities. Give one id or name on each line.")
    source, cells, _ = max((column for column in columns if column.cells), key=compute_match_key)
    originals = find_originals({cell for _, cell in cells if not entities.has_id_or_name(cell)}, entities)
    indices = []
    unknown_cells = []
    for line, cell in cells:
        if entities.has_id_or_name(cell):
            try:
                indices.append(entities.index(cell))
            except KgrlError as error:  # Several entities have this name.
                raise source.make_error(str(error), line) from None
        elif len(originals.get(cell, ())) == 1:
            indices.append(entities.index(originals[cell][0]))
        elif not cell.startswith("#"):
            unknown_cells.append((line, cell))
    if restored := {cell: ids[0] for cell, ids in originals.items() if len(ids) == 1}:
        cell, id_ = min(restored.items())
        source.warn_inferred(f'restoring {len(restored):,} ids that a spreadsheet changed: "{cell}" is "{id_}".')
    if not indices:
        listing = _format_unknown_cells(unknown_cells, entities)
        raise source.make_error(f"no entry is an id or a name of the model's entities.{listing}")
    if unknown_cells:
        counts = f"{len(unknown_cells):,} of {len(unknown_cells) + len(indices):,}"
        listing = _format_unknown_cells(unknown_cells, entities)
        log.warning(f"{source.name}: ignoring {counts} entries, which are not entities of the model.{listing}")
    return np.unique(indices)


def has_type_header(table: Table, column_count: int, entities: Vocabulary) -> bool:
    """Return whether the first `column_count` columns have a type name and no entity in row 0, and an entity below."""
    cells = (cell for column in table.columns[:column_count] for cell in column)
    return is_type_header(table.get_row(0)[:column_count], entities) and any(map(entities.has_id_or_name, cells))


def is_type_header(cells: Sequence[str], entities: Vocabulary) -> bool:
    """Return whether `cells` have a type name, in any case, and no entity."""
    if any(map(entities.has_id_or_name, cells)):
        return False
    return not set(map(str.casefold, entities.type_counts)).isdisjoint(map(str.casefold, cells))


def _read_interpretations(data: Any) -> list[Table]:
    """Return the tables of `data`. Text is read with each delimiter and as whole lines: a name may have a comma."""
    if hasattr(data, "columns"):
        return [convert_object(data)]
    if not isinstance(data, str | os.PathLike):
        if not isinstance(data, Iterable):
            raise KgrlError(f"candidates must be a file, a data frame or a list of ids, not {data!r}.")
        return [Table.from_columns(InputFile("candidates", "Python"), [("id", data)])]
    path = Path(data)
    content = read_bytes(path)
    with suppress(ValueError):  # It is not JSON.
        if isinstance(values := json.loads(content), list) and all(isinstance(value, str | int) for value in values):
            return [Table.from_columns(InputFile(str(path), "JSON"), [("id", values)])]
    delimiters = [delimiter for delimiter in "\t,;|" if delimiter.encode() in content]
    if "\t" not in delimiters and not _QUOTED_LINE.search(content):
        delimiters.insert(0, "\t")
    tables = []
    for delimiter in delimiters:
        with suppress(KgrlError):  # The quotation marks may be valid only with another delimiter.
            tables += read_tables(path, Layout(delimiter=delimiter))
        if tables and not tables[0].source.format.endswith("text"):
            break
    return tables or read_tables(path, Layout(delimiter=","))


def _extract_columns(table: Table, entities: Vocabulary) -> Iterator[_Column]:
    """Yield each column of `table` without its header and, if `table` has a single row, that row."""
    if not len(table):
        return
    first_row = table.get_row(0)
    if len(table) == 1 and not table.has_header:
        yield _Column(table.source, [(table.lines[0], cell) for cell in first_row if cell])
    has_header = (
        table.has_header
        or has_type_header(table, len(first_row), entities)
        or (
            not any(map(entities.has_id_or_name, first_row))
            and any(normalize_header(cell) in (*_ID_HEADERS, *_NAME_HEADERS) or not cell for cell in first_row)
        )
    )
    for header, column in zip(first_row, table.columns, strict=True):
        if has_header and not header and len(first_row) > 1:
            continue  # The index that pandas writes, which numeric ids would match.
        cells = [(line, cell) for line, cell in zip(table.lines, column, strict=True) if cell]
        is_id_header = has_header and normalize_header(header) in _ID_HEADERS
        yield _Column(table.source, cells[1:] if has_header else cells, is_id_header)


def _format_unknown_cells(cells: list[tuple[int, str]], entities: Vocabulary) -> str:
    options = [*entities.ids, *entities.names]
    lines = [
        f'\n  line {line}: "{cell[:80]}".{format_suggestion(cell[:80], options)}'
        for line, cell in cells[:MAX_DISPLAYED_UNKNOWN]
    ]
    if len(cells) > MAX_DISPLAYED_UNKNOWN:
        lines.append(f"\n  and {len(cells) - MAX_DISPLAYED_UNKNOWN:,} more")
    return "".join(lines)
