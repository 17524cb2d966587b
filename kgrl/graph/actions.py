"""The action set of each walk state, and neighbor sampling for the GAT. Both omit the query's masked edges."""

from typing import NamedTuple

import numpy as np

from kgrl.graph.csr import STOP, Graph, equal_range, lower_bound
from kgrl.graph.hashing import splitmix64
from kgrl.graph.hub_sampling import get_max_sample_size, sample_hub_edges
from kgrl.graph.queries import SOURCE, TARGET, QueryTuple, get_masked_entity, get_masked_neighbor, get_query, is_masked
from kgrl.kernels import kernel

MOVE, MISS, HIT, NEGATIVE = range(4)
"""The outcomes of an action. All but `MOVE` are terminal."""


class States(NamedTuple):
    """Distinct unfinished walks of equal length. Walks with a common prefix share one state.

    The field names of this class and of `Actions` are the vector environment's observation keys.
    """

    question: np.ndarray
    """The index of the state's query in its batch."""
    parent: np.ndarray
    """The index of the state one hop earlier. At hop 0, the query index."""
    relation: np.ndarray
    """The directed relation of the last edge. At hop 0, the query relation."""
    entity: np.ndarray


class Actions(NamedTuple):
    """Ragged action sets: those of state `s` are at `offsets[s]:offsets[s + 1]` in `relation` and `entity`."""

    offsets: np.ndarray
    relation: np.ndarray
    entity: np.ndarray

    def get_state_indices(self, action_indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, action_indices, side="right") - 1


