"""Extraction of names, descriptions and types from a table of entities or relations."""

import re
from collections.abc import Container, Iterable
from statistics import median

from kgrl.data.readers.columns import detect_fact_header
from kgrl.data.readers.headers import (
    MAX_HEADER_SEARCH_ROWS,
    get_column_index,
    get_data_rows,
    normalize_header,
    prefix_id_space,
    strip_type_suffix,
)
from kgrl.data.readers.review_table import is_review_table
from kgrl.data.readers.table import Table
from kgrl.data.readers.typed_ids import NO_TYPE_COLUMN, find_type_column, parse_types, prefix_types
from kgrl.data.source import InputFile
from kgrl.data.vocabulary import Metadata, unite_types
from kgrl.errors import KgrlError
from kgrl.layout import Layout

_ROLES = {
    "id": ("id", "entityid", "relationid", "nodeid", "identifier", "entity", "relation"),
    "name": ("name", "entityname", "relationname", "label", "title"),
    "description": ("description", "desc", "definition", "text"),
}
_NODE_TYPE_COLUMNS = {"~label", ":LABEL", ":label", "_labels"}
"""In a graph database export, these columns hold a node's type, not its name."""
_PLURAL_TYPE_NAMES = ("types", "nodetypes", "entitytypes", "kinds", "categories")
_LABEL_NAMES = ("labels", "label", "nodelabels", "nodelabel")
"""These columns usually hold names. They hold types if another column has the names and their values repeat."""
_HEADER_HINT = "Name the columns id, name, description and type in a header line."
MAX_MEDIAN_NAME_LENGTH = 60


def extract_metadata(table: Table, role: str, layout: Layout, known_ids: Container[str] = ()) -> Metadata:
    """Return each id's metadata. Without a header, the columns are id, name and description.

    An id may have several rows that differ only in their types. `known_ids` are the entities of a model that the
    table will update: if they are spelled "type:id", so are its ids.
    """
    if not table:
        raise KgrlError(f"{table.source.name} is empty. Give one id per line, with a name, a description or a type.")
    if is_review_table(table):
        raise table.source.make_error(f"a review file cannot create or name {role}. Give it as a file of facts.")
    table, columns = _select_columns(
        table, layout if role == "entities" else Layout(type_column=NO_TYPE_COLUMN), known_ids
    )
    blank_column = [""] * len(table)
    types = parse_types(columns.get("type", blank_column))
    entries = zip(columns.get("name", blank_column), columns.get("description", blank_column), types, strict=True)
    metadata: Metadata = {}
    for row, (id_, entry) in enumerate(zip(columns["id"], entries, strict=True)):
        if (earlier_entry := metadata.setdefault(id_, entry)) == entry:
            continue
        if earlier_entry[:2] != entry[:2]:
            first_line = table.lines[columns["id"].index(id_)]
            raise table.make_error(row, f'"{id_}" has a different name or description on line {first_line}. Keep one.')
        metadata[id_] = (*entry[:2], unite_types(earlier_entry[2], entry[2]))
    table.source.role = role
    table.source.row_count = len(table)
    return metadata


def check_type_column_used(layout: Layout, sources: Iterable[InputFile]) -> None:
    """Raise if `layout.type_column` names a column, but none of `sources` is a table of entities."""
    if layout.type_column not in (None, NO_TYPE_COLUMN) and all(source.role != "entities" for source in sources):
        raise KgrlError(
            f'--type-column "{layout.type_column}" is for a table of entities, and there is none. Give one with '
            "--entities. In a table of facts, name the columns of types head_type and tail_type."
        )


def detect_metadata_header(table: Table) -> int | None:
    """Return the index of the row that names an id column, or None."""
    for row in range(min(len(table), MAX_HEADER_SEARCH_ROWS)):
        cells = table.get_row(row)
        indices = _match_roles(cells)
        has_other_role = len(indices) > 1 or _find_named_type_column(cells) is not None
        # "entity" alone can be an id, as in WordNet.
        if "id" in indices and (has_other_role or (row == 0 and normalize_header(cells[indices["id"]]) != "entity")):
            return row
        if sum(map(bool, cells)) > 1:
            break
    return None


def has_metadata_columns(header: list[str]) -> bool:
    """Return whether `header` names at least two of id, name and description, or a node type column."""
    return len(_match_roles(header)) > 1 or not _NODE_TYPE_COLUMNS.isdisjoint(header)


