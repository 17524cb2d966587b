"""The prior over which relations lead towards the target of each query relation, estimated from demonstrations."""

from typing import NamedTuple

import numpy as np
import scipy  # It imports `sparse` on first use, which a query does not need.

from kgrl.graph.csr import STOP, Graph, RelationIndex
from kgrl.graph.queries import RELATION, SOURCE, EdgeMasking
from kgrl.graph.rules import RuleIndex

NUM_QUERIES = 60_000
DEMONSTRATIONS_PER_QUERY = 2
PRIOR_STRENGTH = 5
"""The pseudocount with which a relation's weight for one query relation is shrunk towards its `default_weight`."""


class RelationPrior(NamedTuple):
    """A relation's weight is the fraction of the demonstration steps with that relation available that took it."""

    default_weight: np.ndarray
    """Each directed relation's weight over all query relations."""
    offsets: np.ndarray
    """The weights observed for query relation `r` are at `offsets[r]:offsets[r + 1]` in the next two fields."""
    relation: np.ndarray
    weight: np.ndarray

    @classmethod
    def from_demonstrations(
        cls, graph: Graph, edge_masking: EdgeMasking, rules: RuleIndex, max_hops: int, rng: np.random.Generator
    ) -> RelationPrior:
        queries = edge_masking.sample_queries(graph, min(NUM_QUERIES, 2 * graph.num_edges), rng)
        query_index, steps_WH2 = rules.sample_demonstrations(graph, queries, max_hops, DEMONSTRATIONS_PER_QUERY)
        query_W4 = queries.rows[query_index]
        is_edge_WH = steps_WH2[:, :, 0] != STOP
        query_relation_K = np.broadcast_to(query_W4[:, RELATION, None], is_edge_WH.shape)[is_edge_WH]
        entity_K = np.column_stack([query_W4[:, SOURCE], steps_WH2[:, :-1, 1]])[is_edge_WH]

        num_entities, num_relations = graph.num_entities, graph.num_directed_relations
        first_edges = RelationIndex.from_graph(graph, unique_sources=True).edges
        incidence_NR = _count_pairs(first_edges[:, SOURCE], first_edges[:, RELATION], (num_entities, num_relations))
        visits_RN = _count_pairs(query_relation_K, entity_K, (num_relations, num_entities))
        available_RR = (visits_RN @ incidence_NR).sorted_indices()
        selected_RR = _count_pairs(query_relation_K, steps_WH2[:, :, 0][is_edge_WH], (num_relations, num_relations))
        default_R = (selected_RR.sum(0) + 0.3) / (available_RR.sum(0) + PRIOR_STRENGTH)
        query_relation_P = np.repeat(np.arange(num_relations), np.diff(available_RR.indptr))
        relation_P = available_RR.indices
        selected_P = selected_RR[query_relation_P, relation_P] if len(relation_P) else np.zeros(0)
        weight_P = (selected_P + PRIOR_STRENGTH * default_R[relation_P]) / (available_RR.data + PRIOR_STRENGTH)
        offsets = available_RR.indptr.astype(np.int64)
        return cls(default_R.astype(np.float32), offsets, relation_P.astype(np.int32), weight_P.astype(np.float32))


def _count_pairs(row: np.ndarray, column: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((np.ones(len(row)), (row, column)), shape)
