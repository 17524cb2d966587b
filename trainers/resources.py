"""Divides the CPUs and GPUs of a machine, a cluster or a Tune trial between the learners and their workers."""

import math
import os
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

from kgrl.devices import check_device_and_address, check_gpu_index
from kgrl.errors import KgrlError
from kgrl.trainers.placement import MIN_GPU_FRACTION, Bundle, NodeResources, list_free_nodes
from kgrl.trainers.session import is_private_cluster

MAX_LEARNER_THREADS = 8
"""More threads do not speed up matrices this small."""
SATURATING_RUNNERS = {"cpu": 6, "cuda": 32}
"""By device, the runners that keep the policy's learner busy. Further CPUs serve the other stages."""
FACTS_PER_WORKER = 2000
"""By default a graph gets at most one worker for this many facts. More would cost more to start than they save."""


class ResourcePlan(NamedTuple):
    """A learner is a process that runs stages. A worker is a CPU for a sampler, a runner or a predictor."""

    device: str
    learner_count: int
    learner_cpus: int
    """The learners' total, on one node. With 0 they share the workers' CPUs."""
    gpus: float
    worker_count: int
    runner_count: int
    """How many of the workers' CPUs the policy uses for its env runners."""

    @property
    def cpu_count(self) -> int:
        return self.learner_cpus + self.worker_count

    def list_bundles(self) -> list[Bundle]:
        """Return the learners' bundle, then one for each worker. RLlib puts runner `i` in bundle `i`."""
        learner_bundle: Bundle = {
            name: count for name, count in (("CPU", self.learner_cpus), ("GPU", self.gpus)) if count
        }
        worker_bundles: list[Bundle] = [{"CPU": 1}] * self.worker_count
        return [learner_bundle or {"memory": 1}, *worker_bundles]  # Ray refuses an empty bundle.


@dataclass(frozen=True)
class ResourceRequest:
    runners: int | None = None
    """The number of sampling processes for each learner."""
    device: str = "auto"
    address: str | None = None
    max_cpus: int | None = None
    max_gpus: float | None = None

    def __post_init__(self) -> None:
        if self.runners is not None and self.runners < 0:
            raise KgrlError(f"--runners must be 0 or more, not {self.runners}.")
        check_device_and_address(self.device, self.address)

    def select_device(self, nodes: list[NodeResources] | None = None) -> str:
        """Return "cpu" or "cuda". "auto" selects a GPU that is free now in `nodes`, by default Ray's."""
        if self.device != "auto":
            return self.device.partition(":")[0]
        if not any(node.cpus and node.gpus >= MIN_GPU_FRACTION for node in nodes or list_free_nodes()):
            return "cpu"
        return "cpu" if is_private_cluster() and not import_module("torch").cuda.is_available() else "cuda"

    def get_gpu_ids(self) -> list[str]:
        """Return the value for CUDA_VISIBLE_DEVICES that selects "cuda:N", or nothing if Ray is to choose."""
        if ":" not in self.device:
            return []
        index = check_gpu_index(self.device)
        visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
        return [visible_ids.split(",")[index] if visible_ids else str(index)]

    def get_minimum_plan(self, shares_cpus: bool) -> ResourcePlan:
        """Return the least that `fit_to_nodes` accepts. It is what an autoscaler is asked for."""
        runner_count = self.runners or 0
        gpus = MIN_GPU_FRACTION if self.device.startswith("cuda") else 0
        learner_cpus = 0 if shares_cpus and runner_count else 1
        return ResourcePlan("cuda" if gpus else "cpu", 1, learner_cpus, gpus, runner_count, runner_count)

    def fit_to_nodes(
        self, nodes: list[NodeResources], max_learners: int, fact_count: int, shares_cpus: bool = False
    ) -> ResourcePlan | None:
        """Return the plan for the free resources `nodes`, or None if they are too few.

        With `shares_cpus`, the requested runners may take all CPUs, and the learner runs beside them.
        """
        device = self.select_device(nodes)
        candidates = [node for node in nodes if node.cpus and (device == "cpu" or node.gpus >= MIN_GPU_FRACTION)]
        cpu_count = min(sum(node.cpus for node in nodes), self.max_cpus or math.inf)
        if not candidates or cpu_count < self.get_minimum_plan(shares_cpus).cpu_count:
            return None
        node = max(candidates)
        spare_cpus = int(cpu_count) - (self.runners or 0)
        learner_count = max(min(max_learners, node.cpus, spare_cpus), 1)
        max_learner_cpus = min(node.cpus, MAX_LEARNER_THREADS * learner_count)
        if self.runners is not None:
            worker_count = max(min(self.runners * learner_count, int(cpu_count) - learner_count), self.runners)
        elif device == "cuda":
            worker_count = min(spare_cpus - learner_count, fact_count // FACTS_PER_WORKER)
        else:
            worker_count = max(spare_cpus // 2, spare_cpus - max_learner_cpus)
            worker_count = min(worker_count, spare_cpus - learner_count, fact_count // FACTS_PER_WORKER)
        learner_cpus = min(max_learner_cpus, int(cpu_count) - worker_count)
        runner_count = self.runners
        if runner_count is None:
            runner_count = min(math.ceil(worker_count / learner_count), SATURATING_RUNNERS[device])
        gpus = 0 if device == "cpu" else min(node.gpus, learner_count, self.max_gpus or math.inf)
        return ResourcePlan(device, learner_count, learner_cpus, int(gpus) or gpus, worker_count, runner_count)

    def fit_to_bundles(
        self, bundles: list[Bundle], max_learners: int, fact_count: int
    ) -> tuple[ResourcePlan, list[int]]:
        """Return the plan for the placement group of a trial, and the bundle index of each worker.

        The learners run in the first bundle. The trial's own process holds that one, so runners need further bundles.
        """
        first, *others = map(NodeResources.from_bundle, bundles)
        runner_bundle_count = next((index for index, node in enumerate(others) if not node.cpus), len(others))
        nodes = [first._replace(cpus=max(first.cpus, 1)), *(node._replace(gpus=0) for node in others)]
        plan = self.fit_to_nodes(nodes, max_learners, fact_count)
        if plan is None or (self.runners or 0) > runner_bundle_count:
            raise KgrlError(
                f"The placement group {bundles} is too small for device={self.device!r} and runners={self.runners}. "
                "Its first bundle must hold the GPU, and each runner needs a further bundle with a CPU."
            )
        indices = [index for index, node in enumerate(others, 1) for _ in range(node.cpus)] + [0] * first.cpus
        learner_cpus = min(plan.learner_cpus, nodes[0].cpus)
        plan = plan._replace(learner_cpus=learner_cpus, runner_count=min(plan.runner_count, runner_bundle_count))
        return plan, indices[: plan.worker_count]
