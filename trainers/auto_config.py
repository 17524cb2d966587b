"""Resolves the "auto" settings from the graph's statistics, its held-out facts and the hardware."""

from typing import NamedTuple

import numpy as np

from kgrl.graph.csr import Graph
from kgrl.graph.distances import MAX_DISTANCE, compute_distances
from kgrl.graph.targets import UNIFORM_EDGES, EdgeMixture
from kgrl.recipe import Recipe, ResolvedRecipe

MIN_HOPS = 3
DISTANCE_QUANTILE = 0.92
MIN_REACHABLE_FACTS = 50
MIN_GNN_LAYERS = 4
EDGES_PER_HOP = 16_000
"""The approximate number of edges that one hop of beam search should score."""
KGE_PARAMETER_COUNT = 2**25
DENSE_FACTS_PER_ENTITY = 3
MIN_GPU_EDGES = 100_000
"""A smaller graph keeps the CPU's sizes on a GPU: its models are limited by the data, and not by compute."""
POLICY_QUERIES_PER_CPU = 24
MAX_SUBGRAPH_SIZE = 192
MAX_SUBGRAPH_GROWTH = 1.5
"""The subgraph size also sets the cost of a query, which may later be answered on a CPU."""


class Hardware(NamedTuple):
    """The resources of one training run, or of one trial."""

    device_type: str = "cpu"
    """The learners' `torch.device.type`."""
    cpu_count: int = 2
    """The CPUs of the learners and of their workers together."""


def resolve_auto_options(
    recipe: Recipe,
    graph: Graph,
    validation_facts: np.ndarray,
    hardware: Hardware | None = None,
    target_edges: EdgeMixture = UNIFORM_EDGES,
) -> ResolvedRecipe:
    mean_degree = graph.num_edges / graph.num_entities
    mean_neighbor_degree = np.square(np.diff(graph.offsets), dtype=np.float64).sum() / graph.num_edges
    max_hops = _select_max_hops(graph, validation_facts) if recipe.max_hops == "auto" else recipe.max_hops
    subgraph_size = min(440 / mean_degree**0.5, 560 / mean_neighbor_degree ** (1 / 3))
    subgraph_size *= (graph.num_edges / target_edges.count_epoch_edges(graph)) ** 0.5  # Fewer queries can cost more.
    defaults = {
        "max_hops": max_hops,
        "beam_width": _round_and_clip(EDGES_PER_HOP / mean_neighbor_degree, 24, 64),
        "scorer_width": _round_and_clip(KGE_PARAMETER_COUNT / graph.num_entities, 64, 256),
        "vicinity_size": _round_and_clip(subgraph_size, 32, MAX_SUBGRAPH_SIZE),
        "surveyor_layers": max(max_hops, MIN_GNN_LAYERS),
        "raw_entity_weight": 0.0 if mean_degree >= 2 * DENSE_FACTS_PER_ENTITY else 0.5,
    }
    if hardware and hardware.device_type != "cpu" and graph.num_edges >= MIN_GPU_EDGES:
        # A recipe that lists a network's steps by interval replays a run, which had the CPU's sizes where it omits one.
        if not isinstance(recipe.surveyor_updates, tuple):
            defaults |= _select_gpu_gnn_sizes(subgraph_size, max_hops, hardware.cpu_count)
        if not isinstance(recipe.scorer_updates, tuple) and recipe.scorer == "complex" and recipe.judge:
            defaults |= _select_gpu_kge_sizes(graph.num_entities)
        if recipe.epoch_updates == "auto":
            defaults["questions_per_update"] = _round_and_clip(POLICY_QUERIES_PER_CPU * hardware.cpu_count, 256, 1024)
    return recipe.resolve(defaults)


def _select_gpu_gnn_sizes(cpu_subgraph_size: float, max_hops: int, cpu_count: int) -> dict[str, float]:
    """Return the GNN's settings. Each sampled node costs CPU time, so the subgraph grows with `cpu_count`."""
    growth = min(max(cpu_count / 8, 1), MAX_SUBGRAPH_GROWTH)
    return {
        "vicinity_size": _round_and_clip(growth * cpu_subgraph_size, 32, int(growth * MAX_SUBGRAPH_SIZE)),
        "surveyor_layers": max(max_hops, MIN_GNN_LAYERS) + 1,
        "gnn_batch_size": 256,
    }


def _select_gpu_kge_sizes(entity_count: int) -> dict[str, float]:
    return {
        "scorer_width": _round_and_clip(2 * KGE_PARAMETER_COUNT / entity_count, 64, 1024),
        "kge_batch_size": 4096,
        "kge_negatives": 4096,
        "kge_penalty_weight": 0.35,
    }


def _select_max_hops(graph: Graph, facts: np.ndarray) -> int:
    """Return the `DISTANCE_QUANTILE` of the head-to-tail distances of those `facts` within `MAX_DISTANCE`."""
    distances = compute_distances(graph, facts[:, 0], facts[:, 2])
    reachable_distances = distances[distances <= MAX_DISTANCE]
    if len(reachable_distances) < MIN_REACHABLE_FACTS:
        return MIN_HOPS
    return max(MIN_HOPS, int(np.quantile(reachable_distances, DISTANCE_QUANTILE, method="higher")))


def _round_and_clip(value: float, minimum: int, maximum: int) -> int:
    """Round `value` to a multiple of 8, and clip it to [`minimum`, `maximum`]."""
    return min(max(8 * round(value / 8), minimum), maximum)
