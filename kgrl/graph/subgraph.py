"""Extraction of the GNN's query subgraphs, by best-first weight propagation from each query's source.

The kernels that allocate nothing set `_nrt=False`. Otherwise numba's reference counting takes half of their time.
"""

from typing import NamedTuple

import numpy as np

from kgrl.graph.csr import Graph, equal_range, invert_relation, lower_bound
from kgrl.graph.queries import (
    RELATION,
    SOURCE,
    QueryTuple,
    get_masked_entity,
    get_masked_neighbor,
    get_query,
    is_masked,
)
from kgrl.graph.relation_prior import RelationPrior
from kgrl.kernels import freeze_arrays, kernel

DAMPING_FACTOR = 0.8
"""The fraction of a node's weight that propagates to its neighbors."""
DEGREE_EXPONENT = 0.6
"""An edge's weight decays with this power of the number of its source's edges that have its relation."""
SCAN_FACTOR = 16
"""An entity with more than this many edges per node of interest is binary-searched or subsampled, not scanned."""
_BLOCK_SIZE = 32
_PROFILE, _RELATION, _COUNT, _FIRST_EDGE = range(4)
"""The columns of the relation counts inside the kernels. `_FIRST_EDGE` is relative to the entity's first edge."""


class SubgraphBatch(NamedTuple):
    """The nodes of a batch: for each query, its subgraph nodes, source first, and then its extra candidates.

    An extra candidate is outside the subgraph. It receives messages from subgraph nodes and sends none, so no score
    depends on which other extra candidates the query has.
    """

    offsets: np.ndarray
    """The nodes of query `q` are at `offsets[q]:offsets[q + 1]`."""
    entity_N: np.ndarray
    weight_N: np.ndarray
    """The weight propagated from the source. 0 for an extra candidate."""
    edges_M3: np.ndarray
    """Rows of (node index, directed relation, index of a subgraph node)."""
    profile_N: np.ndarray
    """A profile is an entity's edge count for each relation. Its nodes share one, unless they have masked edges."""
    relation_counts_P3: np.ndarray
    """Rows of (profile index, directed relation, the number of such edges in the full graph)."""

    @property
    def query_index_N(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    @classmethod
    def build(
        cls,
        graph: Graph,
        relation_prior: RelationPrior,
        query_rows: np.ndarray,
        max_nodes: int,
        query_index_G: np.ndarray,
        extra_candidate_G: np.ndarray,
    ) -> SubgraphBatch:
        """Select up to `max_nodes` nodes for each query, highest weight first. `query_index_G` must be sorted."""
        extra_offsets = np.searchsorted(query_index_G, np.arange(len(query_rows) + 1))
        extras = extra_candidate_G.astype(np.int32)
        prior = freeze_arrays(relation_prior)
        return cls(*_extract_subgraphs(graph, prior, query_rows, max_nodes, extra_offsets, extras))


class _Frontier(NamedTuple):
    """A priority queue of the entities that have received weight. A raise is O(1), and far more frequent than a pop."""

    entities: np.ndarray
    weights: np.ndarray
    """Negative for an entity that has been popped."""
    block_maxima: np.ndarray
    """The largest of each `_BLOCK_SIZE` consecutive `weights`."""
    index_by_entity: np.ndarray
    """Valid only where `entities` at that index is the entity, so that it needs no reset."""


@kernel(inline="always")
def _add_weight(frontier: _Frontier, size: int, entity: int, weight: float) -> int:
    """Add `weight` to that of `entity`, unless it has been popped. Return the frontier's new `size`."""
    entities, weights, block_maxima, index_by_entity = frontier
    index = index_by_entity[np.uint32(entity)]
    if index >= size or entities[index] != entity:
        index = index_by_entity[np.uint32(entity)] = np.uint32(size)
        entities[index], weights[index] = entity, 0
        if size % _BLOCK_SIZE == 0:
            block_maxima[size // _BLOCK_SIZE] = -1
        size += 1
    weights[index] += weight
    block = index // np.uint32(_BLOCK_SIZE)
    block_maxima[block] = max(block_maxima[block], weights[index])
    return size


@kernel(_nrt=False)
def _pop_heaviest(frontier: _Frontier, size: int) -> tuple[int, float]:
    """Remove and return the entity with the largest weight, or the lowest such entity, and that weight."""
    entities, weights, block_maxima, _ = frontier
    block_count = (size + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    weight = _find_maximum(block_maxima, 0, block_count)
    best = -1
    for block in range(block_count):
        if block_maxima[block] == weight:
            for index in range(block * _BLOCK_SIZE, min(size, (block + 1) * _BLOCK_SIZE)):
                if weights[index] == weight and (best < 0 or entities[index] < entities[best]):
                    best = index
    weights[best] = -np.inf
    low = best - best % _BLOCK_SIZE
    block_maxima[best // _BLOCK_SIZE] = _find_maximum(weights, low, min(size, low + _BLOCK_SIZE))
    return entities[best], weight


@kernel(inline="always")
def _find_maximum(values: np.ndarray, low: int, high: int) -> float:
    maximum = np.float32(-1)
    for index in range(np.uint64(low), np.uint64(high)):
        maximum = max(maximum, values[index])
    return maximum  # type: ignore[return-value]


@kernel(nogil=True)
def _extract_subgraphs(
    graph: Graph, prior: RelationPrior, rows: np.ndarray, max_nodes: int, extra_offsets: np.ndarray, extras: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the fields of `SubgraphBatch`."""
    capacity = len(rows) * max_nodes + len(extras)
    offsets = np.zeros(len(rows) + 1, np.int64)
    entities = np.empty(capacity, np.int32)
    weights = np.empty(capacity, np.float32)
    profiles = np.empty(capacity, np.int32)
    edges = np.empty((capacity * 32, 3), np.int32)
    counts = np.empty((capacity * 8, 4), np.int32)
    count_offsets = np.zeros(capacity + 1, np.int64)
    decay_by_count = np.maximum(np.arange(256), 1) ** -DEGREE_EXPONENT
    edge_weights = np.empty(len(prior.default_weight))
    edge_count = profile_count = end = 0
    # An entity's slot is its node index plus 1. Slots of earlier queries are at most `start`, so none needs a reset.
    slots = np.zeros(len(graph.offsets) - 1, np.int32)
    profile_slots = np.zeros(len(slots), np.int32)
    weight_buffers = np.empty((2, len(slots)), np.float32)
    frontier = _Frontier(np.empty_like(slots), weight_buffers[0], weight_buffers[1], np.zeros(len(slots), np.uint32))
    for q in range(len(rows)):
        query = get_query(rows, q)
        prior_row = slice(prior.offsets[query[RELATION]], prior.offsets[query[RELATION] + 1])
        prior_R = prior.default_weight.copy()
        prior_R[prior.relation[prior_row]] = prior.weight[prior_row]
        start = subgraph_end = end
        frontier_size = _add_weight(frontier, 0, query[SOURCE], np.float32(1))
        next_extra = extra_offsets[q]
        while True:
            is_extra = subgraph_end - start == min(frontier_size, max_nodes)
            if not is_extra:
                entity, weight = _pop_heaviest(frontier, frontier_size)
            elif next_extra == extra_offsets[q + 1]:
                break
            else:
                entity, weight = extras[next_extra], np.float32(0)  # type: ignore[assignment]
                next_extra += 1
                if slots[entity] > start:
                    continue
            has_masked_edges = get_masked_neighbor(query, entity) >= 0
            profile = profile_slots[entity] - 1
            if profile < 0 or has_masked_edges:
                profile = profile_count
                profile_count += 1
                counts_end = count_offsets[profile]
                counts = _ensure_capacity(counts, counts_end + len(prior_R))
                count_offsets[profile + 1] = _count_relations(graph, query, entity, profile, counts, counts_end)
                if not has_masked_edges:
                    profile_slots[entity] = profile + 1
            entities[end], weights[end], profiles[end] = entity, weight, profile
            end += 1
            slots[entity] = end
            if not is_extra:
                subgraph_end = end
                node_counts = counts[count_offsets[profile] : count_offsets[profile + 1]]
                _compute_edge_weights(weight, node_counts, prior_R, decay_by_count, edge_weights)
                frontier_size = _propagate(
                    graph, query, entity, node_counts, edge_weights, frontier, frontier_size, end - start, max_nodes
                )
        nodes = entities[start:end]
        degrees = graph.offsets[nodes + 1] - graph.offsets[nodes]
        order = start + np.argsort(-degrees, kind="mergesort")
        slots[nodes] = 0
        for rank, node in enumerate(order):
            slots[entities[node]] = node + 1
            edges = _ensure_capacity(edges, edge_count + 2 * degrees[node - start])
            linked_nodes = order[: rank + 1]
            edge_count = _append_edges(
                graph, query, entities, linked_nodes, start, subgraph_end, slots, edges, edge_count
            )
        offsets[q + 1] = end
    counts = counts[: count_offsets[profile_count], :_FIRST_EDGE]
    return offsets, entities[:end], weights[:end], edges[:edge_count], profiles[:end], counts


@kernel
def _ensure_capacity(rows: np.ndarray, row_count: int) -> np.ndarray:
    if row_count <= len(rows):
        return rows
    grown = np.empty((len(rows) + row_count, rows.shape[1]), rows.dtype)
    grown[: len(rows)] = rows
    return grown


@kernel(_nrt=False)
def _count_relations(graph: Graph, query: QueryTuple, entity: int, profile: int, counts: np.ndarray, end: int) -> int:
    """Append a row to `counts[:end]` for each relation with unmasked edges from `entity`. Return the new `end`."""
    relations, targets = graph.sorted_relation, graph.target_by_relation
    masked_neighbor = get_masked_neighbor(query, entity)
    is_masked_entity = entity == get_masked_entity(query)
    low, edges_end = graph.offsets[entity], graph.offsets[entity + 1]
    while low < edges_end:
        relation = relations[low]
        high = lower_bound(relations, low, edges_end, relation + 1)
        count = high - low
        if is_masked_entity:
            for edge in range(low, high):
                count -= is_masked(query, entity, relation, targets[edge])
        elif masked_neighbor >= 0 and is_masked(query, entity, relation, masked_neighbor):
            masked_start = lower_bound(targets, low, high, masked_neighbor)
            count -= lower_bound(targets, low, high, masked_neighbor + 1) - masked_start
        if count:
            counts[end, _PROFILE], counts[end, _RELATION], counts[end, _COUNT] = profile, relation, count
            counts[end, _FIRST_EDGE] = low - graph.offsets[entity]
            end += 1
        low = high
    return end


@kernel(_nrt=False)
def _compute_edge_weights(
    weight: float, counts: np.ndarray, prior_R: np.ndarray, decay_by_count: np.ndarray, edge_weights: np.ndarray
) -> None:
    """Set `edge_weights` to the part of a node's `weight` that one edge carries, for each row of its `counts`."""
    normalizer = 0.0
    for i in range(len(counts)):
        count = counts[i, _COUNT]
        decay = decay_by_count[count] if count < len(decay_by_count) else count**-DEGREE_EXPONENT
        edge_weights[i] = prior_R[counts[i, _RELATION]] * decay
        normalizer += edge_weights[i] * count
    for i in range(len(counts)):
        edge_weights[i] *= weight * DAMPING_FACTOR / normalizer


@kernel(_nrt=False)
def _propagate(
    graph: Graph,
    query: QueryTuple,
    entity: int,
    counts: np.ndarray,
    edge_weights: np.ndarray,
    frontier: _Frontier,
    frontier_size: int,
    node_count: int,
    max_nodes: int,
) -> int:
    """Add `edge_weights` to the neighbors of `entity`, but none too small to select one. Return `frontier_size`."""
    targets, relations = graph.target_by_relation, graph.sorted_relation
    is_checked = get_masked_neighbor(query, entity) >= 0
    for i in range(len(counts)):
        edge_weight = np.float32(edge_weights[i])
        if edge_weight * max_nodes * max_nodes < 0.25 and frontier_size - node_count > max_nodes:
            continue
        relation, count = counts[i, _RELATION], counts[i, _COUNT]
        low = graph.offsets[entity] + counts[i, _FIRST_EDGE]
        high = lower_bound(relations, low, graph.offsets[entity + 1], relation + 1) if is_checked else low + count
        stride = 1 if count < SCAN_FACTOR * max_nodes else 1 + count // (SCAN_FACTOR * max_nodes)
        while low < high:
            neighbor = targets[np.uint64(low)]
            if not (is_checked and is_masked(query, entity, relation, neighbor)):
                frontier_size = _add_weight(frontier, frontier_size, neighbor, edge_weight)
            low += stride
    return frontier_size


@kernel(_nrt=False)
def _append_edges(
    graph: Graph,
    query: QueryTuple,
    entities: np.ndarray,
    nodes: np.ndarray,
    start: int,
    subgraph_end: int,
    slots: np.ndarray,
    edges: np.ndarray,
    end: int,
) -> int:
    """Append the unmasked edges between the last of `nodes` and all of them to `edges[:end]`. Return the new `end`.

    Only `nodes` have slots, and the last has the lowest degree: its edges are the fewest, and imply their inverses.
    The senders are the nodes `start:subgraph_end`.
    """
    offsets, targets, relations = graph.offsets, graph.target, graph.relation
    node = nodes[-1]
    entity = np.int64(entities[node])
    is_hub = offsets[entity + 1] - offsets[entity] > SCAN_FACTOR * len(nodes)
    is_checked = get_masked_neighbor(query, entity) >= 0
    for index in range(len(nodes) if is_hub else 1):  # One search per node, or a single scan.
        low, high = offsets[entity], offsets[entity + 1]
        if is_hub:
            low, high = equal_range(offsets, targets, entity, np.int64(entities[nodes[index]]))
        for edge in range(np.uint64(low), np.uint64(high)):
            other_node = slots[np.uint32(targets[edge])] - 1
            if other_node < start or (is_checked and is_masked(query, entity, relations[edge], targets[edge])):
                continue
            if other_node < subgraph_end:
                edges[end, 0], edges[end, 1], edges[end, 2] = node, relations[edge], other_node
                end += 1
            if node < subgraph_end and node != other_node:
                edges[end, 0], edges[end, 1], edges[end, 2] = other_node, invert_relation(relations[edge]), node
                end += 1
    return end
