"""Filtered ranking against every entity, in which tied entities get their mean rank."""

import numpy as np

from kgrl.graph.csr import Graph
from kgrl.ranking.sparse_scores import SparseScores


def compute_filtered_ranks(
    scores: SparseScores, edges: np.ndarray, filter_graph: Graph, competitor_count_Q: np.ndarray | None = None
) -> np.ndarray:
    """Return the rank of the target of each row (source, directed relation, target) of `edges`.

    The query's other targets in `filter_graph` are excluded. Entities absent from `scores` tie for the last rank.
    `competitor_count_Q` counts the competing entities, scored or not, if that is not every unfiltered one.
    """
    query_C, entity_C, score_C = scores
    is_target_C = entity_C == edges[query_C, 2]
    target_score_Q = np.full(len(edges), -np.inf)
    target_score_Q[query_C[is_target_C]] = score_C[is_target_C]
    is_competing_C = ~is_target_C & ~filter_graph.has_edges(np.column_stack([edges[query_C, :2], entity_C]))
    higher_count_Q = np.bincount(query_C[is_competing_C & (score_C > target_score_Q[query_C])], minlength=len(edges))
    tied_count_Q = np.bincount(query_C[is_competing_C & (score_C == target_score_Q[query_C])], minlength=len(edges))
    if competitor_count_Q is None:
        competitor_count_Q = count_competitors(edges, filter_graph)
    remaining_count_Q = competitor_count_Q - higher_count_Q
    return 1 + higher_count_Q + np.where(target_score_Q == -np.inf, remaining_count_Q, tied_count_Q) / 2


def compute_random_ranks(edges: np.ndarray, filter_graph: Graph) -> np.ndarray:
    """Return each target's expected filtered rank in a random order, for queries that the model cannot score."""
    return 1 + count_competitors(edges, filter_graph) / 2


def count_competitors(edges: np.ndarray, filter_graph: Graph) -> np.ndarray:
    """Count the entities that compete with each edge's target after filtering."""
    filtered_count = filter_graph.count_targets(edges[:, 0], edges[:, 1]) - filter_graph.has_edges(edges)
    return filter_graph.num_entities - 1 - filtered_count
