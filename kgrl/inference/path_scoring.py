"""Scores the walks of beam search. A walk supports its candidate if its rule beats the relation's base rate."""

from typing import NamedTuple

import numpy as np

from kgrl.graph.csr import STOP
from kgrl.graph.path_quality import score_paths
from kgrl.graph.rules import RuleEvaluator, hash_rules
from kgrl.graph.segment_ops import segment_smallest_k
from kgrl.ranking.features import CandidateFeatures
from kgrl.ranking.sparse_scores import SparseScores

NUM_CHECKED_ANSWERS = 3
MAX_CHECKED_RULES = 12
"""The limit on unmined rules evaluated for an answer that has no good path."""


class PathScores(NamedTuple):
    score_W: np.ndarray
    """The `score_paths` value of each walk of the beam search."""
    is_supported_C: np.ndarray

    @classmethod
    def from_features(cls, features: CandidateFeatures, scores: SparseScores, evaluator: RuleEvaluator) -> PathScores:
        search_result = features.search_result
        steps_WH2 = search_result.steps_WH2
        candidate_W = search_result.candidate_W
        statistics_W, is_simple_W = features.path_statistics
        search_index_C = search_result.scores.find_indices(scores.keys)
        relation_W = features.relation_Q[search_result.scores.query_C[candidate_W]]
        base_rate_W = evaluator.base_rate[relation_W]
        has_edges_W = steps_WH2[:, 0, 0] != STOP
        score_W = np.where(has_edges_W, score_paths(statistics_W, base_rate_W, steps_WH2), 0)

        def compute_supported_mask() -> np.ndarray:
            return np.append(np.maximum.reduceat(score_W, search_result.offsets[:-1]) > 1, False)[search_index_C]

        unsupported = search_index_C[(scores.compute_ranks() < NUM_CHECKED_ANSWERS) & ~compute_supported_mask()]
        is_unmined_W = is_simple_W & has_edges_W & (statistics_W.groundings == 0)
        unmined = np.flatnonzero(np.isin(candidate_W, unsupported) & is_unmined_W)
        distinct = unmined[np.unique(hash_rules(candidate_W[unmined], steps_WH2[unmined]), return_index=True)[1]]
        checked = distinct[segment_smallest_k(distinct, candidate_W[distinct], MAX_CHECKED_RULES)]
        statistics = evaluator.evaluate_rules(relation_W[checked], steps_WH2[checked])
        score_W[checked] = score_paths(statistics, base_rate_W[checked], steps_WH2[checked])
        return cls(score_W, compute_supported_mask())
