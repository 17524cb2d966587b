"""Filters out the facts whose head or tail has a type that never occurs at that end of their relation."""

from typing import NamedTuple, Self

import numpy as np
import scipy  # It imports `sparse` on first use.

from kgrl.data import Dataset
from kgrl.graph.csr import Graph, encode_relation, invert_relation
from kgrl.inference.restriction import FactRestriction

MIN_RELATION_FACTS = 20
"""A relation with fewer facts allows every type."""


class TypeFilter(NamedTuple):
    type_set_N: np.ndarray
    """The index of each entity's tuple of types, among the distinct ones."""
    is_allowed_RS: np.ndarray
    """Whether the target of a directed relation may have each type set."""

    @classmethod
    def from_graph(cls, dataset: Dataset, graph: Graph, restriction: FactRestriction) -> Self | None:
        """Return None if no entity has a type. An untyped entity and an end that `restriction` selects always pass."""
        if not any(dataset.entities.types):
            return None
        set_indices: dict[tuple[str, ...], int] = {}
        type_set_N = np.array([set_indices.setdefault(types, len(set_indices)) for types in dataset.entities.types])
        set_size_S = np.array(list(map(len, set_indices)))
        _, type_indices = np.unique([name for types in set_indices for name in types], return_inverse=True)
        membership_ST = scipy.sparse.csr_array(
            (np.ones(len(type_indices), bool), type_indices, np.append(0, set_size_S.cumsum()))
        )
        relation_count = encode_relation(len(dataset.relations))
        is_seen_RS = np.zeros((relation_count, len(set_indices)), bool)
        is_seen_RS[graph.relation, type_set_N[graph.target]] = True
        is_allowed_RS = (is_seen_RS @ membership_ST) @ membership_ST.T
        is_exempt_R = np.bincount(graph.relation, minlength=relation_count) < MIN_RELATION_FACTS
        is_exempt_R |= ~is_allowed_RS.any(1) | restriction.restricts_answers(np.arange(relation_count))
        return cls(type_set_N, is_allowed_RS | is_exempt_R[:, None] | (set_size_S == 0))

    def is_allowed(self, edges: np.ndarray) -> np.ndarray:
        source, relation, target = edges.T
        is_allowed_target = self.is_allowed_RS[relation, self.type_set_N[target]]
        return is_allowed_target & self.is_allowed_RS[invert_relation(relation), self.type_set_N[source]]
