"""Obtains placement groups, and waits for resources that are in use or that an autoscaler has yet to add."""

import logging
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from threading import Event
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node, total_resources_per_node
from ray.util.placement_group import (
    PlacementGroup,
    get_current_placement_group,
    placement_group,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kgrl.budget import Budget
from kgrl.errors import KgrlError
from kgrl.trainers.session import is_private_cluster

log = logging.getLogger(__name__)

TIMEOUT_VARIABLE = "KGRL_RESOURCE_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 900
"""A cloud provider can take ten minutes to start a GPU node and pull its image."""
SCHEDULING_SECONDS = 3
"""Ray schedules a placement group within this time if its resources are free."""
REPORT_INTERVAL_SECONDS = 0.3
"""Ray's table of free resources is up to date after this time."""
MIN_GPU_FRACTION = 0.01
GPU_UNITS = 10_000
"""Ray counts a GPU in this many parts."""

Bundle = dict[str, float]


class NodeResources(NamedTuple):
    cpus: int
    gpus: float

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> NodeResources:
        return cls(int(bundle.get("CPU", 0)), bundle.get("GPU", 0))


def list_free_nodes() -> list[NodeResources]:
    return list(map(NodeResources.from_bundle, available_resources_per_node().values()))


def divide_gpus(gpus: float, process_count: int) -> float:
    """Return the largest equal share of `gpus` for `process_count` processes. A share lies within one GPU."""
    share = gpus / process_count if gpus < 1 else 1 / math.ceil(process_count / int(gpus))
    return math.floor(round(share * GPU_UNITS, 3)) / GPU_UNITS


def build_actor_options(
    group: PlacementGroup,
    bundle_index: int,
    cpus: float = 0,
    gpus: float = 0,
    process_index: int = 0,
    gpu_ids: Sequence[object] = (),
) -> dict[str, Any]:
    """Return the options of an actor in a bundle of `group`. It uses one of `gpu_ids`, if any, and not Ray's choice.

    If this process is in `group`, as a Tune trial's is, it may hold the bundle's resources. The actor then shares them.
    """
    if (current_group := get_current_placement_group()) and current_group.id == group.id:
        cpus = 0
        gpu_ids = ray.get_gpu_ids() if gpus else ()
    strategy = PlacementGroupSchedulingStrategy(group, bundle_index, placement_group_capture_child_tasks=True)
    options = {"num_cpus": cpus, "scheduling_strategy": strategy}
    if not gpu_ids:
        return options | {"num_gpus": gpus}
    return options | {"runtime_env": {"env_vars": {"CUDA_VISIBLE_DEVICES": str(gpu_ids[process_index % len(gpu_ids)])}}}


def acquire_group(
    minimum_bundles: list[Bundle],
    fit_bundles: Callable[[list[NodeResources]], list[Bundle] | None],
    cancellation: Event | None = None,
) -> PlacementGroup:
    """Return a ready placement group of `fit_bundles(free nodes)`. While that is None, wait for `minimum_bundles`."""
    timeout = start_timeout()
    while True:
        if bundles := fit_bundles(list_free_nodes()):
            if group := _create_group(bundles, lambda group: group.wait(SCHEDULING_SECONDS + len(bundles) / 100)):
                return group
        else:
            wait_for_resources(minimum_bundles, timeout, cancellation)
        if timeout.is_expired:
            raise _build_timeout_error(minimum_bundles)


def wait_for_free_nodes(bundles: list[Bundle]) -> list[NodeResources]:
    """Return `list_free_nodes()` once it has the CPUs of `bundles`, and a node for the first, which holds any GPU."""
    timeout = start_timeout()
    first_bundle = NodeResources.from_bundle(bundles[0])
    while True:
        nodes = list_free_nodes()
        fits_first_bundle = any(node.cpus >= first_bundle.cpus and node.gpus >= first_bundle.gpus for node in nodes)
        if fits_first_bundle and sum(node.cpus for node in nodes) >= _sum_bundles(bundles)["CPU"]:
            return nodes
        if timeout.is_expired:
            raise _build_timeout_error(bundles)
        wait_for_resources(bundles, timeout)


def wait_for_resources(bundles: list[Bundle], timeout: Budget | None = None, cancellation: Event | None = None) -> None:
    """Return once Ray can schedule `bundles`, and hold nothing. Meanwhile an autoscaler sees them as demand.

    Raise `CancelledError` if `cancellation` is set during the wait.
    """
    timeout = timeout or start_timeout()
    if is_private_cluster():
        [capacity] = total_resources_per_node().values()
        if any(amount > capacity.get(name, 0) for name, amount in _sum_bundles(bundles).items()):
            raise KgrlError(
                f"This run needs {_format_bundles(bundles)}, and this machine has {_format_bundles([capacity])}. "
                "Use fewer --runners, or --device cpu."
            )

    def wait_with_message(group: PlacementGroup) -> bool:
        if group.wait(SCHEDULING_SECONDS):
            return True
        log.warning(
            f"Waiting up to {timeout.remaining_seconds:.0f} s for {_format_bundles(bundles)}. "
            f"Free in the cluster: {_format_bundles([ray.available_resources()])}."
        )
        while not timeout.is_expired:  # One long wait would not return on Ctrl-C.
            if cancellation and cancellation.is_set():
                raise CancelledError
            if group.wait(1):
                return True
        return False

    group = _create_group(bundles, wait_with_message)
    if group is None:
        raise _build_timeout_error(bundles)
    remove_placement_group(group)
    time.sleep(REPORT_INTERVAL_SECONDS)


def _create_group(bundles: list[Bundle], wait: Callable[[PlacementGroup], bool]) -> PlacementGroup | None:
    """Return a placement group of `bundles` if `wait(group)` is true. Otherwise remove it and return None."""
    group = placement_group(bundles, "PACK")
    is_ready = False
    try:
        is_ready = wait(group)
    finally:
        if not is_ready:
            remove_placement_group(group)
    return group if is_ready else None


def start_timeout() -> Budget:
    """Return the time for which to wait for resources."""
    text = os.environ.get(TIMEOUT_VARIABLE, str(DEFAULT_TIMEOUT_SECONDS))
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise KgrlError(f'{TIMEOUT_VARIABLE} must be a positive number of seconds, not "{text}".')
    return Budget(seconds=seconds)


def _build_timeout_error(bundles: list[Bundle]) -> KgrlError:
    return KgrlError(
        f"Timed out waiting for {_format_bundles(bundles)}. A GPU must be on a node with a free CPU. Add a node, "
        f"use fewer --runners or --device cpu, or set {TIMEOUT_VARIABLE} to more seconds."
    )


def _sum_bundles(bundles: list[Bundle]) -> Counter[str]:
    return sum(map(Counter, bundles), Counter())


def _format_bundles(bundles: list[Bundle]) -> str:
    totals = _sum_bundles(bundles)
    gpus = "part of a" if totals["GPU"] == MIN_GPU_FRACTION else f"{totals['GPU']:g}"
    return f"{totals['CPU']:g} CPU and {gpus} GPU"