def _select_columns(table: Table, layout: Layout, known_ids: Container[str]) -> tuple[Table, dict[str, list[str]]]:
    """Return the data rows of `table`, and the column of each role that it has."""
    source = table.source
    header_row = detect_metadata_header(table)
    if header_row is None:
        return table, _select_headerless_columns(table, layout)
    header = table.get_row(header_row)
    body = get_data_rows(table, header_row)
    indices = _match_roles(header)
    is_node_export = not _NODE_TYPE_COLUMNS.isdisjoint(header)
    if layout.name_column:
        indices["name"] = get_column_index(table, header, layout.name_column, "--name-column")
    if layout.type_column is None:
        if (type_index := _detect_type_column(body, header, indices)) is not None:
            indices["type"] = type_index
    elif layout.type_column != NO_TYPE_COLUMN:
        type_index = get_column_index(table, header, layout.type_column, "--type-column")
        if type_index == indices["id"]:
            raise source.make_error(f'--type-column "{layout.type_column}" is the id column. Name another column.')
        other_indices = {role: index for role, index in indices.items() if index != type_index}
        other_cells = ["" if index == type_index else cell for index, cell in enumerate(header)]
        indices = _match_roles(other_cells) | other_indices | {"type": type_index}
    if "name" not in indices and is_node_export and _has_short_cells(body, indices.get("description")):
        indices["name"] = indices["description"]
    if indices.keys() <= {"id", "type"} and detect_fact_header(table):
        cause = f"{table.format_row(header_row)} is a header of facts, but this file is read for names."
        raise table.make_error(header_row, f"{cause} Name it edges, or pass it as a file of facts.")
    if len(indices) == 1 or (indices.keys() == {"id", "type"} and len(header) > 2 and not is_node_export):
        source.warn_inferred("it is read as a list of entities without names. If it holds facts, specify --columns.")
    source.inferred.append(", ".join(f'{role} is "{header[index]}"' for role, index in indices.items()))
    unused_names = [strip_type_suffix(cell) for i, cell in enumerate(header) if cell and i not in indices.values()]
    if unused_names:
        hint = "--name-column takes names from one, and --type-column types"
        source.dropped.append(f"the columns {', '.join(unused_names)}; {hint}")
    columns = {role: body.columns[index] for role, index in indices.items()}
    body.require_ids(columns["id"], "id")
    if "type" in indices and header[indices["type"]] == "_labels":  # APOC writes ":Person:Actor".
        columns["type"] = [cell.replace(":", ";") if cell.startswith(":") else cell for cell in columns["type"]]
    id_column_name = header[indices["id"]]
    if id_column_name.startswith("name:") and "name" not in indices:
        columns["name"] = columns["id"]
    columns["id"] = prefix_id_space(id_column_name, columns["id"])
    type_index = find_type_column(header, "", "entity", "node")
    if layout.type_column not in (None, NO_TYPE_COLUMN):
        type_index = indices["type"]
    if type_index is not None and layout.typed_ids is not False:
        typed_ids = map("{}:{}".format, body.columns[type_index], columns["id"])
        if layout.typed_ids or (known_ids and any(map(known_ids.__contains__, typed_ids))):
            columns["id"] = prefix_types(body, columns["id"], type_index)
    return body, columns


def _detect_type_column(body: Table, header: list[str], indices: dict[str, int]) -> int | None:
    """Return the index of the column of types, among those that have no role in `indices`."""
    header = ["" if index in indices.values() else cell for index, cell in enumerate(header)]
    if (type_index := _find_named_type_column(header)) is not None:
        return type_index
    names = list(map(normalize_header, header))
    for index in (names.index(name) for name in _LABEL_NAMES if name in names and "name" in indices):
        cells = list(filter(None, body.columns[index]))
        if cells and 2 * len(set(cells)) <= len(cells):
            return index
    return None


def _find_named_type_column(header: list[str]) -> int | None:
    """Return the index of a graph database's label column, or else of a column named like type, kind or category."""
    reserved_indices = [index for index, cell in enumerate(header) if cell in _NODE_TYPE_COLUMNS]
    plural_indices = [index for index, cell in enumerate(header) if normalize_header(cell) in _PLURAL_TYPE_NAMES]
    indices = [*reserved_indices, find_type_column(header, "", "entity", "node"), *plural_indices]
    return next((index for index in indices if index is not None), None)


def _select_headerless_columns(table: Table, layout: Layout) -> dict[str, list[str]]:
    """Return the columns of `table` as id, name and description, apart from the one numbered `layout.type_column`.

    Raise if `table` has a header without an id column, or has more columns.
    """
    cells = table.get_row(0)
    names_text_column = not {"name", "description"}.isdisjoint(map(normalize_header, cells[1:]))
    if table.has_header or len(_match_roles(cells)) > 1 or names_text_column:
        raise table.make_error(0, f"the header {table.format_row(0)} has no id column. {_HEADER_HINT}")
    roles = list(_ROLES)
    if layout.type_column and layout.type_column != NO_TYPE_COLUMN:
        if not layout.type_column.isdecimal() or not 2 <= int(layout.type_column) <= len(cells):
            cause = f'--type-column is "{layout.type_column}", but there is no header with an id column.'
            raise table.source.make_error(f"{cause} Give the number of a column after the first. {_HEADER_HINT}")
        roles.insert(int(layout.type_column) - 1, "type")
    if len(cells) > len(roles):
        row = next(row for row, cell in enumerate(table.columns[-1]) if cell)
        raise table.make_error(row, f"{table.format_row(row)} has more than {len(roles)} columns. {_HEADER_HINT}")
    table.require_ids(table.columns[0], "id")
    return dict(zip(roles, table.columns, strict=False))


def _match_roles(header: list[str]) -> dict[str, int]:
    """Return the column index of each role that `header` names."""
    names = ["" if cell in _NODE_TYPE_COLUMNS else normalize_header(cell) for cell in header]
    matches = {role: [names.index(alias) for alias in aliases if alias in names] for role, aliases in _ROLES.items()}
    # A graph database's reserved id column takes precedence over a property called "id".
    reserved_id_indices = [
        index for index, cell in enumerate(header) if cell in ("~id", "_id") or re.search(r":ID|:id\b", cell)
    ]
    matches["id"] = reserved_id_indices + matches["id"]
    return {role: indices[0] for role, indices in matches.items() if indices}


def _has_short_cells(table: Table, column_index: int | None) -> bool:
    lengths = [] if column_index is None else [len(cell) for cell in table.columns[column_index] if cell]
    return bool(lengths) and median(lengths) <= MAX_MEDIAN_NAME_LENGTH
