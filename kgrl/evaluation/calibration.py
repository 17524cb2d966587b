"""Evaluation of confidences: expected calibration error (ECE) and triple classification."""

from typing import TypedDict

import numpy as np

from kgrl.evaluation.predictions import Top1Predictions, predict_top1
from kgrl.graph.csr import Graph
from kgrl.graph.query_sampling import BACKGROUND_QUERIES_PER_QUERY, sample_background_queries
from kgrl.inference.predictor import LinkPredictor

NUM_BINS = 10
MAX_BACKGROUND_QUERIES = 4000


class CalibrationBin(TypedDict):
    confidence: float
    right: float
    """The accuracy within this bin."""
    share: float
    """This bin's weighted fraction of all top-1 predictions."""


class CalibrationMetrics(TypedDict):
    error: float
    """The ECE: the mean gap between confidence and accuracy, over bins of equal width."""
    questions: int
    bins: list[CalibrationBin]


class ClassificationMetrics(TypedDict):
    true: int
    false: int
    auc: float
    accuracy: float
    """Balanced accuracy. Each half of the facts is classified with the best threshold for the other half."""
    accuracy_at_half: float
    """Balanced accuracy with a confidence threshold of 0.5."""


def evaluate_calibration(
    predictor: LinkPredictor, top1: Top1Predictions, filter_graph: Graph, known_graph: Graph
) -> CalibrationMetrics | None:
    """Return the ECE over `top1` and similar background queries. `top1` has a third of the weight on any graph."""
    predicted_edges = top1.edges_Q3[top1.edges_Q3[:, 2] >= 0]
    if not len(predicted_edges):
        return None
    rng = np.random.default_rng(0)
    graph = predictor.rule_evaluator.graph
    templates = rng.permutation(predicted_edges)[: MAX_BACKGROUND_QUERIES // BACKGROUND_QUERIES_PER_QUERY]
    templates = templates[graph.is_in_vocabulary(templates[:, 0], templates[:, 1])]
    background_queries = sample_background_queries(graph, templates[:, 0], templates[:, 1], rng)
    background = predict_top1(predictor, background_queries, known_graph)
    edges_Q3 = np.concatenate([top1.edges_Q3, background.edges_Q3])
    confidence_Q = np.concatenate([top1.confidence_Q, background.confidence_Q])
    background_weight = len(predicted_edges) / max(len(templates), 1)
    weight_Q = np.repeat([1, background_weight], [len(top1.edges_Q3), len(background.edges_Q3)])
    answered_Q = edges_Q3[:, 2] >= 0
    return compute_ece(confidence_Q[answered_Q], filter_graph.has_edges(edges_Q3[answered_Q]), weight_Q[answered_Q])


def compute_ece(confidence_Q: np.ndarray, is_correct_Q: np.ndarray, weight_Q: np.ndarray) -> CalibrationMetrics:
    bin_Q = (confidence_Q * NUM_BINS).astype(int).clip(max=NUM_BINS - 1)
    weight_Q = weight_Q / weight_Q.sum()
    weight_B = np.bincount(bin_Q, weight_Q)
    confidence_sum_B = np.bincount(bin_Q, weight_Q * confidence_Q)
    correct_sum_B = np.bincount(bin_Q, weight_Q * is_correct_Q)
    bins = [
        CalibrationBin(
            confidence=float(confidence_sum_B[index] / weight_B[index]),
            right=float(correct_sum_B[index] / weight_B[index]),
            share=float(weight_B[index]),
        )
        for index in np.flatnonzero(weight_B)
    ]
    return CalibrationMetrics(error=float(abs(confidence_sum_B - correct_sum_B).sum()), questions=len(bin_Q), bins=bins)


def evaluate_classification(positive_scores: np.ndarray, negative_scores: np.ndarray) -> ClassificationMetrics:
    """Return the AUC and balanced accuracy, from the confidences of at least two true facts and two false ones.

    A fact that cannot be queried has NaN, which counts as 0.
    """
    from scipy.stats import mannwhitneyu  # Slow to import, and `ask` imports this module.

    rng = np.random.default_rng(0)
    positives = rng.permutation(np.nan_to_num(positive_scores))
    negatives = rng.permutation(np.nan_to_num(negative_scores))
    folds = [(np.sort(positives[fold::2]), np.sort(negatives[fold::2])) for fold in (0, 1)]
    accuracies = []
    for tuning_fold, test_fold in (folds, folds[::-1]):
        scores = np.unique(np.concatenate(tuning_fold))
        thresholds = np.append((scores[1:] + scores[:-1]) / 2, 0.5)
        best_threshold = thresholds[_compute_balanced_accuracy(*tuning_fold, thresholds).argmax()]
        accuracies.append(_compute_balanced_accuracy(*test_fold, best_threshold))
    positives.sort()
    negatives.sort()
    u_statistic = mannwhitneyu(positives.astype(float), negatives.astype(float), method="asymptotic").statistic
    return ClassificationMetrics(
        true=len(positives),
        false=len(negatives),
        auc=float(u_statistic / (len(positives) * len(negatives))),
        accuracy=float(np.mean(accuracies)),
        accuracy_at_half=float(_compute_balanced_accuracy(positives, negatives, 0.5)),
    )


def _compute_balanced_accuracy(
    sorted_positives: np.ndarray, sorted_negatives: np.ndarray, threshold: np.ndarray | float
) -> np.ndarray:
    false_negative_rate = np.searchsorted(sorted_positives, threshold) / len(sorted_positives)
    true_negative_rate = np.searchsorted(sorted_negatives, threshold) / len(sorted_negatives)
    return np.asarray((1 - false_negative_rate + true_negative_rate) / 2)
