"""The graph in compressed sparse row (CSR) format, with an inverse edge for every fact.

A *fact* is a row of (head, relation, tail), and an *edge* a row of (source, directed relation, target). Directed
relation 0 is the stop action, `2r + 1` traverses relation `r` from head to tail, and `2r + 2` from tail to head.
Adding a relation therefore changes no existing index.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from kgrl.kernels import freeze_arrays, kernel

STOP = 0
NO_LIMIT = 2**31
_ENTITY_BITS, _RELATION_BITS = 24, 16
"""Sufficient for the limits in `kgrl.data.limits`."""


def encode_relation[T: (int, np.ndarray)](relation: T, reverse: bool = False) -> T:
    """Return the directed relation that traverses `relation` from head to tail, or from tail to head if `reverse`."""
    return 2 * relation + 1 + reverse


def decode_relation[T: (int, np.ndarray)](relation: T) -> tuple[T, Any]:
    """Return the base relation of the directed `relation`, and whether it runs from tail to head."""
    return (relation - 1) // 2, relation % 2 == 0


@register_jitable
def invert_relation[T: (int, np.ndarray)](relation: T) -> T:
    return ((relation - 1) ^ 1) + 1


def to_bidirectional_edges(facts: np.ndarray) -> np.ndarray:
    """Return the forward edges of all `facts`, followed by their inverse edges."""
    head, relation, tail = facts.T
    forward = np.stack([head, encode_relation(relation), tail], axis=1)
    backward = np.stack([tail, encode_relation(relation, reverse=True), head], axis=1)
    return np.concatenate([forward, backward]).astype(np.int32)


def to_forward_edges(facts: np.ndarray) -> np.ndarray:
    return to_bidirectional_edges(facts)[: len(facts)]


def edges_to_facts(edges: np.ndarray) -> np.ndarray:
    facts = np.where(edges[:, 1:2] % 2, edges, edges[:, ::-1])
    facts[:, 1] = (edges[:, 1] - 1) // 2
    return facts


class Graph(NamedTuple):
    """A tuple of plain arrays, so that kernels accept it as one argument and Ray shares it without a copy."""

    offsets: np.ndarray
    """The edges of entity `e` are at `offsets[e]:offsets[e + 1]` in the next four fields."""
    target: np.ndarray
    """With `relation`: each entity's edges, sorted by target and then relation."""
    relation: np.ndarray
    sorted_relation: np.ndarray
    """With `target_by_relation`: the same edges, sorted by relation and then target."""
    target_by_relation: np.ndarray
    has_self_loop: np.ndarray
    """For each directed relation, whether it links any entity to itself."""

    @classmethod
    def from_facts(cls, facts: np.ndarray, num_entities: int = 0, num_relations: int = 0) -> Graph:
        """Build the graph of distinct `facts`. `num_entities` and `num_relations` are minimum sizes."""
        num_relations = max(num_relations, facts[:, 1].max(initial=-1) + 1)
        source, relation, target = to_bidirectional_edges(facts).T
        offsets = np.concatenate([[0], np.cumsum(np.bincount(source, minlength=num_entities))])
        has_self_loop = np.bincount(relation[source == target], minlength=encode_relation(num_relations)) > 0
        by_target = _sort_edges(source, target, relation, _RELATION_BITS)
        by_relation = _sort_edges(source, relation, target, _ENTITY_BITS)
        return freeze_arrays(cls(offsets, *by_target, *by_relation, has_self_loop))

    @property
    def num_entities(self) -> int:
        return len(self.offsets) - 1

    @property
    def num_directed_relations(self) -> int:
        """The number of directed relations, including `STOP`."""
        return len(self.has_self_loop)

    @property
    def num_edges(self) -> int:
        return len(self.target)

    def get_edges(self, indices: np.ndarray) -> np.ndarray:
        """Return the edges at `indices` of `target` and `relation`."""
        source = np.searchsorted(self.offsets, indices, side="right") - 1
        return np.stack([source, self.relation[indices], self.target[indices]], axis=1).astype(np.int32)

    def get_all_edges(self) -> np.ndarray:
        source = np.repeat(np.arange(self.num_entities, dtype=np.int32), np.diff(self.offsets))
        return np.column_stack([source, self.relation, self.target])

    def get_targets(
        self, source: np.ndarray, relation: np.ndarray, max_count: int = NO_LIMIT
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return up to `max_count` evenly spaced targets of each (`source`, `relation`), as (query index, target)."""
        ranges = _find_ranges(self.offsets, self.sorted_relation, source.astype(np.int64), relation.astype(np.int64))
        query_index, edge_index = expand_ranges(ranges, max_count)
        return query_index, self.target_by_relation[edge_index]

    def count_targets(self, source: np.ndarray, relation: np.ndarray) -> np.ndarray:
        ranges = _find_ranges(self.offsets, self.sorted_relation, source.astype(np.int64), relation.astype(np.int64))
        return ranges[:, 1] - ranges[:, 0]

    def get_degrees(self, entity: np.ndarray) -> np.ndarray:
        return self.offsets[entity + 1] - self.offsets[entity]

    def is_in_vocabulary(self, source: np.ndarray, relation: np.ndarray) -> np.ndarray:
        """Return whether each `source` and directed `relation` are both within this graph's index ranges."""
        return (source < self.num_entities) & (relation < self.num_directed_relations)

    def find_edges_between(self, source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return every edge from each `source` to its `target`, as (pair index, directed relation)."""
        ranges = _find_ranges(self.offsets, self.target, source.astype(np.int64), target.astype(np.int64))
        pair_index, edge_index = expand_ranges(ranges, NO_LIMIT)
        return pair_index, self.relation[edge_index]

    def has_edges(self, edges: np.ndarray) -> np.ndarray:
        start, end = _locate_edges(self.offsets, self.target, self.relation, edges[:, [0, 2, 1]])
        return end > start

    def pad_entities(self, num_entities: int) -> Graph:
        """Return this graph with isolated entities appended, up to at least `num_entities`."""
        offsets = np.pad(self.offsets, (0, max(0, num_entities - self.num_entities)), "edge")
        return freeze_arrays(self._replace(offsets=offsets))

    def add_facts(self, facts: np.ndarray) -> Graph:
        """Return a graph that also has the distinct `facts`, none of which may be in this one. Only they are sorted."""
        if not len(facts):
            return self
        added = Graph.from_facts(facts, self.num_entities, self.num_directed_relations // 2)
        offsets = self.pad_entities(added.num_entities).offsets
        source = added.get_all_edges()[:, 0]
        columns = []
        for old_columns, new_columns in zip(self._sorted_columns, added._sorted_columns, strict=True):
            indices, _ = _locate_edges(offsets, *old_columns, np.column_stack([source, *new_columns]))
            columns += [np.insert(old, indices, new) for old, new in zip(old_columns, new_columns, strict=True)]
        has_self_loop = added.has_self_loop.copy()
        has_self_loop[: self.num_directed_relations] |= self.has_self_loop
        return freeze_arrays(Graph._make([offsets + added.offsets, *columns, has_self_loop]))

    def remove_edges(self, edges: np.ndarray) -> Graph:
        """Return a graph without `edges` and their inverses. `has_self_loop` is unchanged."""
        edges = to_bidirectional_edges(edges_to_facts(edges[self.has_edges(edges)]))
        by_target, _ = _locate_edges(self.offsets, self.target, self.relation, edges[:, [0, 2, 1]])
        by_relation, _ = _locate_edges(self.offsets, self.sorted_relation, self.target_by_relation, edges)
        return self._delete_edges(np.unique(by_target), by_relation)

    def remove_relations_and_entities(self, relations: Sequence[int], entities: Sequence[int]) -> Graph:
        """Return a graph without the edges of the base `relations` and those incident to `entities`."""
        has_removed_source = np.repeat(np.isin(np.arange(self.num_entities), entities), np.diff(self.offsets))
        by_target, by_relation = (
            np.flatnonzero(has_removed_source | np.isin((relation - 1) // 2, relations) | np.isin(target, entities))
            for relation, target in ((self.relation, self.target), (self.sorted_relation, self.target_by_relation))
        )
        return self._delete_edges(by_target, by_relation)

    @property
    def _sorted_columns(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The major and the minor column of each of the two edge orders."""
        return [(self.target, self.relation), (self.sorted_relation, self.target_by_relation)]

    def _delete_edges(self, by_target: np.ndarray, by_relation: np.ndarray) -> Graph:
        """Delete the edges at the sorted, distinct indices `by_target`, which are at `by_relation` in that order."""
        columns = [np.delete(column, by_target) for column in (self.target, self.relation)]
        columns += [np.delete(column, by_relation) for column in (self.sorted_relation, self.target_by_relation)]
        offsets = self.offsets - np.searchsorted(by_target, self.offsets)
        return freeze_arrays(Graph._make([offsets, *columns, self.has_self_loop]))


class RelationIndex(NamedTuple):
    """Edges grouped by relation: those of directed relation `r` are `edges[offsets[r]:offsets[r + 1]]`."""

    edges: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_graph(cls, graph: Graph, unique_sources: bool = False) -> RelationIndex:
        """Index the edges of `graph`. With `unique_sources`, keep only the first of each (source, relation)."""
        edges = graph.get_all_edges()[np.argsort(graph.relation.astype(np.uint16), kind="stable")]  # A radix sort.
        if unique_sources:
            edges = edges[(np.diff(edges[:, 0], prepend=-1) | np.diff(edges[:, 1], prepend=-1)) != 0]
        return cls(edges, np.searchsorted(edges[:, 1], np.arange(graph.num_directed_relations + 1)))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    def sample_edges(self, relation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample one edge uniformly for each element of `relation`, which must have at least one."""
        return self.edges[rng.integers(self.offsets[relation], self.offsets[relation + 1])]


def _sort_edges(
    source: np.ndarray, major: np.ndarray, minor: np.ndarray, minor_bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `major` and `minor` sorted by all three columns. Packed keys sort many times faster than `lexsort`."""
    bits = _ENTITY_BITS + _RELATION_BITS
    keys = source.astype(np.uint64) << bits | major.astype(np.uint64) << minor_bits | minor.astype(np.uint64)
    keys.sort()
    keys &= 2**bits - 1
    return (keys >> minor_bits).astype(np.int32), (keys & 2**minor_bits - 1).astype(np.int32)


def _locate_edges(offsets: np.ndarray, major: np.ndarray, minor: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the starts and the ends of `rows` of (source, major, minor). An absent row has its insertion point."""
    source, major_value, minor_value = np.array(rows.T, np.int64, order="C")
    (bounds,) = freeze_arrays((_find_ranges(offsets, major, source, major_value).ravel(),))
    return _find_ranges(bounds, minor, np.arange(0, len(bounds), 2), minor_value).T


@kernel
def lower_bound(column: np.ndarray, low: int, high: int, value: int) -> int:
    """Return the first index in the sorted `column[low:high]` whose element is at least `value`, or `high`."""
    while low < high:
        middle = (low + high) >> 1
        if column[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def equal_range(offsets: np.ndarray, column: np.ndarray, entity: int, value: int) -> tuple[int, int]:
    """Return the index range of the edges of `entity` at which the sorted `column` equals `value`."""
    end = offsets[entity + 1]
    low = lower_bound(column, offsets[entity], end, value)
    if low == end or column[low] != value:
        return low, low
    return low, lower_bound(column, low, end, value + 1)


@kernel
def _find_ranges(offsets: np.ndarray, column: np.ndarray, entities: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `equal_range` for each pair of `entities` and `values`. An entity outside the graph has an empty range."""
    ranges = np.zeros((len(entities), 2), np.int64)
    for i in range(len(entities)):
        if entities[i] < len(offsets) - 1:
            ranges[i, 0], ranges[i, 1] = equal_range(offsets, column, entities[i], values[i])
    return ranges


@kernel
def expand_ranges(ranges: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `max_count` evenly spaced indices of each (start, end) in `ranges`, as (range index, index)."""
    capacity = np.minimum(ranges[:, 1] - ranges[:, 0], max_count).sum()
    range_indices = np.empty(capacity, np.int64)
    indices = np.empty(capacity, np.int64)
    count = 0
    for i in range(len(ranges)):
        for index in range(ranges[i, 0], ranges[i, 1], 1 + (ranges[i, 1] - ranges[i, 0]) // max_count):
            range_indices[count] = i
            indices[count] = index
            count += 1
    return range_indices[:count], indices[:count]
