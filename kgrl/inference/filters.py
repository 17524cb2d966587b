"""Filters for the edges that must not be proposed as new answers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kgrl.data.fact_keys import pack_facts, unpack_facts
from kgrl.graph.csr import Graph, decode_relation, edges_to_facts, encode_relation, invert_relation, to_forward_edges
from kgrl.graph.equivalent_relations import filter_equivalent_relations, replace_relations


@dataclass(frozen=True, eq=False)
class KnownFactFilter:
    graph: Graph
    """The full graph, even when a query excludes some relations or entities."""
    equivalent_relation: np.ndarray
    held_out_facts: np.ndarray
    """True facts that are not edges of `graph`."""
    rejected_facts: np.ndarray
    excluded_entities: tuple[int, ...] = ()
    symmetric_relations: tuple[int, ...] = ()
    """The base relations for which the user declared a fact and its reverse to be the same fact."""
    allowed_N: np.ndarray | None = None
    """If set, which entities may be the target of an edge."""

    @cached_property
    def held_out_graph(self) -> Graph:
        """The true facts that `graph` lacks: the held-out ones, and the reverses of symmetric facts."""
        if not self.symmetric_relations:
            return Graph.from_facts(self.held_out_facts)
        is_symmetric = np.isin(self.graph.relation, encode_relation(np.array(self.symmetric_relations)))
        stored_facts = edges_to_facts(self.graph.get_edges(np.flatnonzero(is_symmetric)))
        reverses = self.reverse_symmetric_facts(np.concatenate([stored_facts, self.held_out_facts]))
        reverses = reverses[~self.graph.has_edges(to_forward_edges(reverses))]
        return _build_distinct_graph(self.held_out_facts, reverses)

    @cached_property
    def strict_equivalent_relation(self) -> np.ndarray:
        """Each directed relation's declared or detected equivalent, or the relation itself if it has neither."""
        equivalent = filter_equivalent_relations(self.graph, self.equivalent_relation)
        declared = np.flatnonzero(np.isin(decode_relation(np.arange(len(equivalent)))[0], self.symmetric_relations))
        equivalent[declared] = invert_relation(declared)
        return equivalent

    @cached_property
    def rejected_graph(self) -> Graph:
        """The rejected facts and their equivalents, such as the reverse of a symmetric fact."""
        edges = to_forward_edges(self.rejected_facts)
        edges = edges[edges[:, 1] < len(self.equivalent_relation)]
        if len(edges):
            edges = np.concatenate([edges, replace_relations(edges, self.strict_equivalent_relation)])
        return _build_distinct_graph(edges_to_facts(edges))

    def is_true(self, edges: np.ndarray) -> np.ndarray:
        return self.graph.has_edges(edges) | self.held_out_graph.has_edges(edges)

    def is_excluded(self, edges: np.ndarray) -> np.ndarray:
        return self.rejected_graph.has_edges(edges) | ~self.is_allowed_target(edges[:, 2])

    def is_allowed_target(self, entity: np.ndarray) -> np.ndarray:
        is_allowed = ~np.isin(entity, self.excluded_entities)
        return is_allowed if self.allowed_N is None else is_allowed & self.allowed_N[entity]

    def is_novel(self, edges: np.ndarray) -> np.ndarray:
        return ~self.is_true(edges) & ~self.is_excluded(edges)

    def reverse_symmetric_facts(self, facts: np.ndarray) -> np.ndarray:
        return facts[np.isin(facts[:, 1], self.symmetric_relations), ::-1]


def _build_distinct_graph(*fact_arrays: np.ndarray) -> Graph:
    return Graph.from_facts(unpack_facts(np.unique(pack_facts(np.concatenate(fact_arrays)))))
