"""Columns of entity types, and ids that are unique only within a type and are therefore spelled "type:id"."""

import json
import re
from collections.abc import Container, Iterable

from kgrl.data.readers.headers import normalize_header
from kgrl.data.readers.table import SQL_NULL, Table
from kgrl.data.vocabulary import Types, normalize_type, unite_types

NO_TYPE_COLUMN = "none"
"""The value of `Layout.type_column` with which no column gives types."""
_TYPE_NAMES = ("type", "nodetype", "entitytype", "kind", "category")
_OPTIONS_HINT = "Add --typed-ids if these are two entities, or --no-typed-ids if they are one."


def find_type_column(header: list[str], *stems: str) -> int | None:
    """Return the index of the column that holds the entity type for one of `stems`: "head_type" for "head"."""
    names = list(map(normalize_header, header))
    return next((names.index(stem + name) for name in _TYPE_NAMES for stem in stems if stem + name in names), None)


def parse_types(column: list[str]) -> list[Types]:
    """Return the types in each cell of `column`, which is a list in square brackets or is split at ";" and "|"."""
    types_by_cell = {}
    for cell in set(column):
        names = map(normalize_type, _split_type_cell(cell))
        types_by_cell[cell] = unite_types(name for name in names if name not in ("", SQL_NULL))
    return list(map(types_by_cell.__getitem__, column))


def _split_type_cell(cell: str) -> list[str]:
    if not (cell.startswith("[") and cell.endswith("]")):
        return re.split("[;|]", cell)
    try:
        return [str(name) for name in json.loads(cell) if name is not None]
    except ValueError, RecursionError:  # Python writes ['a', 'b'], NumPy ['a' 'b'], and Cypher [a, b].
        return re.findall(r"'(.*?)'", cell) or cell[1:-1].split(",")


def prefix_types(table: Table, ids: list[str], type_index: int) -> list[str]:
    """Return `ids` as "type:id". An id that already starts with its type is unchanged."""
    table.require_ids(table.columns[type_index], "entity type")
    pairs = zip(table.columns[type_index], ids, strict=True)
    return [id_ if id_.startswith(f"{type_}:") else f"{type_}:{id_}" for type_, id_ in pairs]


def detect_typed_ids(typed_columns: Iterable[tuple[Table, int, int]], known_ids: Container[str]) -> bool:
    """Return whether ids need their type, given each table with the index of an id column and of its type column.

    They do if `known_ids`, the entities of the model being extended, have that form, or if a number has two types.
    Any other id with two types may be one entity or two, and raises a KgrlError.
    """
    type_by_id: dict[str, str] = {}
    collisions: dict[str, tuple[Table, int, str]] = {}
    for table, id_index, type_index in typed_columns:
        for row, (id_, type_) in enumerate(zip(table.columns[id_index], table.columns[type_index], strict=True)):
            if type_ and type_by_id.setdefault(id_, type_) != type_:
                collisions.setdefault(id_, (table, row, type_))
    if any(f"{type_}:{id_}" in known_ids for id_, type_ in type_by_id.items()):
        return True
    if not collisions:
        return False
    if any(map(str.isdecimal, collisions)) and not any(id_ in known_ids for id_ in type_by_id):
        return True
    id_, (table, row, type_) = next(iter(collisions.items()))
    raise table.make_error(row, f'the id "{id_}" has the types "{type_by_id[id_]}" and "{type_}". {_OPTIONS_HINT}')