@kernel(nogil=True)
def enumerate_actions(
    graph: Graph, queries: np.ndarray, states: States, last_hop: bool, num_negatives: int, seed: int, hub_threshold: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `Actions` and each action's outcome. The order is unmasked edges, stop action, negatives.

    No walk may end at another known target of its query: the direct edge to it would earn every reward and give
    no learning signal. A state with no other action always has the stop action. The edges of an entity whose degree
    exceeds `hub_threshold` are subsampled.
    """
    capacity = 0
    for current in states.entity:
        capacity += get_max_sample_size(graph, np.int64(current), hub_threshold) + 1 + num_negatives
    offsets = np.zeros(len(states.entity) + 1, np.int64)
    relations = np.empty(capacity, np.int32)
    entities = np.empty(capacity, np.int32)
    outcomes = np.full(capacity, MISS if last_hop else MOVE, np.int8)
    for state in range(len(states.entity)):
        query = get_query(queries, states.question[state])
        source, query_relation, target, _ = query
        current = np.int64(states.entity[state])
        start = offsets[state]
        degree = _write_edges(graph, query, current, hub_threshold, last_hop, relations[start:], entities[start:])
        end = edges_end = start + degree
        if last_hop:
            first_hit = lower_bound(entities, start, end, target)
            outcomes[first_hit : lower_bound(entities, first_hit, end, target + 1)] = HIT
        at_known_target = current != target and _has_edge(graph, source, query_relation, current)
        if not at_known_target or degree == 0:
            relations[end] = STOP
            entities[end] = current
            outcomes[end] = HIT if current == target else MISS
            end += 1
        random_state = splitmix64(splitmix64(splitmix64(seed, source), query_relation), current)
        for _ in range(num_negatives if degree > 0 else 0):
            random_state = splitmix64(random_state, 0)
            neighbor = entities[start + random_state % degree]
            false_relation = 1 + (random_state >> 32) % (len(graph.has_self_loop) - 1)
            if _has_edge(graph, current, false_relation, neighbor):  # This also rejects the masked edge.
                continue
            if _find_action(relations, entities, edges_end, end, false_relation, neighbor) < 0:
                relations[end] = false_relation
                entities[end] = neighbor
                outcomes[end] = NEGATIVE
                end += 1
        offsets[state + 1] = end
    return offsets, relations[: offsets[-1]], entities[: offsets[-1]], outcomes[: offsets[-1]]


@kernel
def _write_edges(
    graph: Graph,
    query: QueryTuple,
    entity: int,
    hub_threshold: int,
    skip_known_targets: bool,
    output_relations: np.ndarray,
    output_entities: np.ndarray,
) -> int:
    """Write the unmasked edges of `entity` to the output arrays, ordered by target, and return their count."""
    source, query_relation, target, _ = query
    relations, neighbors = sample_hub_edges(graph, query, entity, hub_threshold)
    low, high = equal_range(graph.offsets, graph.sorted_relation, source, query_relation)
    skipped = graph.target_by_relation[low : high if skip_known_targets else low]
    masked_neighbor = get_masked_neighbor(query, entity)
    is_masked_entity = entity == get_masked_entity(query)
    count = cursor = np.uint64(0)  # Unsigned indices avoid numba's wraparound check.
    one = np.uint64(1)
    for edge in range(len(neighbors)):
        neighbor = neighbors[edge]
        if (neighbor == masked_neighbor or is_masked_entity) and is_masked(query, entity, relations[edge], neighbor):
            continue
        if cursor < len(skipped) and skipped[cursor] < neighbor:
            cursor += one
            if cursor < len(skipped) and skipped[cursor] < neighbor:  # A linear scan is too slow for a hub's targets.
                cursor = np.uint64(lower_bound(skipped, np.int64(cursor), len(skipped), np.int64(neighbor)))
        if cursor < len(skipped) and skipped[cursor] == neighbor and neighbor != target:
            continue
        output_relations[count] = relations[edge]
        output_entities[count] = neighbor
        count += one
    return np.int64(count)  # type: ignore[return-value]


@kernel
def _has_edge(graph: Graph, source: int, relation: int, target: int) -> bool:
    low, high = equal_range(graph.offsets, graph.target, np.int64(source), np.int64(target))
    for edge in range(low, high):  # noqa: SIM110 - numba has no generator expressions
        if graph.relation[edge] == relation:
            return True
    return False


@kernel
def _find_action(relations: np.ndarray, entities: np.ndarray, low: int, high: int, relation: int, entity: int) -> int:
    """Return the index in `low:high` of the action (`relation`, `entity`), or -1."""
    for index in range(low, high):
        if entities[index] == entity and relations[index] == relation:
            return index
    return -1


@kernel
def find_action_indices(actions: Actions, states: np.ndarray, relation: np.ndarray, entity: np.ndarray) -> np.ndarray:
    """Return the index in `actions` of each (`relation`, `entity`), among the actions of its state in `states`."""
    indices = np.empty(len(states), np.int64)
    for i, state in enumerate(states):
        low, high = actions.offsets[state], actions.offsets[state + 1]
        indices[i] = _find_action(actions.relation, actions.entity, low, high, relation[i], entity[i])
        if indices[i] < 0:
            raise ValueError("A recorded (relation, entity) step is not in its state's action set.")
    return indices


@kernel
def sample_neighbors(
    graph: Graph, queries: np.ndarray, query_index: np.ndarray, entities: np.ndarray, max_neighbors: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sample up to `max_neighbors` neighbors of each entity. Return (index in `entities`, neighbor).

    The sample is systematic (evenly spaced, with a random offset) over the unmasked edges. For a query's source and
    target, it equals the sample from a graph without the masked edges. Other entities are not masked, so the other
    neighbors of a masked entity can still sample it.
    """
    entity_index = np.empty(len(entities) * max_neighbors, np.int64)
    neighbors = np.empty(len(entities) * max_neighbors, np.int32)
    count = 0
    for i, entity in enumerate(entities):
        unmasked = _list_unmasked_neighbors(graph, get_query(queries, query_index[i]), entity)
        degree = len(unmasked)
        sample_size = min(max_neighbors, degree)
        offset = splitmix64(seed, entity) % max(degree, 1)
        for k in range(sample_size):
            entity_index[count] = i
            neighbors[count] = unmasked[(k * degree + offset) // sample_size]
            count += 1
    return entity_index[:count], neighbors[:count]


@kernel
def _list_unmasked_neighbors(graph: Graph, query: QueryTuple, entity: int) -> np.ndarray:
    """Return the target of each edge of `entity`. Only an endpoint is masked: queries share the others' samples."""
    start = graph.offsets[entity]
    neighbors = graph.target[start : graph.offsets[entity + 1]]
    if query[TARGET] < 0 or (entity != query[SOURCE] and entity != query[TARGET]):
        return neighbors
    masked_neighbor = get_masked_neighbor(query, np.int64(entity))
    is_masked_entity = entity == get_masked_entity(query)
    is_kept = np.ones(len(neighbors), np.bool_)
    for index, neighbor in enumerate(neighbors):
        if neighbor == masked_neighbor or is_masked_entity:
            is_kept[index] = not is_masked(query, entity, graph.relation[start + index], neighbor)
    return neighbors[is_kept]
