"""Validation of the queries that a caller passes to `reset`. The graph kernels do not check bounds."""

import numpy as np
from numpy.typing import ArrayLike

from kgrl.graph.csr import Graph
from kgrl.graph.queries import ALL, EXTRA_MASK, NONE, SOURCE_MASK, TARGET_MASK, QueryBatch

COLUMN_NAMES = ("source", "directed relation", "target", "extra mask")


def validate_queries(
    queries: QueryBatch | ArrayLike, graph: Graph, query_count: int, rng: np.random.Generator
) -> QueryBatch:
    """Return `queries` as a batch, or raise ValueError unless they are `query_count` rows of indices of `graph`.

    An omitted target or extra mask is `NONE`. Plain rows get their seed from `rng`.
    """
    if not isinstance(queries, QueryBatch):
        queries = QueryBatch(np.asarray(queries), seed=int(rng.integers(1, 2**62)))
    given_rows = np.atleast_2d(queries.rows)
    if given_rows.dtype.kind not in "iu" or given_rows.shape not in [(query_count, width) for width in (2, 3, 4)]:
        raise ValueError(
            f'options["questions"] must be {query_count} integer rows of (source, directed relation) with an optional '
            f"target and extra mask, not {given_rows.dtype} in shape {given_rows.shape}."
        )
    column_count = given_rows.shape[1]
    minimums = [0, 1, NONE, ALL][:column_count]
    maximums = ([graph.num_entities - 1, graph.num_directed_relations - 1] * 2)[:column_count]
    checked_rows = given_rows.astype(np.int64)
    extra_mask = checked_rows[:, EXTRA_MASK:]
    for entity_mask in (TARGET_MASK, SOURCE_MASK):
        extra_mask[(extra_mask - ALL) // SOURCE_MASK * SOURCE_MASK == entity_mask] -= entity_mask
    is_out_of_range = (checked_rows < minimums) | (checked_rows > maximums)
    if is_out_of_range.any():
        row, column = np.argwhere(is_out_of_range)[0]
        raise ValueError(
            f'options["questions"], row {row}: the {COLUMN_NAMES[column]} is {given_rows[row, column]}, '
            f"but in the training graph it must be from {minimums[column]} to {maximums[column]}."
        )
    rows = np.full((query_count, len(COLUMN_NAMES)), NONE, np.int32)
    rows[:, :column_count] = given_rows
    return QueryBatch(rows, queries.seed)
