"""Preserves the ranking of models that were trained before equivalent pairs were split between graph and held-out set.

Without a validation split, their rerankers never saw a fact whose equivalent is an edge. Such facts were ranked first.
"""

import numpy as np

from kgrl.graph.csr import STOP, Graph
from kgrl.graph.equivalent_relations import filter_equivalent_relations
from kgrl.graph.packed_keys import pack_keys
from kgrl.ranking.sparse_scores import SparseScores

MIN_FACTS = 20


def find_promoting_relations(graph: Graph, equivalent_relation: np.ndarray) -> np.ndarray:
    """Return, for each directed relation, the one whose edges imply it, or `STOP`."""
    relation_R = np.arange(len(equivalent_relation))
    strict_R = filter_equivalent_relations(graph, equivalent_relation)
    is_large_R = np.bincount(graph.relation, minlength=len(relation_R))[equivalent_relation] >= MIN_FACTS
    return np.where((strict_R != relation_R) & is_large_R, strict_R, STOP)


def find_promoted_keys(graph: Graph, promoting_R: np.ndarray, source: np.ndarray, relation: np.ndarray) -> np.ndarray:
    """Return the packed keys of the answers to a batch of queries that `promoting_R` implies and `graph` lacks."""
    query, entity = graph.get_targets(source, promoting_R[relation])
    is_missing = ~graph.has_edges(np.column_stack([source[query], relation[query], entity]))
    return pack_keys(query[is_missing], entity[is_missing])


def promote_candidates(scores: SparseScores, keys: np.ndarray) -> SparseScores:
    """Return scores that put the candidates with `keys` first, in their current order."""
    score_C = scores.score_C.copy()
    promoted = scores.find_indices(keys)
    for query in np.unique(scores.query_C[promoted]):
        rows = promoted[scores.query_C[promoted] == query]
        score_C[rows] += score_C[scores.query_C == query].max() - score_C[rows].min() + 1
    return scores._replace(score_C=score_C)
