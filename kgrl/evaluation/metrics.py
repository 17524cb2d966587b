"""MRR and Hits@k for tail queries, head queries and both, with bootstrap intervals.

An array that covers both sides has a value for each fact's tail query, followed by one for each fact's head query.
"""

from typing import TypedDict

import numpy as np

Metrics = TypedDict("Metrics", {"mrr": float, "hits@1": float, "hits@3": float, "hits@10": float})
METRIC_NAMES = ("mrr", "hits@1", "hits@3", "hits@10")
SIDES = ("tail", "head", "both")
NUM_RESAMPLES = 1000
SAMPLE_CHUNK_SIZE = 2**20


class MetricsBySide(TypedDict):
    tail: Metrics
    head: Metrics
    both: Metrics


def compute_metrics(ranks: np.ndarray) -> Metrics:
    mrr, hits_at_1, hits_at_3, hits_at_10 = _compute_per_query_metrics(ranks).mean(0).tolist()
    return {"mrr": mrr, "hits@1": hits_at_1, "hits@3": hits_at_3, "hits@10": hits_at_10}


def compute_side_metrics(ranks: np.ndarray) -> MetricsBySide:
    tail_ranks, head_ranks = np.split(ranks, 2)
    return {"tail": compute_metrics(tail_ranks), "head": compute_metrics(head_ranks), "both": compute_metrics(ranks)}


def compute_side_rates(flags: np.ndarray) -> dict[str, float]:
    """Return the fraction of true `flags` on each side."""
    return {side: float(values.mean()) for side, values in zip(SIDES, [*np.split(flags, 2), flags], strict=True)}


def bootstrap_intervals(ranks: np.ndarray) -> dict[str, dict[str, list[float]]]:
    """Return 95% percentile intervals by side and metric. Facts are resampled, so their two queries stay paired."""
    from scipy.stats import bootstrap  # Slow to import, and `ask` imports this module.

    tail_FM, head_FM = np.split(_compute_per_query_metrics(ranks), 2)
    metrics_FM = np.hstack([tail_FM, head_FM, (tail_FM + head_FM) / 2])
    fact_count = len(tail_FM)

    def compute_means(index_RF: np.ndarray, axis: int) -> np.ndarray:
        """Weight the facts by their counts in each resample, which is much faster than gathering their rows."""
        offset_R1 = fact_count * np.arange(len(index_RF))[:, None]
        count_RF = np.bincount((index_RF.astype(np.int64) + offset_R1).ravel(), minlength=index_RF.size)
        return (count_RF.reshape(index_RF.shape) @ metrics_FM).T / fact_count

    low_M = high_M = metrics_FM[0]
    if fact_count > 1:  # SciPy rejects a single observation.
        low_M, high_M = bootstrap(
            [np.arange(fact_count)],
            compute_means,
            n_resamples=NUM_RESAMPLES,
            batch=max(1, SAMPLE_CHUNK_SIZE // fact_count),
            method="percentile",
            rng=np.random.default_rng(0),
        ).confidence_interval
    bounds_SM2 = np.column_stack([low_M, high_M]).reshape(len(SIDES), len(METRIC_NAMES), 2).tolist()
    return {side: dict(zip(METRIC_NAMES, bounds, strict=True)) for side, bounds in zip(SIDES, bounds_SM2, strict=True)}


def _compute_per_query_metrics(ranks: np.ndarray) -> np.ndarray:
    return np.column_stack([1 / ranks, ranks <= 1, ranks <= 3, ranks <= 10])
