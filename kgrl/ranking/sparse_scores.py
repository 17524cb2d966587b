"""Scores for a subset of the candidate entities of each query in a batch."""

from typing import NamedTuple

import numpy as np

from kgrl.graph.packed_keys import find_keys, pack_keys
from kgrl.graph.segment_ops import find_segment_starts, segment_rank


class SparseScores(NamedTuple):
    """Scored candidates, sorted by query index and then by entity."""

    query_C: np.ndarray
    entity_C: np.ndarray
    score_C: np.ndarray

    @classmethod
    def from_unsorted(cls, query_C: np.ndarray, entity_C: np.ndarray, score_C: np.ndarray) -> SparseScores:
        order = np.argsort(pack_keys(query_C, entity_C))
        return cls(query_C[order], entity_C[order], score_C[order])

    @classmethod
    def top_k(cls, score_QN: np.ndarray, k: int) -> SparseScores:
        """Return the `k` highest scores of each row, omitting -inf and NaN. Ties go to the lowest entity index."""
        k = min(k, score_QN.shape[1])
        block_size = max(1, score_QN.shape[1] // (4 * k))
        entity_QK = np.empty((len(score_QN), k), np.int64)
        for entity_K, score_N in zip(entity_QK, score_QN, strict=True):
            # The k-th largest of the blocks' maxima is a lower bound, which leaves little more than k entities.
            maxima = np.fmax.reduce(
                score_N[: len(score_N) // block_size * block_size].reshape(block_size, -1), initial=-np.inf
            )
            entities = np.flatnonzero(~(score_N < np.partition(maxima, -k)[-k]))
            scores = np.fmax(score_N[entities], -np.inf)  # Maps NaN to -inf.
            threshold = np.partition(scores, -k)[-k]
            is_selected = scores > threshold
            is_selected[np.flatnonzero(scores == threshold)[: k - np.count_nonzero(is_selected)]] = True
            entity_K[:] = entities[is_selected]
        query_C = np.arange(len(score_QN)).repeat(k)
        entity_C = entity_QK.ravel()
        selected = cls(query_C, entity_C, score_QN[query_C, entity_C])
        return selected.select(selected.score_C > -np.inf)

    @property
    def keys(self) -> np.ndarray:
        return pack_keys(self.query_C, self.entity_C)

    def select(self, keep_mask_C: np.ndarray) -> SparseScores:
        return SparseScores(*(column[keep_mask_C] for column in self))

    def compute_ranks(self) -> np.ndarray:
        """Return each candidate's zero-based rank within its query, by descending score."""
        return segment_rank(-self.score_C, self.query_C)

    def find_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return the candidate index of each packed key in `keys`, or -1 where it is absent."""
        return find_keys(self.keys, keys)

    def log_softmax(self) -> np.ndarray:
        """Return the log-softmax of the scores within each query."""
        starts = find_segment_starts(self.query_C)
        sizes = np.bincount(self.query_C)[self.query_C[starts]]
        shifted_C = self.score_C - np.repeat(np.maximum.reduceat(self.score_C, starts), sizes).astype(np.float64)
        return shifted_C - np.repeat(np.log(np.add.reduceat(np.exp(shifted_C), starts)), sizes)
