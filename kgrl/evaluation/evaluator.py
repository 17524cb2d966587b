"""Computes the result of `evaluate` on a set of facts."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from kgrl.base_models.registry import get_report_key
from kgrl.evaluation import breakdowns
from kgrl.evaluation.backtest import BacktestResult
from kgrl.evaluation.breakdowns import GroupMetrics
from kgrl.evaluation.calibration import CalibrationMetrics, ClassificationMetrics, evaluate_calibration
from kgrl.evaluation.metrics import MetricsBySide, bootstrap_intervals, compute_side_metrics, compute_side_rates
from kgrl.evaluation.predictions import PATHS_ONLY, RERANKER, collect_ranks
from kgrl.graph.csr import Graph, to_bidirectional_edges
from kgrl.inference.predictor import LinkPredictor
from kgrl.inference.restriction import NO_RESTRICTION, FactRestriction

_FEW_SHOT_REPORT_KEYS = {"support": "examples"}
"""The keys in `EvaluationResult["alone"]` of the few-shot scorers, which are not in the list of base models."""


class RestrictionSummary(TypedDict):
    end: str
    """The restricted end: "tail" or "head"."""
    entities: int
    """The number of allowed entities."""
    omitted_facts: int
    """The number of facts that were not scored because that end is not allowed."""


class EvaluationResult(MetricsBySide):
    split: str
    """The name of the evaluated facts."""
    facts: int
    intervals: dict[str, dict[str, list[float]]]
    """By side and metric: the 95% bootstrap interval."""
    alone: dict[str, MetricsBySide]
    """Each base model without the reranker. The GNN ranks the other base models' candidates as well as its own."""
    paths_only: MetricsBySide
    """The reranker, restricted to the candidates that a walk reached."""
    reached: dict[str, float]
    """By side: the fraction of targets at which a walk ended."""
    first_with_path: dict[str, float]
    """By side: the fraction of top-1 predictions with a path whose rule is above the relation's base rate."""
    by_relation: list[GroupMetrics]
    by_distance: list[GroupMetrics]
    by_cluster: NotRequired[list[GroupMetrics]]
    cluster_coverage: NotRequired[float]
    calibration: NotRequired[CalibrationMetrics]
    false_facts: NotRequired[ClassificationMetrics]
    restriction: NotRequired[RestrictionSummary]
    backtest: NotRequired[list[BacktestResult]]


def evaluate_facts(
    predictor: LinkPredictor,
    facts: np.ndarray,
    filter_graph: Graph,
    known_graph: Graph | None,
    split: str,
    relation_ids: Sequence[str],
    restriction: FactRestriction = NO_RESTRICTION,
) -> EvaluationResult:
    """Evaluate the tail query and the head query of every fact.

    `filter_graph` holds all true facts, and `known_graph` those that `ask` would omit. Without `known_graph`,
    calibration is not measured: on a subset of the held-out facts, too many true answers would count as false.
    """
    graph = predictor.graph
    edges = to_bidirectional_edges(facts)
    ranks, reached_Q, top1 = collect_ranks(predictor, edges, filter_graph, known_graph or graph, restriction)
    reranker_ranks = ranks.pop(RERANKER)
    path_ranks = ranks.pop(PATHS_ONLY)
    answered_rates = compute_side_rates(top1.edges_Q3[:, 2] >= 0)
    supported_rates = compute_side_rates(top1.supported_Q)
    result = EvaluationResult(
        split=split,
        facts=len(facts),
        **compute_side_metrics(reranker_ranks),
        intervals=bootstrap_intervals(reranker_ranks),
        alone={
            _FEW_SHOT_REPORT_KEYS.get(name, get_report_key(name)): compute_side_metrics(base_ranks)
            for name, base_ranks in ranks.items()
        },
        paths_only=compute_side_metrics(path_ranks),
        reached=compute_side_rates(reached_Q),
        first_with_path={side: rate / (answered_rates[side] or 1) for side, rate in supported_rates.items()},
        by_relation=breakdowns.group_by_relation(facts, reranker_ranks, relation_ids),
        by_distance=breakdowns.group_by_distance(facts, reranker_ranks, graph),
    )
    if kge := predictor.candidate_generator.kge:
        cluster_F = breakdowns.cluster_facts(facts, kge, graph)
        result["by_cluster"] = breakdowns.group_by_cluster(facts, reranker_ranks, cluster_F, relation_ids)
        if (cluster_F >= 0).any():
            result["cluster_coverage"] = breakdowns.compute_coverage(result["by_cluster"])
    if known_graph and (calibration := evaluate_calibration(predictor, top1, filter_graph, known_graph)):
        result["calibration"] = calibration
    return result
