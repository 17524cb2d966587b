"""Reindexes a table with one row for each entity, for a different entity vocabulary."""

import numpy as np

ENTITY_EMBEDDING_KEY = "entities.weight"
"""The key of the entity embeddings in the weights of the policy and of the KGE model."""
NO_EMBEDDING = -1


def reindex_rows(table: np.ndarray, row_N: np.ndarray) -> np.ndarray:
    """Return a table whose row `i` is `table[row_N[i]]`, or zeros where `row_N[i]` is `NO_EMBEDDING`."""
    reindexed = table[row_N]
    reindexed[row_N == NO_EMBEDDING] = 0
    return reindexed
