"""Bidirectional sampling of paths from a query's source to its target.

A path is an array of (directed relation, entity) steps, padded with stop actions after its last edge.
"""

import numpy as np

from kgrl.graph.csr import STOP, Graph, equal_range, invert_relation
from kgrl.graph.hashing import splitmix64
from kgrl.graph.queries import NONE, SOURCE, TARGET, QueryTuple, get_query, is_masked
from kgrl.kernels import kernel

MAX_PATHS_PER_LENGTH = 12
"""The maximum number of paths for each query and length."""
NUM_PATH_ATTEMPTS = 12
"""The number of random partial paths for each length above 2."""
NUM_MIDPOINT_SAMPLES = 24
"""The number of neighbors tested as the midpoint that completes a partial path."""


@kernel
def sample_paths(graph: Graph, queries: np.ndarray, max_hops: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample distinct unmasked paths from each query's source to its target. Return (query index, steps)."""
    capacity = len(queries) * max_hops * MAX_PATHS_PER_LENGTH
    query_index = np.empty(capacity, np.int64)
    paths = np.empty((capacity, max_hops, 2), np.int32)
    path = np.empty((max_hops, 2), np.int32)
    end = 0
    for q in range(len(queries)):
        query = get_query(queries, q)
        query_start = end
        for hop in range(max_hops):
            path[hop, 0], path[hop, 1] = STOP, query[TARGET]
        if query[SOURCE] == query[TARGET]:
            end = _append_if_new(query, path, np.int64(0), paths, end, end)
        else:
            low, high = equal_range(graph.offsets, graph.target, query[SOURCE], query[TARGET])
            for edge in range(low, high):
                path[0, 0] = graph.relation[edge]
                end = _append_if_new(query, path, np.int64(1), paths, query_start, end)
            for length in range(2, max_hops + 1):
                length_start = end
                for attempt in range(1 if length == 2 else NUM_PATH_ATTEMPTS):
                    attempt_seed = splitmix64(splitmix64(splitmix64(seed, q), length), attempt)
                    end = _sample_bidirectional(graph, query, path, length, attempt_seed, paths, length_start, end)
        query_index[query_start:end] = q
    return query_index[:end], paths[:end]


@kernel
def _sample_bidirectional(
    graph: Graph, query: QueryTuple, path: np.ndarray, length: int, seed: int, paths: np.ndarray, start: int, end: int
) -> int:
    """Append paths of `length` edges to `paths[start:end]`, using `path` as a buffer. Return the new `end`.

    Random walks extend both endpoints until two hops remain, and a common neighbor then joins them.
    """
    offsets, targets, relations = graph.offsets, graph.target, graph.relation
    left, right = query[SOURCE], query[TARGET]
    left_hop, right_hop = 0, length - 1
    for _ in range(length - 2):
        seed = splitmix64(seed, 0)
        entity = left if seed & 1 else right
        edge = offsets[entity] + (seed >> 1) % (offsets[entity + 1] - offsets[entity])
        if seed & 1:
            left = np.int64(targets[edge])  # type: ignore[assignment]
            path[left_hop, 0], path[left_hop, 1] = relations[edge], left
            left_hop += 1
        else:
            path[right_hop, 0], path[right_hop, 1] = invert_relation(relations[edge]), right
            right_hop -= 1
            right = np.int64(targets[edge])  # type: ignore[assignment]
    scan_left = offsets[left + 1] - offsets[left] <= offsets[right + 1] - offsets[right]
    scanned, searched = (left, right) if scan_left else (right, left)
    degree = offsets[scanned + 1] - offsets[scanned]
    sample_size = min(degree, NUM_MIDPOINT_SAMPLES * (4 if length == 2 else 1))
    max_end = min(start + MAX_PATHS_PER_LENGTH, end + (MAX_PATHS_PER_LENGTH if length == 2 else 2))
    for k in range(sample_size):
        edge = offsets[scanned] + ((seed >> 20) + k * degree // sample_size) % degree
        low, high = equal_range(offsets, targets, searched, np.int64(targets[edge]))
        if low < high:
            other_edge = low + splitmix64(seed, k) % (high - low)
            left_edge, right_edge = (edge, other_edge) if scan_left else (other_edge, edge)
            path[left_hop, 0], path[left_hop, 1] = relations[left_edge], targets[edge]
            path[right_hop, 0], path[right_hop, 1] = invert_relation(relations[right_edge]), right
            end = _append_if_new(query, path, length, paths, start, end)
            if end >= max_end:
                break
    return end


@kernel
def _append_if_new(query: QueryTuple, path: np.ndarray, length: int, paths: np.ndarray, start: int, end: int) -> int:
    """Append `path` to `paths[start:end]` if it is valid, new and within the limit. Return the new `end`."""
    if end - start >= MAX_PATHS_PER_LENGTH or not is_valid_path(query, path, length):
        return end
    for previous in range(start, end):
        is_duplicate = True
        for hop in range(length):
            is_duplicate &= (paths[previous, hop, 0] == path[hop, 0]) & (paths[previous, hop, 1] == path[hop, 1])
        if is_duplicate:
            return end
    for hop in range(len(path)):
        paths[end, hop, 0], paths[end, hop, 1] = path[hop, 0], path[hop, 1]
    return end + 1


@kernel
def is_valid_path(query: QueryTuple, path: np.ndarray, length: int) -> bool:
    """Return whether the first `length` steps of `path` use no masked edge and visit no entity twice."""
    entity = query[SOURCE]
    for hop in range(length):
        next_entity = np.int64(path[hop, 1])
        if next_entity == query[SOURCE] or is_masked(query, entity, path[hop, 0], next_entity):
            return False
        for previous_hop in range(hop):
            if path[previous_hop, 1] == next_entity:
                return False
        entity = next_entity  # type: ignore[assignment]
    return True


@kernel
def is_simple_path(source: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return whether each path in `steps`, which starts at its `source`, visits no entity twice."""
    is_simple = np.empty(len(steps), np.bool_)
    unknown = np.int64(NONE)
    for i in range(len(steps)):
        length = 0
        while length < steps.shape[1] and steps[i, length, 0] != STOP:
            length += 1
        is_simple[i] = is_valid_path((np.int64(source[i]), unknown, unknown, unknown), steps[i], length)
    return is_simple
