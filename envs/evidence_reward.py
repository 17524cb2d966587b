"""Rewards a walk that reaches its target by its quality as an explanation."""

from typing import NamedTuple

import numpy as np

from kgrl.data import Dataset
from kgrl.graph.csr import STOP, Graph
from kgrl.graph.path_filter import PathFilter
from kgrl.graph.path_quality import score_paths
from kgrl.graph.paths import is_simple_path
from kgrl.graph.rule_counts import BULK_EFFORT, RuleCounter
from kgrl.graph.rules import RuleEvaluator, RuleIndex, RuleStatistics, hash_rules
from kgrl.recipe import Recipe, ResolvedRecipe

EVIDENCE_SETTINGS = (
    *("evidence_weight", "good_path_weight", "precision_weight", "specificity_weight", "novelty_weight"),
    *("constraint_weight", "path_types", "path_max_degree"),
)
WEAK_PATH_TERM = 0.05
MIN_PRECISION_TERM = 0.02
VIOLATION_TERM = 0.1


class Hits(NamedTuple):
    """Walks that end at their query's target, one in each row."""

    query_index: np.ndarray
    source: np.ndarray
    relation: np.ndarray
    steps: np.ndarray

    @property
    def has_rule(self) -> np.ndarray:
        """A walk that revisits an entity, or has no edge, grounds no rule."""
        return is_simple_path(self.source.astype(np.int64), self.steps) & (self.steps[:, 0, 0] != STOP)


def has_evidence_terms(recipe: ResolvedRecipe) -> bool:
    """Return whether `recipe` rewards some hits less than others."""
    return bool(recipe.evidence_weight) or _has_path_constraint(recipe)


def build_path_filter(recipe: Recipe, dataset: Dataset, graph: Graph) -> PathFilter | None:
    """Return the filter of the recipe's path constraint, if any. Raises a KgrlError for a type that `dataset` lacks."""
    if not _has_path_constraint(recipe):
        return None
    max_degree = None if recipe.path_max_degree == "none" else recipe.path_max_degree
    return PathFilter.from_options(dataset, graph, recipe.path_types, max_degree)


def _has_path_constraint(recipe: Recipe) -> bool:
    return bool(recipe.path_types) or recipe.path_max_degree != "none"


class EvidenceReward:
    """The product of five terms in (0, 1], each raised to the power of its weight in `recipe`."""

    def __init__(
        self, recipe: ResolvedRecipe, rule_evaluator: RuleEvaluator, rules: RuleIndex, path_filter: PathFilter | None
    ) -> None:
        """`rules` are those mined from the graph of `rule_evaluator`. `path_filter` is from `build_path_filter`."""
        self.recipe = recipe
        self.rule_evaluator = rule_evaluator
        self.rule_counter = RuleCounter(rule_evaluator)
        self.rules = rules
        self.path_filter = path_filter

    def compute_reward(self, hits: Hits) -> np.ndarray:
        recipe = self.recipe
        reward_W = np.ones(len(hits.steps))
        for weight, compute_term in (
            (recipe.good_path_weight, self.compute_good_path_term),
            (recipe.precision_weight, self.compute_precision_term),
            (recipe.specificity_weight, self.compute_specificity_term),
            (recipe.novelty_weight, self.compute_novelty_term),
        ):
            if exponent := recipe.evidence_weight * weight:
                reward_W *= compute_term(hits) ** exponent
        if self.path_filter:
            reward_W[~self.path_filter.is_allowed(hits.steps)] *= VIOLATION_TERM**recipe.constraint_weight
        return reward_W

    def compute_good_path_term(self, hits: Hits) -> np.ndarray:
        """Return 1 for each walk whose rule was mined and beats the base rate, and otherwise `WEAK_PATH_TERM`."""
        statistics = self.rules.get_statistics(hits.relation, hits.steps)
        score_W = score_paths(statistics, self.rule_evaluator.base_rate[hits.relation], hits.steps)
        return np.where(hits.has_rule & (score_W > 1), 1, WEAK_PATH_TERM)

    def compute_precision_term(self, hits: Hits) -> np.ndarray:
        """Return the whole-graph precision of each walk's rule without the query's fact, rescaled to be positive."""
        has_rule_W = hits.has_rule
        counts = self.rule_counter.count_rules(hits.relation[has_rule_W], hits.steps[has_rule_W], BULK_EFFORT)
        edges_W3 = np.column_stack([hits.source, hits.relation, hits.steps[:, -1, 1]])
        support = counts.support - self.rule_evaluator.graph.has_edges(edges_W3[has_rule_W])
        precision_W = np.zeros(len(has_rule_W))
        precision_W[has_rule_W] = RuleStatistics(support.clip(min=0), counts.groundings).confidence
        return MIN_PRECISION_TERM + (1 - MIN_PRECISION_TERM) * precision_W

    def compute_specificity_term(self, hits: Hits) -> np.ndarray:
        """Return the product of `min(1, mean degree / degree)` over the inner entities of each walk."""
        graph = self.rule_evaluator.graph
        is_inner_WH = hits.steps[:, 1:, 0] != STOP
        degree_WH = graph.get_degrees(hits.steps[:, :-1, 1])
        mean_degree = graph.num_edges / graph.num_entities
        return np.prod(mean_degree / np.maximum(degree_WH, mean_degree), axis=1, where=is_inner_WH)

    def compute_novelty_term(self, hits: Hits) -> np.ndarray:
        """Return 1 over the number of distinct paths in `hits` that have each walk's query and rule."""
        rule_key_W = hash_rules(hits.query_index, hits.steps)
        _, distinct = np.unique(hash_rules(rule_key_W, hits.steps[:, :, ::-1].copy()), return_index=True)
        rule_keys, path_counts = np.unique(rule_key_W[distinct], return_counts=True)
        return 1 / path_counts[np.searchsorted(rule_keys, rule_key_W)]
