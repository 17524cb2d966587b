"""Metrics grouped by relation, by distance (CycDE section 4.6) and by pattern cluster (section 4.9)."""

import warnings
from collections.abc import Callable, Sequence
from typing import NotRequired

import numpy as np
import torch
from torch.nn import functional as F

from kgrl.evaluation.metrics import MetricsBySide, bootstrap_intervals, compute_side_metrics
from kgrl.graph.csr import Graph, encode_relation
from kgrl.graph.distances import MAX_DISTANCE, compute_distances
from kgrl.nn.kge import KGEModel

MAX_CLUSTERS = 200
MIN_FACTS_PER_CLUSTER = 10
K_MEANS_ITERATIONS = 15
COVERAGE_THRESHOLD = 0.2
"""A cluster is covered if its tail Hits@1 exceeds this."""
UNKNOWN_GROUP = "(not in the graph)"


class GroupMetrics(MetricsBySide):
    group: str
    facts: int
    intervals: dict[str, list[float]]
    """The bootstrap interval of each side's MRR."""
    mostly: NotRequired[str]
    """A cluster's most frequent relation."""


def group_by_relation(facts: np.ndarray, ranks: np.ndarray, relation_ids: Sequence[str]) -> list[GroupMetrics]:
    names = [*relation_ids, UNKNOWN_GROUP]
    groups = _compute_group_metrics(facts[:, 1].clip(max=len(relation_ids)), ranks, names.__getitem__)
    return sorted(groups.values(), key=lambda group: -group["facts"])


def group_by_distance(facts: np.ndarray, ranks: np.ndarray, graph: Graph) -> list[GroupMetrics]:
    names = [*map(str, range(MAX_DISTANCE + 1)), f"over {MAX_DISTANCE}, or no path"]
    distance_F = compute_distances(graph, facts[:, 0], facts[:, 2])
    return list(_compute_group_metrics(distance_F, ranks, names.__getitem__).values())


def group_by_cluster(
    facts: np.ndarray, ranks: np.ndarray, cluster_F: np.ndarray, relation_ids: Sequence[str]
) -> list[GroupMetrics]:
    groups = _compute_group_metrics(cluster_F, ranks, lambda index: str(index + 1) if index >= 0 else UNKNOWN_GROUP)
    for cluster, group in groups.items():
        if cluster >= 0:
            group["mostly"] = relation_ids[int(np.bincount(facts[cluster_F == cluster, 1]).argmax())]
    return sorted(groups.values(), key=lambda group: -group["facts"])


def compute_coverage(clusters: list[GroupMetrics]) -> float:
    """Return the fraction of `clusters` that are covered, not counting `UNKNOWN_GROUP`."""
    is_covered = [group["tail"]["hits@1"] > COVERAGE_THRESHOLD for group in clusters if group["group"] != UNKNOWN_GROUP]
    return sum(is_covered) / len(is_covered)


def cluster_facts(facts: np.ndarray, kge: KGEModel, graph: Graph) -> np.ndarray:
    """Return each fact's k-means cluster by its normalized head and relation embeddings, or -1 if it lacks one."""
    cluster_F = np.full(len(facts), -1)
    relation_F = encode_relation(facts[:, 1])
    rows = np.flatnonzero(graph.is_in_vocabulary(facts[:, 0], relation_F))
    if len(rows):
        pairs, pair_F = np.unique(np.column_stack([facts[rows, 0], relation_F[rows]]), axis=0, return_inverse=True)
        head_PE = F.normalize(kge.entities.weight[pairs[:, 0]])
        relation_PE = F.normalize(kge.relations[pairs[:, 1]])
        cluster_count = max(1, min(MAX_CLUSTERS, len(rows) // MIN_FACTS_PER_CLUSTER, len(pairs)))
        cluster_F[rows] = _run_k_means(torch.cat([head_PE, relation_PE], dim=1).numpy(), cluster_count)[pair_F]
    return cluster_F


def _run_k_means(point_PE: np.ndarray, cluster_count: int) -> np.ndarray:
    from scipy.cluster.vq import kmeans2  # Slow to import, and `ask` imports this module.

    center_KE = np.random.default_rng(0).choice(point_PE, cluster_count, replace=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        return kmeans2(point_PE, center_KE, K_MEANS_ITERATIONS, minit="matrix")[1]


def _compute_group_metrics(
    label_F: np.ndarray, ranks: np.ndarray, get_name: Callable[[int], str]
) -> dict[int, GroupMetrics]:
    groups = {}
    for label in np.unique(label_F).tolist():
        group_ranks = ranks[np.tile(label_F == label, 2)]
        intervals = {side: bounds["mrr"] for side, bounds in bootstrap_intervals(group_ranks).items()}
        groups[label] = GroupMetrics(
            group=get_name(label), facts=len(group_ranks) // 2, **compute_side_metrics(group_ranks), intervals=intervals
        )
    return groups
