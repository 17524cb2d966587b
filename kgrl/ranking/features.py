"""The reranker's input: one row of features for each candidate. docs/ranking.md defines the columns."""

from typing import NamedTuple

import numpy as np

from kgrl.graph.answer_rules import ANSWER_RULE_FEATURES, score_answer_rules
from kgrl.graph.cardinality import CardinalityStatistics
from kgrl.graph.constant_rules import CONSTANT_RULE_FEATURES, score_constant_rules
from kgrl.graph.csr import Graph, invert_relation
from kgrl.graph.packed_keys import pack_keys
from kgrl.graph.rules import RuleStatistics
from kgrl.ranking.beam_search import BeamSearchResult
from kgrl.ranking.sparse_scores import SparseScores

BASE_SCORES_TOP_K = 256
"""The scores kept per query from a base model that scores every entity, or from the policy if it is the only one."""
SOFT_CLIP_THRESHOLD = -15
MISSING_RANK = 1000
"""The rank, and the negated log-probability, of a candidate that a base model did not score."""

COUNT_COLUMNS = (
    *(f"constant_rules_{name}" for name in CONSTANT_RULE_FEATURES),
    *(f"answer_rules_{name}" for name in ANSWER_RULE_FEATURES),
    *("count_as_answer", "count_as_source", "count_edges", "count_known", "count_inverse", "count_source_edges"),
    *("count_relation", "cardinality_source", "cardinality_answer", "is_source", "linked"),
)
"""The columns of `compute_count_features`, which belong to no base model."""
FeatureColumns = dict[str, np.ndarray]


class CandidateBatch(NamedTuple):
    source_Q: np.ndarray
    relation_Q: np.ndarray
    query_C: np.ndarray
    entity_C: np.ndarray

    @property
    def keys(self) -> np.ndarray:
        return pack_keys(self.query_C, self.entity_C)


class FeatureSchema(NamedTuple):
    """The columns that a ranking head was trained on. Those of a disabled base model are 0."""

    base_models: tuple[str, ...]
    columns: tuple[str, ...]
    """Starts with each base model's log-probability, then each one's rank. Only those depend on other candidates."""
    hidden_dim: int = 32
    """The hidden size of an MLP over these columns."""

    def stack_features(self, columns: FeatureColumns, row_count: int) -> np.ndarray:
        """Stack `columns` in schema order, with zeros for those that are absent."""
        features_CF = np.zeros((row_count, len(self.columns)), np.float32)
        for name, values in columns.items():
            features_CF[:, self.columns.index(name)] = values
        return features_CF


class PathRuleStatistics(NamedTuple):
    """The rule statistics of each walk. They are 0 for a walk that revisits an entity, which grounds no rule."""

    statistics_W: RuleStatistics
    is_simple_W: np.ndarray


class CandidateFeatures(NamedTuple):
    """The candidates of one batch of queries, sorted by query index and then by entity, with their features."""

    source_Q: np.ndarray
    relation_Q: np.ndarray
    query_C: np.ndarray
    entity_C: np.ndarray
    features_CF: np.ndarray
    base_scores: dict[str, SparseScores]
    """Each base model's log-probabilities, including those of entities that are not candidates."""
    search_result: BeamSearchResult
    path_statistics: PathRuleStatistics

    @property
    def edges_C3(self) -> np.ndarray:
        return np.column_stack([self.source_Q[self.query_C], self.relation_Q[self.query_C], self.entity_C])


def compute_count_features(
    graph: Graph, relation_sizes: np.ndarray, cardinality: CardinalityStatistics, batch: CandidateBatch
) -> FeatureColumns:
    """Return the features that come from graph statistics: edge counts, rules with constants, cardinalities."""
    source, relation, query_C, entity_C = batch
    source_C = source[query_C]
    relation_C = relation[query_C]
    inverse_C = invert_relation(relation_C)
    as_answer_C = graph.count_targets(entity_C, inverse_C)
    known_count_Q = graph.count_targets(source, relation)
    counts = {
        "count_as_answer": as_answer_C,
        "count_as_source": graph.count_targets(entity_C, relation_C),
        "count_edges": graph.get_degrees(entity_C),
        "count_known": known_count_Q[query_C],
        "count_inverse": graph.count_targets(source, invert_relation(relation))[query_C],
        "count_source_edges": graph.get_degrees(source_C),
        "count_relation": relation_sizes[relation_C],
    }
    columns = {name: np.log1p(values) for name, values in counts.items()}
    offsets = np.searchsorted(query_C, np.arange(len(source) + 1))
    for prefix, names, score_rules in (
        ("constant_rules", CONSTANT_RULE_FEATURES, score_constant_rules),
        ("answer_rules", ANSWER_RULE_FEATURES, score_answer_rules),
    ):
        confidence_CV = score_rules(graph, source.astype(np.int64), relation.astype(np.int64), offsets, entity_C)
        for name, values in zip(names, np.sqrt(confidence_CV).T, strict=True):
            columns[f"{prefix}_{name}"] = values
    return columns | {
        "cardinality_source": np.log(cardinality.predict_probability(graph, source, relation, known_count_Q))[query_C],
        "cardinality_answer": np.log(cardinality.predict_probability(graph, entity_C, inverse_C, as_answer_C)),
        "is_source": entity_C == source_C,
        "linked": np.bincount(graph.find_edges_between(source_C, entity_C)[0], minlength=len(entity_C)) > 0,
    }


def gather_or_default(values: np.ndarray, indices: np.ndarray, default: float) -> np.ndarray:
    """Return `values[indices]`, with `default` where the index is -1."""
    return np.append(values, default)[indices]


def soft_clip(log_prob: np.ndarray) -> np.ndarray:
    """Compress values below `SOFT_CLIP_THRESHOLD` monotonically, so that they cannot outweigh the other features."""
    return np.maximum(log_prob, SOFT_CLIP_THRESHOLD) - np.log1p((SOFT_CLIP_THRESHOLD - log_prob).clip(min=0))
