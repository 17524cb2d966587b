"""A run's placement group, with the learners and the workers that run in it."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError
from ray.util.placement_group import (
    PlacementGroup,
    get_current_placement_group,
    placement_group_table,
    remove_placement_group,
)

from kgrl.budget import Stopwatch
from kgrl.errors import KgrlError
from kgrl.trainers import learner_actor, placement
from kgrl.trainers.resources import ResourcePlan, ResourceRequest
from kgrl.trainers.session import is_private_cluster
from kgrl.trainers.transfer import Payload, get_remote_result
from kgrl.trainers.worker_pool import WORKER_LOSS_ERRORS, start_pool_worker

POLL_SECONDS = 0.5
MIN_POOL_SIZE = 2
"""A single worker's CPU only serves the policy's runner. For the other stages it is not worth a second process."""


class LearnerLostError(KgrlError):
    """The process or the node of a learner has failed."""


class Reservation:
    """Runs one task at a time on each learner. Inside a placement group, such as a Tune trial's, it uses that one."""

    plan: ResourcePlan

    def __init__(
        self, request: ResourceRequest, max_learners: int, fact_count: int, is_single_use: bool = False
    ) -> None:
        """With `is_single_use`, it runs the whole pipeline once and Ray then stops, so no learner is kept for reuse."""
        self.request = request
        self.max_learners = max_learners
        self.fact_count = fact_count
        self.is_single_use = is_single_use
        self.learners: list[Any] = []
        self.pool_workers: list[Any] = []
        self.wait_seconds = 0.0
        """The time spent waiting for resources that were not free."""
        self._tasks: dict[ray.ObjectRef, tuple[int, str]] = {}
        self._cancellation = threading.Event()
        self._exit_stack = ExitStack()
        self._own_group: PlacementGroup | None = None
        self._is_node_unreachable = False
        """Whether the last lost learner stopped responding. Ray takes many seconds to report a failed node."""

    def acquire_resources(self, is_restart: bool = False) -> None:
        """Reserve resources, and start the processes without waiting for them. A restart accepts fewer runners."""
        gpu_ids = self.request.get_gpu_ids()
        if group := get_current_placement_group():
            self.plan, indices = self.request.fit_to_bundles(group.bundle_specs, self.max_learners, self.fact_count)
        else:
            minimum_request = replace(self.request, runners=None) if is_restart else self.request
            group = self._own_group = self._own_group or self._create_group(minimum_request)
            indices = list(range(1, group.bundle_count))
        self._start_learners(group, gpu_ids)
        for index, learner in enumerate(self.learners):
            trains_policy = self.is_single_use and index == 0
            learner.call_method.options(name="start a learner").remote("warm_up", self.plan.device, trains_policy)
        self.pool_workers = []
        for index in indices if len(indices) >= MIN_POOL_SIZE else ():  # They leave each bundle's CPU to a runner.
            self.pool_workers.append(start_pool_worker(placement.build_actor_options(group, index)))
            self._exit_stack.callback(ray.kill, self.pool_workers[-1])

    def restart(self) -> None:
        """Replace all processes. Unless a node failed, keep the placement group, which a pending trial would take."""
        self._stop_processes()
        if self._own_group and not is_private_cluster():
            is_rescheduling = placement_group_table(self._own_group)["state"] != "CREATED"
            if is_rescheduling or self._is_node_unreachable:
                self.close()
        time.sleep(placement.REPORT_INTERVAL_SECONDS)
        self.acquire_resources(is_restart=True)

    def release_learner(self, learner_index: int) -> None:
        """Free the memory of a learner that has run its last stage, unless a later run can reuse it."""
        if self.is_single_use:
            ray.kill(self.learners[learner_index])

    def cancel(self) -> None:
        """Make `wait_for_result` and a wait for resources raise `CancelledError`. Any thread may call this."""
        self._cancellation.set()

    def close(self) -> None:
        self._stop_processes()
        if self._own_group:
            remove_placement_group(self._own_group)
            self._own_group = None

    def _stop_processes(self) -> None:
        self._tasks.clear()
        self._exit_stack.close()

    def share_value(self, value: Any) -> Any:
        """Put `value` in the object store once, and return a reference that `submit_task` accepts as an argument."""
        return ray.put(Payload(value))

    def submit_task(self, learner_index: int, name: str, method: str, *arguments: Any) -> None:
        """Call `method` of the learner's `StageHost`, in a task that Ray's dashboard lists as `name`."""
        payloads = [value if isinstance(value, ray.ObjectRef) else Payload(value) for value in arguments]
        object_ref = self.learners[learner_index].call_method.options(name=name).remote(method, *payloads)
        self._tasks[object_ref] = learner_index, name

    def wait_for_result(self) -> tuple[int, Any]:
        """Return the learner index and the result of the next task that ends, and log what it logged."""
        ready_refs: list[ray.ObjectRef] = []
        while not ready_refs:
            if self._cancellation.is_set():
                raise CancelledError
            ready_refs, _ = ray.wait(list(self._tasks), timeout=POLL_SECONDS)
        learner_index, name = self._tasks.pop(ready_refs[0])
        try:
            result, log_records = get_remote_result(ready_refs[0])
        except WORKER_LOSS_ERRORS as error:
            if getattr(error, "actor_init_failed", False):
                raise KgrlError(f"A learner could not start. Install this kgrl on every node.\n{error}") from error
            self._is_node_unreachable = not isinstance(error, ActorDiedError | OutOfMemoryError)
            cause = (
                "its node ran out of memory" if isinstance(error, OutOfMemoryError) else "its process or node failed"
            )
            raise LearnerLostError(f'The learner that ran "{name}" was lost: {cause}.') from error
        for logger_name, level, message in log_records:
            logging.getLogger(logger_name).log(level, message)
        return learner_index, result

    def _create_group(self, minimum_request: ResourceRequest) -> PlacementGroup:
        shares_cpus = is_private_cluster()
        stopwatch = Stopwatch()

        def fit_bundles(nodes: list[placement.NodeResources]) -> list[placement.Bundle] | None:
            for request in (self.request, minimum_request):
                if plan := request.fit_to_nodes(nodes, self.max_learners, self.fact_count, shares_cpus):
                    self.plan = plan
                    return plan.list_bundles()
            return None

        minimum_bundles = minimum_request.get_minimum_plan(shares_cpus).list_bundles()
        group = placement.acquire_group(minimum_bundles, fit_bundles, self._cancellation)
        if stopwatch.elapsed_seconds > placement.SCHEDULING_SECONDS and not shares_cpus:
            self.wait_seconds += stopwatch.elapsed_seconds
        return group

    def _start_learners(self, group: PlacementGroup, gpu_ids: list[str]) -> None:
        plan = self.plan
        is_local = placement_group_table(group)["bundles_to_node_id"][0] == ray.get_runtime_context().get_node_id()
        if is_local and not (self.is_single_use or plan.gpus or plan.runner_count):
            self.learners = [learner_actor.take_local_learner() for _ in range(plan.learner_count)]
            self._exit_stack.callback(learner_actor.return_local_learners, self.learners)
            return
        cpus = plan.learner_cpus // plan.learner_count
        gpus = placement.divide_gpus(plan.gpus, plan.learner_count)
        self.learners = []
        for index in range(plan.learner_count):
            options = placement.build_actor_options(group, 0, cpus, gpus, index, gpu_ids)
            self.learners.append(learner_actor.start_learner(options))
            self._exit_stack.callback(ray.kill, self.learners[-1])


@contextmanager
def reserve_resources(request: ResourceRequest, learner_count: int, fact_count: int) -> Iterator[Reservation]:
    """Hold resources for up to `learner_count` concurrent stages on a graph of `fact_count` facts. Ray must run."""
    with closing(Reservation(request, learner_count, fact_count)) as reservation:
        reservation.acquire_resources()
        yield reservation
