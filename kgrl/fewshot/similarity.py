"""Structural and textual features of Q entities paired with all N entities. Each result has shape [Q, N]."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy  # It imports `sparse` on first use, which a query does not need.

from kgrl.graph.csr import Graph
from kgrl.nn.mentions import IN_DESCRIPTION, IN_NAME
from kgrl.nn.text_features import FULL_TEXT_SPAN, NAME_SPAN, TextFeatures

SIMILARITY_NAMES = ("relations", "neighbors", "description", "name")
PAIR_FEATURE_NAMES = ("linked", "two_hops", "three_hops", "describes", "described_by", "name_has", "name_in")
MIN_PROBABILITY = 1e-5


@dataclass(frozen=True, eq=False)
class EntitySimilarity:
    graph: Graph
    text_features: TextFeatures | None
    """Only those of a pretrained encoder."""

    def compute_similarities(self, entity_Q: np.ndarray) -> dict[str, np.ndarray]:
        """Return cosine similarities by name: of TF-IDF vectors of relations and of neighbors, and of text vectors."""
        relation_tfidf_NR = self._relation_tfidf
        neighbor_tfidf_NN, transposed_NN = self._neighbor_tfidf
        similarities = {
            "relations": (relation_tfidf_NR @ relation_tfidf_NR[entity_Q].T.toarray()).T,
            "neighbors": (neighbor_tfidf_NN[entity_Q] @ transposed_NN).toarray(),
        }
        if self.text_features:
            for name, span in (("description", FULL_TEXT_SPAN), ("name", NAME_SPAN)):
                vector_NE = self.text_features.get_entity_vectors(span)
                similarities[name] = vector_NE[entity_Q] @ vector_NE.T
        return similarities

    def compute_pair_features(self, entity_Q: np.ndarray) -> dict[str, np.ndarray]:
        """Return adjacency, random-walk probabilities log-scaled to [0, 1], and whether one text mentions the other."""
        two_hop_QN = (self._transition[entity_Q] @ self._transition).toarray()
        features = {"linked": self._adjacency[entity_Q].toarray()}
        for name, probability_QN in {"two_hops": two_hop_QN, "three_hops": two_hop_QN @ self._transition}.items():
            features[name] = np.log1p(probability_QN / MIN_PROBABILITY) / -np.float32(np.log(MIN_PROBABILITY))
        if self.text_features:
            mentions_QN = self.text_features.mention_matrix[entity_Q].toarray()
            mentioned_by_QN = self.text_features.mentioned_by_matrix[entity_Q].toarray()
            features |= {"describes": mentions_QN == IN_DESCRIPTION, "described_by": mentioned_by_QN == IN_DESCRIPTION}
            features |= {"name_has": mentions_QN == IN_NAME, "name_in": mentioned_by_QN == IN_NAME}
        return features

    @cached_property
    def log_degree(self) -> np.ndarray:
        return np.log1p(np.diff(self.graph.offsets), dtype=np.float32)

    @cached_property
    def _adjacency(self) -> scipy.sparse.csr_array:
        return self._count_edges(self.graph.target, self.graph.num_entities).sign()

    @cached_property
    def _transition(self) -> scipy.sparse.csr_array:
        return _scale_rows(self._adjacency, 1 / self._adjacency.sum(1).clip(min=1))

    @cached_property
    def _relation_tfidf(self) -> scipy.sparse.csr_array:
        return _compute_tfidf(self._count_edges(self.graph.sorted_relation, self.graph.num_directed_relations).log1p())

    @cached_property
    def _neighbor_tfidf(self) -> tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]:
        """The matrix and its transpose, both in CSR format."""
        tfidf_NN = _compute_tfidf(self._adjacency)
        return tfidf_NN, tfidf_NN.T.tocsr()

    def _count_edges(self, column_by_edge: np.ndarray, column_count: int) -> scipy.sparse.csr_array:
        ones = np.ones(len(column_by_edge), np.float32)
        shape = (self.graph.num_entities, column_count)
        counts = scipy.sparse.csr_array((ones, column_by_edge, self.graph.offsets), shape, copy=True)
        counts.sum_duplicates()
        return counts


def _compute_tfidf(counts: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Weight `counts` by inverse document frequency, and normalize each row to unit length."""
    document_frequency = np.bincount(counts.indices, minlength=counts.shape[1])
    idf = np.log1p(np.count_nonzero(np.diff(counts.indptr)) / document_frequency.clip(min=1), dtype=np.float32)
    weighted = scipy.sparse.csr_array((counts.data * idf[counts.indices], counts.indices, counts.indptr), counts.shape)
    return _scale_rows(weighted, 1 / np.sqrt(weighted.power(2).sum(1)).clip(min=1e-9))


def _scale_rows(matrix: scipy.sparse.csr_array, factor_N: np.ndarray) -> scipy.sparse.csr_array:
    values = matrix.data * factor_N.repeat(np.diff(matrix.indptr))
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)
