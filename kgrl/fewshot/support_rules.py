"""Path rules mined from the support set of a relation, and their groundings from other entities.

Shapes: K support edges, R rules, H hops, Q queries, W groundings (walks).
"""

from typing import NamedTuple

import numpy as np

from kgrl.graph.csr import STOP, Graph
from kgrl.graph.paths import is_simple_path, sample_paths
from kgrl.graph.queries import NONE

MAX_RULE_LENGTH = 3
MAX_RULES = 32
SAMPLES_PER_SUPPORT_EDGE = 3
MIN_PROBABILITY = 1 / 400
"""A grounding with a lower probability is uninformative, and is pruned."""
SMOOTHING = 0.02
"""Added to a rule's probability of a support edge, so that missing one edge does not eliminate the rule."""
MAX_EFFECTIVE_SUPPORT = 3


class RuleGroundings(NamedTuple):
    query_W: np.ndarray
    rule_W: np.ndarray
    steps_WH2: np.ndarray
    probability_W: np.ndarray
    """The probability of this grounding under a uniform random walk that follows the rule."""

    @classmethod
    def ground_rules(cls, graph: Graph, source_Q: np.ndarray, rules_RH: np.ndarray) -> RuleGroundings:
        """Return the simple paths that follow each rule from each source, down to `MIN_PROBABILITY`."""
        query_W, rule_W = np.indices((len(source_Q), len(rules_RH))).reshape(2, -1)
        steps_WH2 = np.stack(np.broadcast_arrays(rules_RH[rule_W], source_Q[query_W, None]), axis=2).astype(np.int32)
        groundings = cls(query_W, rule_W, steps_WH2, np.ones(len(rule_W)))
        for hop in range(rules_RH.shape[1]):
            relation_W, entity_W = groundings.steps_WH2[:, hop].T
            target_count_W = graph.count_targets(entity_W, relation_W)
            is_probable_W = groundings.probability_W >= MIN_PROBABILITY * target_count_W
            expanded = np.flatnonzero((target_count_W > 0) & is_probable_W)
            parent, next_entity = graph.get_targets(entity_W[expanded], relation_W[expanded])
            groundings = groundings.select(np.concatenate([expanded[parent], np.flatnonzero(relation_W == STOP)]))
            groundings.steps_WH2[: len(next_entity), hop:, 1] = next_entity[:, None]
            groundings.probability_W[: len(next_entity)] /= target_count_W[expanded[parent]]
        return groundings.select(is_simple_path(source_Q[groundings.query_W].astype(np.int64), groundings.steps_WH2))

    def select(self, indices: np.ndarray) -> RuleGroundings:
        return RuleGroundings(*(column[indices] for column in self))

    @property
    def end_W(self) -> np.ndarray:
        return self.steps_WH2[:, -1, 1]


class SupportRules(NamedTuple):
    """The rules that connect the sources of a support set to their targets, by descending weight."""

    rules_RH: np.ndarray
    """Up to `MAX_RULE_LENGTH` relations each, padded with `STOP` to `max_hops` columns like every array of paths."""
    probability_RK: np.ndarray
    """The probability that following a rule from a support edge's source ends at its target."""

    @classmethod
    def from_support(cls, graph: Graph, support_edges: np.ndarray, max_hops: int) -> SupportRules:
        """Mine rules from `support_edges`, which are rows of (source, directed relation, target)."""
        source_K, _, target_K = support_edges.T
        has_edges_K = (graph.get_degrees(source_K) > 0) & (graph.get_degrees(target_K) > 0)
        edges = support_edges[has_edges_K & (source_K != target_K)]
        query_rows = np.column_stack([edges, np.full(len(edges), NONE)]).astype(np.int32)
        query_rows = query_rows.repeat(SAMPLES_PER_SUPPORT_EDGE, axis=0)
        steps_PH2 = sample_paths(graph, query_rows, min(max_hops, MAX_RULE_LENGTH), 1)[1]
        rules_RH = np.unique(steps_PH2[:, :, 0], axis=0)
        groundings = RuleGroundings.ground_rules(graph, source_K, rules_RH)
        hits = groundings.select(groundings.end_W == target_K[groundings.query_W])
        probability_RK = np.zeros((len(rules_RH), len(support_edges)))
        np.add.at(probability_RK, (hits.rule_W, hits.query_W), hits.probability_W)
        order = np.argsort(-cls(rules_RH, probability_RK).weight_R, kind="stable")
        selected = order[probability_RK[order].any(1)][:MAX_RULES]
        padding_hops = max_hops - rules_RH.shape[1]
        padded_rules_RH = np.pad(rules_RH[selected], ((0, 0), (0, padding_hops)), constant_values=STOP)
        return cls(padded_rules_RH, probability_RK[selected])

    @property
    def length_R(self) -> np.ndarray:
        return (self.rules_RH != STOP).sum(1)

    @property
    def weight_R(self) -> np.ndarray:
        """Each rule's likelihood ratio on the support set, which counts as at most `MAX_EFFECTIVE_SUPPORT` edges.

        Long rules far outnumber short ones, so the prior decays with the length.
        """
        effective_support = min(self.probability_RK.shape[1], MAX_EFFECTIVE_SUPPORT)
        log_ratio_R = np.log1p(self.probability_RK / SMOOTHING).mean(1) * effective_support
        return np.expm1(log_ratio_R) * 0.3**self.length_R
