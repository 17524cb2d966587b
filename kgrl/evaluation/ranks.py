"""Filtered ranks under the policy alone."""

import numpy as np

from kgrl.graph.csr import Graph
from kgrl.nn.parallel import parallel_map
from kgrl.ranking.beam_search import BeamSearch
from kgrl.ranking.ranks import compute_filtered_ranks, compute_random_ranks


def compute_policy_ranks(beam_search: BeamSearch, edges: np.ndarray, filter_graph: Graph) -> np.ndarray:
    """Return the filtered rank of each edge's target, in a beam search that is given only its source and relation."""
    ranks = compute_random_ranks(edges, filter_graph)

    def rank_batch(batch: np.ndarray) -> np.ndarray:
        search_result = beam_search.search_paths(edges[batch, 0], edges[batch, 1])
        return compute_filtered_ranks(search_result.scores, edges[batch], filter_graph)

    batches = beam_search.split_batches(edges[:, 0], edges[:, 1])
    for batch, batch_ranks in zip(batches, parallel_map(rank_batch, batches), strict=True):
        ranks[batch] = batch_ranks
    return ranks
