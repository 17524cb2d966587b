"""The most frequent answers of each relation, which are plausible however far they are from a source."""

from typing import NamedTuple

import numpy as np

from kgrl.graph.csr import Graph
from kgrl.graph.segment_ops import segment_rank

_PADDING = -1


class FrequentAnswers(NamedTuple):
    entity_RK: np.ndarray
    """For each directed relation, its answers by descending edge count and then by index, followed by `_PADDING`."""

    @classmethod
    def from_graph(cls, graph: Graph, max_count: int) -> FrequentAnswers:
        edge_keys = graph.relation.astype(np.int64) * graph.num_entities + graph.target
        key_P, edge_count_P = np.unique(edge_keys, return_counts=True)
        relation_P, entity_P = np.divmod(key_P, graph.num_entities)
        rank_P = segment_rank(-edge_count_P, relation_P)
        is_kept_P = rank_P < max_count
        entity_RK = np.full((graph.num_directed_relations, max_count), _PADDING)
        entity_RK[relation_P[is_kept_P], rank_P[is_kept_P]] = entity_P[is_kept_P]
        return cls(entity_RK)

    def get_answers(self, relation_Q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index in `relation_Q` and the entity of each frequent answer."""
        entity_QK = self.entity_RK[relation_Q]
        is_answer_QK = entity_QK != _PADDING
        return is_answer_QK.nonzero()[0], entity_QK[is_answer_QK]
