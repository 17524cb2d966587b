"""Column name matching, and the separation of header, comment and data rows."""

import re
from dataclasses import replace
from itertools import zip_longest

from kgrl.data.readers.table import Table
from kgrl.errors import format_suggestion

MAX_HEADER_SEARCH_ROWS = 10

_TYPE_SUFFIX = re.compile(r"(?<=\w):(string|int|long|short|byte|float|double|bool(ean)?|char|\w*date\w*)(\[\])?$", re.I)
_NEO4J_FIELD = re.compile(r"[^({]*:(START_ID|END_ID|ID|(?-i:TYPE))(?:\((.*)\))?(?:\{.*\})?", re.IGNORECASE)


def normalize_header(cell: str) -> str:
    """Casefold `cell` and remove spaces, punctuation and any type suffix, so that "Head ID" matches "head_id"."""
    field = _NEO4J_FIELD.fullmatch(cell)
    name = field[1] if field else strip_type_suffix(cell)
    return re.sub(r"[\W_]", "", name.casefold())


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a file or column name, split at case changes and at everything but letters."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def strip_type_suffix(cell: str) -> str:
    return _TYPE_SUFFIX.sub("", cell)


def prefix_id_space(column_name: str, ids: list[str]) -> list[str]:
    """Prefix `ids` with the Neo4j id space of `column_name`, if any: 1 under ":ID(Person)" becomes "Person:1"."""
    field = _NEO4J_FIELD.fullmatch(column_name)
    id_space = " ".join(field[2].split()) if field and field[2] else ""
    return [f"{id_space}:{id_}" for id_ in ids] if id_space else ids


def get_column_stem(column_name: str) -> str:
    """Return the part of an id column's name that its name and type columns share: "head" for "Head ID"."""
    return re.sub(r"(?<=.)(id|index|idx|name|node|entity)$", "", normalize_header(column_name))


def get_column_index(table: Table, header: list[str], column: str, option: str) -> int:
    """Return the index of `column`, a column name or 1-based number given with the command-line `option`."""
    for normalize in (str, normalize_header):  # An exact match takes precedence.
        matches = [index for index, cell in enumerate(header) if cell and normalize(cell) == normalize(column)]
        if len(matches) == 1:
            return matches[0]
    if column.isdecimal() and 1 <= int(column) <= len(table.columns):
        return int(column) - 1
    cause = f'{option} matches no unique column with "{column}".{format_suggestion(column, header)}'
    hint = f"Give a column name from {table.format_row(0)}, or a number from 1 to {len(table.columns)}."
    raise table.source.make_error(f"{cause} {hint}")


def get_data_rows(table: Table, header_row: int) -> Table:
    """Return the rows below `header_row`. Every non-empty column needs a name, except a leading data frame index."""
    header = table.get_row(header_row)
    body = table.slice_after_header(header_row)
    if header_row:
        line = table.lines[header_row]
        table.source.warn_dropped(f"line {line} is the header. The rows above it are ignored: {table.format_row(0)}.")
    for index, column in enumerate(body.columns):
        if not header[index] and any(header[:index]) and any(column):
            row = next(row for row, cell in enumerate(column) if cell)
            cause = f"{body.format_row(row)} has a cell that the header does not name."
            raise body.make_error(row, f"{cause} Quote a cell that contains the delimiter, or name the column.")
    return body


def drop_comments(table: Table) -> Table:
    """Remove the rows whose only cell starts with "#". A fact with the head "#12" has three cells and is kept."""
    if len(table.columns) < 2 or all(table.columns[1]):
        return table
    keep_mask = [not (row[0].startswith("#") and not any(row[1:])) for row in zip(*table.columns, strict=True)]
    if comment_count := keep_mask.count(False):
        table.source.dropped.append(f"{comment_count:,} comment lines")
    return table.filter_rows(keep_mask)


def attach_header(header: Table, table: Table) -> Table:
    """Prepend the first row of `header`, which was read from a separate file, to `table`."""
    pairs = zip_longest(header.get_row(0), table.columns)
    columns = [[name or "", *(column or [""] * len(table))] for name, column in pairs]
    table.source.inferred.append(f"its header is in {header.source.name}")
    return replace(table, lines=[0, *table.lines], columns=columns, has_header=True)
