"""Enumerates the simple paths between two entities, shortest first, keeping a few for each rule."""

import numpy as np

from kgrl.graph.csr import STOP, Graph, equal_range, invert_relation
from kgrl.graph.hashing import splitmix64
from kgrl.kernels import kernel

MAX_PATHS_PER_RULE = 3
WORK_PER_RULE = 4_000
"""Once it has a path, a search ends after visiting this many edges for each rule of its `max_rule_count`."""


@kernel(nogil=True)
def find_paths(
    graph: Graph, source: int, target: int, inner_mask_N: np.ndarray, min_hops: int, max_hops: int, max_rule_count: int
) -> np.ndarray:
    """Return paths of `min_hops` to `max_hops` edges whose inner entities are in `inner_mask_N`, if there is any.

    Of each of the first `max_rule_count` relation sequences, it keeps the paths with the lowest sum of degrees.
    """
    offsets, targets = graph.offsets, graph.target
    paths_RKH2 = np.empty((max_rule_count, MAX_PATHS_PER_RULE, max_hops, 2), np.int32)
    cost_RK = np.full((max_rule_count, MAX_PATHS_PER_RULE), np.inf)
    table_T2 = np.full((2 * max_rule_count, 2), -1)  # An open-addressing table of (rule hash, rule index).
    distance_N = np.zeros(len(offsets) - 1, np.int8)  # To `target`, or 0 if unknown.
    frontier = np.array([target])
    path_H2 = np.empty((max_hops, 2), np.int32)
    path_H2[:, 0], path_H2[:, 1] = STOP, target
    cursor_H, end_H = np.empty(max_hops, np.int64), np.empty(max_hops, np.int64)
    rule_count = depth = work = 0
    for length in range(min_hops, max_hops + 1 if source != target else 0):
        while depth < max(length - 2, min(length - 1, 1)):
            depth += 1
            frontier = _expand_frontier(graph, frontier, source, target, inner_mask_N, distance_N, depth)
        hop = 0
        cursor_H[0], end_H[0] = offsets[source], offsets[source + 1]
        if length == 1:
            cursor_H[0], end_H[0] = equal_range(offsets, targets, target, source)
        while hop >= 0 and rule_count < max_rule_count and (work < WORK_PER_RULE * max_rule_count or not rule_count):
            remaining_hops = length - 1 - hop
            edge, end = cursor_H[hop], end_H[hop]
            if 0 < remaining_hops <= depth:
                while edge < end and not 0 < distance_N[targets[edge]] <= remaining_hops:
                    edge += 1
            work += edge + 1 - cursor_H[hop]
            cursor_H[hop] = edge + 1
            if edge == end:
                hop -= 1
            elif not remaining_hops:  # The last hop reads the edges of `target`, which stay in the CPU's cache.
                path_H2[hop, 0], path_H2[hop, 1] = invert_relation(graph.relation[edge]), target
                rule_count = _store_path(offsets, path_H2, paths_RKH2, cost_RK, table_T2, rule_count)
                work += 4 * length
            else:
                entity = np.int64(targets[edge])
                is_allowed = inner_mask_N[entity] and entity != source and entity != target
                for previous_hop in range(hop):
                    is_allowed &= path_H2[previous_hop, 1] != entity
                if is_allowed:
                    path_H2[hop, 0], path_H2[hop, 1] = graph.relation[edge], entity
                    hop += 1
                    cursor_H[hop], end_H[hop] = offsets[entity], offsets[entity + 1]
                    if remaining_hops == 1:
                        cursor_H[hop], end_H[hop] = equal_range(offsets, targets, target, entity)
    return paths_RKH2.reshape(-1, max_hops, 2)[np.flatnonzero(cost_RK[:rule_count] < np.inf)]


@kernel
def _expand_frontier(
    graph: Graph,
    frontier: np.ndarray,
    source: int,
    target: int,
    inner_mask_N: np.ndarray,
    distance_N: np.ndarray,
    depth: int,
) -> np.ndarray:
    """Return the unvisited inner neighbors of `frontier`, and set their `distance_N` to `depth`."""
    neighbors = np.empty(len(distance_N), np.int64)
    count = 0
    for parent in frontier:
        for edge in range(graph.offsets[parent], graph.offsets[parent + 1]):
            entity = graph.target[edge]
            if inner_mask_N[entity] and not distance_N[entity] and entity != source and entity != target:
                distance_N[entity] = depth
                neighbors[count] = entity
                count += 1
    return neighbors[:count]


@kernel(_nrt=False)
def _store_path(
    offsets: np.ndarray,
    path_H2: np.ndarray,
    paths_RKH2: np.ndarray,
    cost_RK: np.ndarray,
    table_T2: np.ndarray,
    rule_count: int,
) -> int:
    """Insert `path_H2` into its rule's paths, which are sorted by cost. Return the new `rule_count`."""
    key = cost = 0
    for hop in range(len(path_H2)):
        key = splitmix64(key, path_H2[hop, 0])
        cost += offsets[path_H2[hop, 1] + 1] - offsets[path_H2[hop, 1]]
    slot = key % len(table_T2)
    while table_T2[slot, 1] >= 0 and table_T2[slot, 0] != key:
        slot = (slot + 1) % len(table_T2)
    if table_T2[slot, 1] < 0:
        table_T2[slot, 0], table_T2[slot, 1] = key, rule_count
        rule_count += 1
    rule = table_T2[slot, 1]
    for rank in range(MAX_PATHS_PER_RULE - 1, -1, -1):
        if cost >= cost_RK[rule, rank]:
            break
        is_shifted = rank > 0 and cost < cost_RK[rule, rank - 1]
        cost_RK[rule, rank] = cost_RK[rule, rank - 1] if is_shifted else cost
        for hop in range(len(path_H2)):
            for column in range(2):
                value = paths_RKH2[rule, rank - 1, hop, column] if is_shifted else path_H2[hop, column]
                paths_RKH2[rule, rank, hop, column] = value
    return rule_count
