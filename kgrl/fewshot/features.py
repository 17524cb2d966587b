"""Candidates and reranker features for a relation that has only a support set. docs/few-shot.md lists the features.

Shapes: Q queries, N entities, K support edges, C candidates, R rules, W rule groundings.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from kgrl.fewshot.similarity import PAIR_FEATURE_NAMES, SIMILARITY_NAMES, EntitySimilarity
from kgrl.fewshot.support_rules import MAX_RULE_LENGTH, RuleGroundings, SupportRules
from kgrl.graph.csr import decode_relation
from kgrl.graph.packed_keys import pack_keys, unpack_keys
from kgrl.graph.rules import RuleStatistics
from kgrl.nn.text_features import FULL_TEXT_SPAN
from kgrl.ranking.beam_search import BeamSearchResult
from kgrl.ranking.features import (
    BASE_SCORES_TOP_K,
    MISSING_RANK,
    CandidateFeatures,
    FeatureColumns,
    FeatureSchema,
    PathRuleStatistics,
    gather_or_default,
    soft_clip,
)
from kgrl.ranking.sparse_scores import SparseScores

MAX_COMPARED_SUPPORT = 24
ATTENTION_SCALE = 8.0
_PAIR_COLUMNS = (*SIMILARITY_NAMES, *PAIR_FEATURE_NAMES)
_AGGREGATES = ("max", "mean", "attention", "as_source", "source", "within_support")
FEW_SHOT_BASE_MODELS = ("support", "text")
FEW_SHOT_SCHEMA = FeatureSchema(
    FEW_SHOT_BASE_MODELS,
    (
        *(f"{name}{suffix}" for suffix in ("", "_rank") for name in FEW_SHOT_BASE_MODELS),
        *(f"{name}{suffix}" for name in _PAIR_COLUMNS for suffix in ("", "_in_support", "_gap")),
        *(f"{name}_{aggregate}" for name in SIMILARITY_NAMES for aggregate in _AGGREGATES),
        *("rules_weighted", "rules_best", "rules_support", "rules_count", "rules_max_weight"),
        *(f"rules_of_length_{length}" for length in range(1, MAX_RULE_LENGTH + 1)),
        *("is_support_target", "is_support_target_attention", "repeated_targets", "is_source", "relation_text_cosine"),
        *("degree", "degree_gap", "is_isolated", "source_degree", "target_degree"),
        *("support_count", "known_target_count", "has_text_scores"),
    ),
    hidden_dim=64,
)
# The "support" base model is not learned. Its logit is a sum of feature columns with these weights.
TYPE_WEIGHTS = {"relations_mean": 4.0, "description_mean": 6.0, "neighbors_mean": 2.0, "degree": 0.4}
PROXIMITY_WEIGHTS = {"two_hops": 4.0, "description": 4.0, "linked": 1.5, "describes": 2.0, "name_has": 2.0}
SUPPORT_TARGET_WEIGHT = 0.2
REPEATED_TARGET_WEIGHT = 3.0
"""Added to `SUPPORT_TARGET_WEIGHT` in proportion to how often two support edges have the same target."""


class FewShotTask(NamedTuple):
    """The support set of one directed relation, and what is derived from it."""

    support_edges: np.ndarray
    """Rows of (source, directed relation, target)."""
    rules: SupportRules
    score_text: Callable[[np.ndarray], np.ndarray] | None
    """Maps sources to the logits of all targets, with a meta-learner adapted to `support_edges`."""

    @staticmethod
    def subsample_support(support_edges: np.ndarray) -> np.ndarray:
        return support_edges[:: math.ceil(len(support_edges) / MAX_COMPARED_SUPPORT)]

    def compute_features(
        self,
        similarity: EntitySimilarity,
        candidate_mask_N: np.ndarray,
        source_Q: np.ndarray,
        forced_keys: np.ndarray,
        num_candidates: int,
    ) -> CandidateFeatures:
        """Select candidates within `candidate_mask_N`, add `forced_keys` (see `pack_keys`), and compute features."""
        dense_columns = self._compute_similarity_columns(similarity, source_Q)
        groundings = RuleGroundings.ground_rules(similarity.graph, source_Q, self.rules.rules_RH)
        weight_W = self.rules.weight_R[groundings.rule_W] * groundings.probability_W
        mask_QN = self._build_logit_mask(candidate_mask_N, source_Q)
        type_logit_QN = _sum_columns(dense_columns, TYPE_WEIGHTS, mask_QN)
        proximity_logit_QN = _sum_columns(dense_columns, PROXIMITY_WEIGHTS, mask_QN)
        logit_QN = type_logit_QN + proximity_logit_QN
        log_probs = {"support": self._compute_support_log_probs(dense_columns, logit_QN, mask_QN, groundings, weight_W)}
        if self.score_text:
            log_probs["text"] = _log_softmax(self.score_text(source_Q) + mask_QN)
        top_k = max(BASE_SCORES_TOP_K, num_candidates)
        base_scores = {name: SparseScores.top_k(log_prob_QN, top_k) for name, log_prob_QN in log_probs.items()}

        proposals = [scores.keys[scores.compute_ranks() < num_candidates] for scores in base_scores.values()]
        partial_logits = [type_logit_QN, proximity_logit_QN]
        if dense_columns["is_isolated"].any():  # Isolated entities score low here, but the reranker may prefer one.
            partial_logits.append(np.where(dense_columns["is_isolated"], logit_QN, -np.inf))
        proposals += [SparseScores.top_k(partial_QN, num_candidates // 2).keys for partial_QN in partial_logits]
        keys = np.unique(np.concatenate([forced_keys, *proposals]))

        query_C, entity_C = unpack_keys(keys)
        columns = {
            name: np.broadcast_to(values, logit_QN.shape)[query_C, entity_C] for name, values in dense_columns.items()
        }
        for name in columns.keys() & _PAIR_COLUMNS:
            columns[f"{name}_gap"] = abs(columns[name] - columns[f"{name}_in_support"])
        for name, scores in base_scores.items():
            columns[name] = soft_clip(log_probs[name][query_C, entity_C].clip(min=-MISSING_RANK))
            rank_C = gather_or_default(scores.compute_ranks(), scores.find_indices(keys), MISSING_RANK)
            columns[f"{name}_rank"] = np.log1p(rank_C)
        candidates = SparseScores(query_C, entity_C, columns["support"])
        search_result, rule_columns = self._compute_rule_columns(groundings, weight_W, candidates)
        columns |= rule_columns
        columns["is_source"] = entity_C == source_Q[query_C]
        columns["has_text_scores"] = np.array(bool(self.score_text))
        columns["known_target_count"] = np.log1p((source_Q[:, None] == self.support_edges[:, 0]).sum(1))[query_C]
        features_CF = FEW_SHOT_SCHEMA.stack_features(columns, len(keys))

        path_count = len(search_result.steps_WH2)
        empty_statistics = RuleStatistics(*np.zeros((2, path_count), np.int32))
        path_statistics = PathRuleStatistics(empty_statistics, np.ones(path_count, bool))
        relation_Q = np.full(len(source_Q), self.support_edges[0, 1])
        return CandidateFeatures(
            source_Q, relation_Q, query_C, entity_C, features_CF, base_scores, search_result, path_statistics
        )

    def compute_source_similarity(self, similarity: EntitySimilarity) -> np.ndarray:
        """Return each entity's highest similarity to a source of the support set, in [0, 1]."""
        similarities = similarity.compute_similarities(self.subsample_support(self.support_edges)[:, 0])
        names = similarities.keys() & ("relations", "description")
        return np.max([similarities[name].max(0) for name in names], axis=0).clip(0, 1)

    def _build_logit_mask(self, candidate_mask_N: np.ndarray, source_Q: np.ndarray) -> np.ndarray:
        """Return an additive [Q, N] mask: 0 where an entity can be a new target, and -inf elsewhere."""
        source_K, _, target_K = self.support_edges.T
        mask_QN = np.tile(np.where(candidate_mask_N, np.float32(0), np.float32(-np.inf)), (len(source_Q), 1))
        if not (source_K == target_K).any():
            mask_QN[np.arange(len(source_Q)), source_Q] = -np.inf
        query_index, support_index = np.nonzero(source_Q[:, None] == source_K)
        mask_QN[query_index, target_K[support_index]] = -np.inf
        return mask_QN

    def _compute_support_log_probs(
        self,
        columns: FeatureColumns,
        logit_QN: np.ndarray,
        mask_QN: np.ndarray,
        groundings: RuleGroundings,
        weight_W: np.ndarray,
    ) -> np.ndarray:
        """Return the log of a mixture of softmax(`logit_QN`) with weight 1, the rules, and the support targets."""
        log_mass_QN = _log_softmax(logit_QN)
        rule_mass_QN = np.zeros_like(mask_QN)
        reached = (groundings.query_W, groundings.end_W)
        np.add.at(rule_mass_QN, reached, weight_W)
        log_mass_QN[reached] = np.logaddexp(log_mass_QN[reached], np.log(rule_mass_QN[reached])) + mask_QN[reached]
        targets = np.unique(self.subsample_support(self.support_edges)[:, 2])
        target_weight = SUPPORT_TARGET_WEIGHT + REPEATED_TARGET_WEIGHT * columns["repeated_targets"]
        log_target_mass = np.log(target_weight * columns["is_support_target_attention"][:, targets])
        log_mass_QN[:, targets] = np.logaddexp(log_mass_QN[:, targets], log_target_mass) + mask_QN[:, targets]
        return _log_softmax(log_mass_QN)

    def _compute_similarity_columns(self, similarity: EntitySimilarity, source_Q: np.ndarray) -> FeatureColumns:
        """Return columns that broadcast to [Q, N]. Each pair feature comes with its mean over the support edges."""
        source_K, relation_K, target_K = self.subsample_support(self.support_edges).T
        query_count = len(source_Q)
        index_K = np.arange(len(source_K))
        similarities = similarity.compute_similarities(np.concatenate([source_Q, source_K, target_K]))
        pair_features = similarity.compute_pair_features(np.concatenate([source_Q, source_K]))
        columns: FeatureColumns = {}
        for name, values in (similarities | pair_features).items():
            columns[name] = values[:query_count]
            columns[f"{name}_in_support"] = values[query_count + index_K, target_K].mean()
        source_similarity_QK = np.mean([values[:query_count, source_K] for values in similarities.values()], axis=0)
        attention_QK = torch.from_numpy(ATTENTION_SCALE * source_similarity_QK).softmax(1).numpy()
        for name, values in similarities.items():
            to_source_KN, to_target_KN = np.split(values[query_count:], 2)
            columns[f"{name}_max"] = to_target_KN.max(0)
            columns[f"{name}_mean"] = to_target_KN.mean(0)
            columns[f"{name}_attention"] = attention_QK @ to_target_KN
            columns[f"{name}_as_source"] = to_source_KN.mean(0)
            columns[f"{name}_source"] = to_source_KN[:, source_Q].max(0)[:, None]
            columns[f"{name}_within_support"] = _compute_off_diagonal_mean(to_target_KN[:, target_K])
        log_degree_N = similarity.log_degree
        target_log_degree = log_degree_N[target_K].mean()
        is_target_KN = np.zeros((len(index_K), len(log_degree_N)), np.float32)
        is_target_KN[index_K, target_K] = 1
        columns |= {
            "is_support_target": is_target_KN.mean(0) ** 0.5,
            "is_support_target_attention": attention_QK @ is_target_KN,
            "repeated_targets": _compute_off_diagonal_mean(is_target_KN[:, target_K]),
            "support_count": np.log(len(index_K)),
            "degree": log_degree_N,
            "is_isolated": log_degree_N == 0,
            "source_degree": log_degree_N[source_Q, None],
            "target_degree": target_log_degree,
            "degree_gap": abs(log_degree_N - target_log_degree),
        }
        if text_features := similarity.text_features:
            relation_E = text_features.relations[decode_relation(relation_K[0])[0], FULL_TEXT_SPAN]
            columns["relation_text_cosine"] = text_features.get_entity_vectors() @ relation_E
        return columns

    def _compute_rule_columns(
        self, groundings: RuleGroundings, weight_W: np.ndarray, candidates: SparseScores
    ) -> tuple[BeamSearchResult, FeatureColumns]:
        """Return the groundings that end at a candidate, as a search result, and each candidate's rule features."""
        candidate_W = candidates.find_indices(pack_keys(groundings.query_W, groundings.end_W))
        order = np.flatnonzero(candidate_W >= 0)
        order = order[np.lexsort((-weight_W[order], candidate_W[order]))]
        groundings = groundings.select(order)
        candidate_W = candidate_W[order]
        rules = self.rules
        probability_CR = np.zeros((len(candidates.entity_C), len(rules.rules_RH)))
        np.add.at(probability_CR, (candidate_W, groundings.rule_W), groundings.probability_W)
        support_R = (rules.probability_RK > 0).mean(1)
        columns = {
            "rules_weighted": np.log1p(10 * probability_CR @ rules.weight_R),
            "rules_best": np.sqrt(probability_CR * rules.probability_RK.mean(1)).max(1, initial=0),
            "rules_support": ((probability_CR > 0) * support_R).max(1, initial=0),
            "rules_count": np.log1p((probability_CR > 0).sum(1)),
            "rules_max_weight": np.log1p(rules.weight_R.max(initial=0)),
        }
        for length in range(1, MAX_RULE_LENGTH + 1):
            length_support_R = np.where(rules.length_R == length, support_R, 0)
            columns[f"rules_of_length_{length}"] = np.log1p(100 * probability_CR @ length_support_R)
        reached, starts = np.unique(candidate_W, return_index=True)
        scores = candidates._replace(score_C=columns["rules_weighted"]).select(reached)
        offsets = np.append(starts, len(candidate_W))
        return BeamSearchResult(scores, offsets, groundings.steps_WH2, np.log(weight_W[order])), columns


def _sum_columns(columns: FeatureColumns, weights: dict[str, float], mask_QN: np.ndarray) -> np.ndarray:
    """Return `mask_QN` plus the weighted sum of the `columns` that are present."""
    return sum((np.float32(weight) * columns[name] for name, weight in weights.items() if name in columns), mask_QN)


def _compute_off_diagonal_mean(values_KK: np.ndarray) -> np.ndarray:
    return (values_KK.sum() - values_KK.trace()) / max(len(values_KK) * (len(values_KK) - 1), 1)


def _log_softmax(logit_QN: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logit_QN).log_softmax(1).nan_to_num(nan=-np.inf, neginf=-np.inf).numpy()
