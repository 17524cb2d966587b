"""Compiles the CPU kernels ahead of training, so that compilation is never charged to a time limit."""

from contextlib import suppress

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kgrl import kernels
from kgrl.budget import Stopwatch


def compile_kernels() -> float:
    """Compile every kernel unless the cache is complete, and return the seconds that this took."""
    if kernels.is_cache_complete():
        return 0.0
    stopwatch = Stopwatch()
    kernels.announce_compilation()

    from kgrl.trainers.warmup import run_warmup  # Not at module level: a task that finds a full cache stays cheap.

    run_warmup()
    kernels.mark_cache_complete()
    return stopwatch.elapsed_seconds


def compile_cluster_kernels() -> float:
    """Run `compile_kernels` for this process and on every node with a CPU, and return the seconds spent compiling.

    It runs in workers that then exit, because the compiler's memory would stay in use for the whole run.
    """
    stopwatch = Stopwatch()
    local_node_id = ray.get_runtime_context().get_node_id()
    node_ids = {node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")}
    node_ids.discard(local_node_id)
    if has_compiled := not kernels.is_cache_complete():
        kernels.announce_compilation()
        node_ids.add(local_node_id)
    task = ray.remote(num_cpus=0, max_calls=1)(compile_kernels)
    strategies = [NodeAffinitySchedulingStrategy(node_id, soft=False) for node_id in node_ids]
    references = [
        task.options(name="compile kernels", scheduling_strategy=strategy).remote() for strategy in strategies
    ]
    for reference in references:
        with suppress(ray.exceptions.RayError):  # The node is lost or lacks kgrl. Starting an actor there reports that.
            has_compiled |= ray.get(reference) > 0
    compile_kernels()  # On an existing cluster, this process may have another cache directory than its node's workers.
    return stopwatch.elapsed_seconds if has_compiled else 0
