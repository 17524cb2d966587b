"""Query batches, and the masking of edges that would leak a training query's target."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kgrl.graph.csr import Graph, invert_relation
from kgrl.graph.targets import UNIFORM_EDGES, EdgeMixture
from kgrl.kernels import kernel

SOURCE, RELATION, TARGET, EXTRA_MASK = range(4)
"""The columns of a query. Its own edge is always masked. `EXTRA_MASK` selects further edges from source to target:
those of one directed relation, `NONE` or `ALL`."""
NONE, ALL = -1, -2
SOURCE_MASK, TARGET_MASK = 1 << 20, 2 << 20
"""Added to `EXTRA_MASK`, each extends the mask to all edges of that entity with the query's or the extra relation."""

QueryTuple = tuple[int, int, int, int]
"""One query inside a kernel. A kernel's `queries` parameter is `QueryBatch.rows`."""


class QueryBatch(NamedTuple):
    rows: np.ndarray
    """One int32 row of (source, directed relation, target, extra mask) for each query."""
    seed: int = 0
    """Determines the batch's negative actions, neighbor samples and entity dropout."""

    @classmethod
    def without_targets(cls, source: np.ndarray, relation: np.ndarray) -> QueryBatch:
        """Return inference queries, which have no target and mask no edge."""
        unknown = np.full_like(source, NONE)
        return cls(np.stack([source, relation, unknown, unknown], axis=1).astype(np.int32))


class EdgeMasking(NamedTuple):
    """For each directed relation, the probabilities that a training query masks more than its own edge."""

    equivalent_relation: np.ndarray
    """The directed relation that states the same fact between the same source and target."""
    equivalent_mask_rate: np.ndarray
    all_edges_mask_rate: np.ndarray
    entity_mask: np.ndarray | None = None
    """`SOURCE_MASK`, `TARGET_MASK` or 0, if whole entities are held out."""
    edge_mixture: EdgeMixture = UNIFORM_EDGES
    """The distribution of the training queries."""

    @classmethod
    def from_component(cls, component: Mapping[str, Any]) -> EdgeMasking:
        return cls(**component)

    def to_component(self) -> dict[str, np.ndarray]:
        """Return the fields that a model stores. The others apply to training only."""
        return {name: getattr(self, name) for name in self._fields if name not in self._field_defaults}

    def pad_relations(self, num_directed_relations: int) -> EdgeMasking:
        """Return a copy extended to `num_directed_relations`. The added relations have mask rates of 0."""
        added = np.arange(len(self.equivalent_relation), num_directed_relations)
        return EdgeMasking(
            np.append(self.equivalent_relation, invert_relation(added)),
            np.pad(self.equivalent_mask_rate, (0, len(added))),
            np.pad(self.all_edges_mask_rate, (0, len(added))),
        )

    def sample_extra_mask(self, relation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample the `EXTRA_MASK` column for queries of `relation`."""
        uniform = rng.random(len(relation))
        extra_mask = np.where(uniform < self.equivalent_mask_rate[relation], self.equivalent_relation[relation], NONE)
        extra_mask = np.where(uniform < self.all_edges_mask_rate[relation], ALL, extra_mask)
        return extra_mask if self.entity_mask is None else extra_mask + self.entity_mask[relation]

    def make_queries(self, edges: np.ndarray, rng: np.random.Generator, target_mask_rate: float = 0) -> QueryBatch:
        """Return a training query for the target of each of `edges`.

        A fraction `target_mask_rate` of them gets `TARGET_MASK`, unless `entity_mask` decides that.
        """
        rows = np.column_stack([edges, self.sample_extra_mask(edges[:, RELATION], rng)]).astype(np.int32)
        seed = int(rng.integers(1, 2**62))
        if target_mask_rate and self.entity_mask is None:
            rows[rng.random(len(rows)) < target_mask_rate, EXTRA_MASK] += TARGET_MASK
        return QueryBatch(rows, seed)

    def sample_queries(self, graph: Graph, count: int, rng: np.random.Generator) -> QueryBatch:
        """Return training queries for `count` edges from `edge_mixture`, inverse edges included."""
        return self.make_queries(self.edge_mixture.sample_edges(graph, count, rng), rng)


@kernel
def get_query(rows: np.ndarray, i: int) -> QueryTuple:
    return np.int64(rows[i, 0]), np.int64(rows[i, 1]), np.int64(rows[i, 2]), np.int64(rows[i, 3])  # type: ignore[return-value]


@kernel
def get_masked_entity(query: QueryTuple) -> int:
    """Return the endpoint that `SOURCE_MASK` or `TARGET_MASK` selects, or `NONE`."""
    if query[EXTRA_MASK] < SOURCE_MASK + ALL:
        return NONE
    return query[SOURCE] if query[EXTRA_MASK] < TARGET_MASK + ALL else query[TARGET]


@kernel
def get_masked_neighbor(query: QueryTuple, entity: int) -> int:
    """Return the only entity to which `entity` can have a masked edge, or `NONE`. A masked entity can have others."""
    if entity == query[SOURCE] or entity == query[TARGET]:
        return query[SOURCE] + query[TARGET] - entity
    return get_masked_entity(query)


@kernel
def is_masked(query: QueryTuple, source: int, relation: int, target: int) -> bool:
    """Return whether `query` masks this edge. Every kernel that reads edges during training calls this function."""
    return _is_direction_masked(query, source, relation, target) or _is_direction_masked(
        query, target, invert_relation(relation), source
    )


@kernel
def _is_direction_masked(query: QueryTuple, source: int, relation: int, target: int) -> bool:
    query_source, query_relation, query_target, combined_mask = query
    extra_mask = (combined_mask - ALL) % SOURCE_MASK + ALL
    entity_mask = combined_mask - extra_mask
    is_same_source = source == query_source
    is_same_target = target == query_target
    if relation in (query_relation, extra_mask):
        return (is_same_source or entity_mask == TARGET_MASK) and (is_same_target or entity_mask == SOURCE_MASK)
    return extra_mask == ALL and is_same_source and is_same_target
