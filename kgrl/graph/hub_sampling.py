"""Subsampling of a hub's edges during training. Inference uses all edges.

Each query has its own sample, so no edge is excluded from training as a whole. The sample is not biased towards the
query's target, and is stratified by relation, so that a frequent relation does not displace a rare one.
"""

import numpy as np

from kgrl.graph.csr import STOP, Graph, equal_range, lower_bound
from kgrl.graph.hashing import splitmix64
from kgrl.graph.queries import RELATION, SOURCE, TARGET, QueryTuple, get_query
from kgrl.kernels import kernel

HUB_DEGREE_THRESHOLD = 10_000
"""An entity with a greater degree is a hub."""
HUB_SAMPLE_SIZE = 2000
"""Divided among a hub's relations in proportion to their edge counts."""
MIN_EDGES_PER_RELATION = 16
"""Each relation's minimum quota: one with at most this many edges keeps all of them."""


@kernel
def get_max_sample_size(graph: Graph, entity: int, hub_threshold: int) -> int:
    """Return an upper bound on the number of edges from `sample_hub_edges`."""
    degree = graph.offsets[entity + 1] - graph.offsets[entity]
    if degree <= hub_threshold:
        return degree
    return min(degree, HUB_SAMPLE_SIZE + MIN_EDGES_PER_RELATION * len(graph.has_self_loop))


@kernel
def sample_hub_edges(graph: Graph, query: QueryTuple, entity: int, hub_threshold: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (relations, targets) of `entity`, sorted by target: a sample if its degree exceeds `hub_threshold`."""
    low, end = graph.offsets[entity], graph.offsets[entity + 1]
    if end - low <= hub_threshold:
        return graph.relation[low:end], graph.target[low:end]
    keys = np.empty(get_max_sample_size(graph, entity, hub_threshold), np.int64)
    count = 0
    while low < end:
        relation = np.int64(graph.sorted_relation[low])
        high = lower_bound(graph.sorted_relation, low, end, relation + 1)
        offset, stride = _get_offset_and_stride(graph, query, entity, high - low)
        for edge in range(low + offset, high, stride):
            keys[count] = np.int64(graph.target_by_relation[edge]) << 32 | relation
            count += 1
        low = high
    keys = np.sort(keys[:count])
    return (keys & 0xFFFFFFFF).astype(np.int32), (keys >> 32).astype(np.int32)


@kernel
def is_in_hub_sample(
    graph: Graph, queries: np.ndarray, query_index: np.ndarray, steps: np.ndarray, hub_threshold: int
) -> np.ndarray:
    """Return whether each path in `steps` leaves every hub by an edge in its query's sample."""
    is_sampled = np.ones(len(steps), np.bool_)
    for i in range(len(steps)):
        query = get_query(queries, query_index[i])
        for hop in range(steps.shape[1]):
            entity = np.int64(steps[i, hop - 1, 1]) if hop else query[SOURCE]
            relation = np.int64(steps[i, hop, 0])
            if relation != STOP and graph.offsets[entity + 1] - graph.offsets[entity] > hub_threshold:
                low, high = equal_range(graph.offsets, graph.sorted_relation, entity, relation)
                offset, stride = _get_offset_and_stride(graph, query, entity, high - low)
                edge = lower_bound(graph.target_by_relation, low, high, np.int64(steps[i, hop, 1]))
                is_sampled[i] &= (edge - low) % stride == offset
    return is_sampled


@kernel
def compute_sampling_correction(graph: Graph, hub_S: np.ndarray) -> np.ndarray:
    """Return the log of the sampling stride for each hub and directed relation.

    Subtracted from the logits, it gives all of a relation's edges the total weight that their sample had in training.
    """
    log_stride_SR = np.zeros((len(hub_S), len(graph.has_self_loop)), np.float32)
    for s, hub in enumerate(hub_S):
        for relation in range(len(graph.has_self_loop)):
            low, high = equal_range(graph.offsets, graph.sorted_relation, np.int64(hub), relation)
            log_stride_SR[s, relation] = np.log(max(1, _get_stride(graph, np.int64(hub), high - low)))
    return log_stride_SR


@kernel
def _get_offset_and_stride(graph: Graph, query: QueryTuple, hub: int, edge_count: int) -> tuple[int, int]:
    """Return the first index and the step of the sample of `query` from a relation with `edge_count` edges."""
    stride = _get_stride(graph, hub, edge_count)
    return splitmix64(splitmix64(splitmix64(query[SOURCE], query[RELATION]), query[TARGET]), hub) % stride, stride


@kernel
def _get_stride(graph: Graph, hub: int, edge_count: int) -> int:
    quota = max(MIN_EDGES_PER_RELATION, edge_count * HUB_SAMPLE_SIZE // (graph.offsets[hub + 1] - graph.offsets[hub]))
    return -(-edge_count // quota)  # Ceiling division.
