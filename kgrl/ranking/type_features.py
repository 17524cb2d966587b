"""Features from entity types: how often the query's relation has a candidate's types at the answer's end.

They are counts over the graph, and no weight belongs to a type. So they follow updates, and apply to unseen types.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np

from kgrl.data import Dataset
from kgrl.data.rdf_types import find_type_relations
from kgrl.graph.csr import Graph, encode_relation, invert_relation
from kgrl.ranking.features import CandidateBatch, FeatureColumns

TYPE_COLUMNS = ("type_share", "type_lift_max", "type_lift_min", "type_pair", "type_source_share")
PSEUDOCOUNT = 0.1
_NO_TYPE = ("",)
"""The entities without a type are counted as one more type."""


class EntityTypes(NamedTuple):
    """The S distinct sets of types that the N entities have. Set `s` is `type_K[offsets[s]:offsets[s + 1]]`."""

    set_N: np.ndarray
    offsets: np.ndarray
    type_K: np.ndarray
    type_relations: np.ndarray
    """The directed relations of `rdf:type`. Their features are 0, or the types would reveal their held-out facts."""
    has_types: bool

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> EntityTypes:
        type_sets = sorted(set(dataset.entities.types))
        index_by_set = {types: index for index, types in enumerate(type_sets)}
        set_N = np.fromiter(map(index_by_set.__getitem__, dataset.entities.types), np.int64)
        members = [types or _NO_TYPE for types in type_sets]
        index_by_type = {name: index for index, name in enumerate(sorted(set(chain.from_iterable(members))))}
        type_K = np.fromiter(map(index_by_type.__getitem__, chain.from_iterable(members)), np.int64)
        forward = np.array(list(map(encode_relation, find_type_relations(dataset.relations))), np.int64)
        type_relations = np.append(forward, invert_relation(forward))
        return cls(set_N, np.cumsum([0, *map(len, members)]), type_K, type_relations, has_types=any(type_sets))

    @property
    def set_count(self) -> int:
        return len(self.offsets) - 1

    def expand_sets(self, set_C: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the M types of the sets `set_C`, the index into `set_C` of each, and where each set's types start."""
        size_C = np.diff(self.offsets)[set_C]
        start_C = size_C.cumsum() - size_C
        row_M = np.repeat(np.arange(len(set_C)), size_C)
        return self.type_K[np.arange(len(row_M)) + (self.offsets[set_C] - start_C)[row_M]], row_M, start_C


class _SparseCounts(NamedTuple):
    """The counts of (row, column) pairs."""

    keys: np.ndarray
    counts: np.ndarray
    column_count: int

    @classmethod
    def from_pairs(cls, row: np.ndarray, column: np.ndarray, weight: np.ndarray, column_count: int) -> _SparseCounts:
        keys, key_indices = np.unique(row * column_count + column, return_inverse=True)
        return cls(keys, np.bincount(key_indices, weight), column_count)

    def get_counts(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        if not len(self.keys):
            return np.zeros(len(row))
        keys = row * self.column_count + column
        indices = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[indices] == keys, self.counts[indices], 0)


class TypeStatistics(NamedTuple):
    """The number of edges of each directed relation, by the types at their ends."""

    entity_types: EntityTypes
    by_target_type: _SparseCounts
    by_target_set: _SparseCounts
    by_set_pair: _SparseCounts
    """Its row is `relation * set_count + source_set`, and its column the target's set."""
    edge_count_R: np.ndarray
    entity_fraction_T: np.ndarray
    """The fraction of the entities with edges that have each type."""

    @classmethod
    def from_graph(cls, graph: Graph, entity_types: EntityTypes) -> TypeStatistics:
        set_N = entity_types.set_N
        set_count = entity_types.set_count
        source_set_E = np.repeat(set_N[: graph.num_entities], np.diff(graph.offsets))
        key_E = (graph.relation.astype(np.int64) * set_count + source_set_E) * set_count + set_N[graph.target]
        key_P, count_P = np.unique(key_E, return_counts=True)
        relation_P = key_P // set_count**2
        target_set_P = key_P % set_count
        by_target_set = _SparseCounts.from_pairs(relation_P, target_set_P, count_P, set_count)
        relation_U, target_set_U = np.divmod(by_target_set.keys, set_count)
        type_M, row_M, _ = entity_types.expand_sets(target_set_U)
        entity_count_S = np.bincount(set_N[np.flatnonzero(np.diff(graph.offsets))], minlength=set_count)
        entity_count_T = np.bincount(entity_types.type_K, np.repeat(entity_count_S, np.diff(entity_types.offsets)))
        return cls(
            entity_types,
            _SparseCounts.from_pairs(relation_U[row_M], type_M, by_target_set.counts[row_M], len(entity_count_T)),
            by_target_set,
            _SparseCounts(key_P, count_P, set_count),
            np.bincount(relation_P, count_P, graph.num_directed_relations),
            entity_count_T.clip(min=1) / max(entity_count_S.sum(), 1),
        )

    def compute_features(self, batch: CandidateBatch) -> FeatureColumns:
        """Return the `TYPE_COLUMNS` of `batch`, which docs/ranking.md defines."""
        types = self.entity_types
        relation_C = batch.relation_Q[batch.query_C].astype(np.int64)
        source_set_C = types.set_N[batch.source_Q[batch.query_C]]
        answer_set_C = types.set_N[batch.entity_C]
        edge_count_C = self.edge_count_R[relation_C] + 1

        type_M, row_M, start_C = types.expand_sets(answer_set_C)
        type_count_M = self.by_target_type.get_counts(relation_C[row_M], type_M) + PSEUDOCOUNT
        expected_count_M = edge_count_C[row_M] * self.entity_fraction_T[type_M] + PSEUDOCOUNT
        lift_M = type_count_M / expected_count_M

        source_count_C = self.by_target_set.get_counts(invert_relation(relation_C), source_set_C)
        prior_C = (self.by_target_set.get_counts(relation_C, answer_set_C) + PSEUDOCOUNT) / edge_count_C
        pair_count_C = self.by_set_pair.get_counts(relation_C * types.set_count + source_set_C, answer_set_C)
        ratios = {
            "type_share": np.maximum.reduceat(type_count_M, start_C) / edge_count_C,
            "type_lift_max": np.maximum.reduceat(lift_M, start_C),
            "type_lift_min": np.minimum.reduceat(lift_M, start_C),
            "type_pair": (pair_count_C + prior_C) / (source_count_C + 1),
            "type_source_share": (source_count_C + PSEUDOCOUNT) / edge_count_C,
        }
        is_masked_C = np.isin(relation_C, types.type_relations)
        return {name: np.where(is_masked_C, 0, np.log(ratio_C)) for name, ratio_C in ratios.items()}
