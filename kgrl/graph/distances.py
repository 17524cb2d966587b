"""Shortest-path distances between pairs of entities."""

import numpy as np

from kgrl.graph.csr import Graph
from kgrl.kernels import kernel

MAX_DISTANCE = 5


@kernel
def compute_distances(graph: Graph, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the distance from each `source` to its `target`, or `MAX_DISTANCE + 1` if it is greater or infinite."""
    num_entities = len(graph.offsets) - 1
    distances = np.full(len(source), MAX_DISTANCE + 1)
    visited_by = np.zeros(num_entities, np.int64)
    for i in range(len(source)):
        if source[i] == target[i]:
            distances[i] = 0
        elif max(source[i], target[i]) < num_entities:
            distances[i] = _search_bidirectional(
                graph, source[i : i + 1].astype(np.int32), target[i : i + 1].astype(np.int32), visited_by, i
            )
    return distances


@kernel
def _search_bidirectional(
    graph: Graph, frontier: np.ndarray, other_frontier: np.ndarray, visited_by: np.ndarray, pair_index: int
) -> int:
    """Return one pair's distance by breadth-first search, always expanding the frontier that has fewer edges."""
    offsets = graph.offsets
    side, other_side = 2 * pair_index + 1, 2 * pair_index + 2  # Unique to the pair, so `visited_by` needs no reset.
    visited_by[frontier] = side
    visited_by[other_frontier] = other_side
    for distance in range(1, MAX_DISTANCE + 1):
        edge_count = (offsets[frontier + 1] - offsets[frontier]).sum()
        other_edge_count = (offsets[other_frontier + 1] - offsets[other_frontier]).sum()
        if other_edge_count < edge_count:
            frontier, other_frontier = other_frontier, frontier
            side, other_side = other_side, side
        next_frontier = np.empty(min(edge_count, other_edge_count), np.int32)
        count = 0
        for entity in frontier:
            for neighbor in graph.target[offsets[entity] : offsets[entity + 1]]:
                if visited_by[neighbor] == other_side:
                    return distance
                if visited_by[neighbor] != side:
                    visited_by[neighbor] = side
                    next_frontier[count] = neighbor
                    count += 1
        frontier = next_frontier[:count]
    return MAX_DISTANCE + 1
