"""Reads a query file, which has an entity, a tab and a relation on each line."""

from pathlib import Path
from typing import NamedTuple

from kgrl.data.readers.decoding import FilePath
from kgrl.data.readers.formats import read_tables
from kgrl.layout import Layout


class Query(NamedTuple):
    entity: str
    relation: str
    error: str | None = None
    """The error message, if the line is malformed."""


def read_queries(path: FilePath) -> list[Query]:
    """Return a query for each line up to the last non-blank one, so that results align with the lines of `path`."""
    table = read_tables(Path(path), Layout())[0]
    cells_by_line = {line: table.get_row(row) for row, line in enumerate(table.lines)}
    queries = []
    for line in range(1, max(cells_by_line, default=0) + 1):
        entity, relation, *extra_cells = [*cells_by_line.get(line, []), "", ""]
        is_valid = entity and relation and not any(extra_cells)
        error = None if is_valid else f"{path}, line {line}: a query is an entity, a tab and a relation."
        queries.append(Query(entity, relation, error))
    return queries
