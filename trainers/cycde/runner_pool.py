"""Prefetches ready batches from remote env runners, and replaces the runners that fail."""

import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from kgrl.trainers.cycde.env_runner import CycDEEnvRunner
from kgrl.trainers.cycde.schedule import Phase
from kgrl.trainers.cycde.training_batch import ReadyBatch
from kgrl.trainers.cycde.trajectories import TrajectoryBatch
from kgrl.trainers.cycde.weight_sync import NO_VERSION, WeightVersionTracker
from kgrl.trainers.transfer import get_remote_result

log = logging.getLogger(__name__)

MAX_PREFETCH_BATCHES = 32
"""Bounds the batches in flight for any runner count, and so the number of steps by which a rollout is stale."""
SAMPLE_TIMEOUT_SECONDS = 120
"""A runner that does not respond within this time is treated as failed."""
_TASK_NAMES = {"seq2seq": "retrieve demonstrations", "rl": "sample rollouts"}


@dataclass(eq=False)
class RunnerHandle:
    worker_index: int
    actor: Any
    setup_ref: ray.ObjectRef
    is_replacement: bool = False
    weight_version: int = NO_VERSION


class BatchRequest(NamedTuple):
    handle: RunnerHandle
    batch_ref: ray.ObjectRef


class EnvRunnerPool:
    """Returns batches in index order. The local runner does any work that no remote runner delivers."""

    def __init__(
        self,
        local_runner: CycDEEnvRunner,
        actors: dict[int, Any],
        restart_actor: Callable[[int], Any],
        weight_versions: WeightVersionTracker,
    ) -> None:
        """`actors` has the remote runners by worker index, and `restart_actor` returns a new one for an index."""
        self.local_runner = local_runner
        self.restart_actor = restart_actor
        self.weight_versions = weight_versions
        self.inputs_ref = ray.put(local_runner.inputs) if actors else None
        self.starting_runners = [self._set_up_runner(worker_index, actor) for worker_index, actor in actors.items()]
        self.ready_runners: deque[RunnerHandle] = deque()
        """In the order in which they receive the next requests."""
        self.restored_indices: list[int] = []
        self.requests: deque[BatchRequest] = deque()
        """The requests for the batches from `next_index` on."""
        self.phase: Phase = "seq2seq"
        self.next_index = 0

    def select_batches(
        self, phase: Phase, replay_buffer: TrajectoryBatch | None, first_index: int, end_index: float = math.inf
    ) -> None:
        """Produce the batches of `phase` in this index range next. Requests that were submitted for them are kept."""
        if (phase, first_index) != (self.phase, self.next_index):
            self.cancel_requests()
        self.phase = phase
        self.replay_buffer = replay_buffer
        self.replay_ref = ray.put(replay_buffer) if replay_buffer and self.inputs_ref else None
        self.next_index = first_index
        self.end_index = end_index
        self.submit_requests()

    def submit_requests(self) -> None:
        """Keep about two requests in flight for each runner. They go in groups, which share one weight transfer."""
        if self.requests and self._window_size - len(self.requests) < max(2, self._window_size // 4):
            return
        if not self.get_ready_runners():
            return
        end_index = int(min(self.next_index + self._window_size, self.end_index))
        indices = range(self.next_index + len(self.requests), end_index)
        handles = [self.ready_runners[i % len(self.ready_runners)] for i in range(len(indices))]
        self.ready_runners.rotate(-len(indices))
        delta_refs = self._put_weight_deltas(handles) if self.phase == "rl" else [None] * len(handles)
        for batch_index, handle, delta_ref in zip(indices, handles, delta_refs, strict=True):
            task = handle.actor.produce_batch.options(name=_TASK_NAMES[self.phase])
            self.requests.append(BatchRequest(handle, task.remote(self.phase, batch_index, self.replay_ref, delta_ref)))

    def get_batch(self) -> ReadyBatch:
        """Return the batch `next_index`, and advance that index."""
        self.next_index += 1
        batch = self._get_result(*self.requests.popleft()) if self.requests else None
        return batch or self.local_runner.produce_batch(self.phase, self.next_index - 1, self.replay_buffer)

    def cancel_requests(self) -> None:
        for handle, batch_ref in self.requests:
            ray.cancel(batch_ref)
            handle.weight_version = NO_VERSION  # The request may have carried a weight delta.
        self.requests.clear()

    def compute_ranks(self, edges: np.ndarray) -> np.ndarray:
        """Return the current policy's filtered rank of each edge's target. The ready runners divide `edges`."""
        handles = list(self.ready_runners)[: len(edges)]
        shards = np.array_split(edges, len(handles))
        rank_refs = [
            handle.actor.compute_ranks.options(name="validate the policy").remote(shard, delta_ref)
            for handle, shard, delta_ref in zip(handles, shards, self._put_weight_deltas(handles), strict=True)
        ]
        ranks = []
        for shard, shard_ranks in zip(shards, map(self._get_result, handles, rank_refs), strict=True):
            ranks.append(self.local_runner.compute_ranks(shard) if shard_ranks is None else shard_ranks)
        return np.concatenate(ranks)

    def get_ready_runners(self, wait: bool = False) -> list[RunnerHandle]:
        """Return the runners whose setup has completed. With `wait`, first wait for all that are not replacements."""
        setup_refs = [handle.setup_ref for handle in self.starting_runners]
        completed_refs = ray.wait(setup_refs, num_returns=len(setup_refs), timeout=0)[0] if setup_refs else []
        for handle in list(self.starting_runners):
            if handle.setup_ref in completed_refs or (wait and not handle.is_replacement):
                self.starting_runners.remove(handle)
                self.ready_runners.append(handle)
                self._get_result(handle, handle.setup_ref)
                if handle.is_replacement and handle in self.ready_runners:
                    self.restored_indices.append(handle.worker_index)
        return list(self.ready_runners)

    def pop_restored_indices(self) -> list[int]:
        """Return the worker indices of the replacements that have become ready since the last call."""
        self.get_ready_runners()
        restored_indices, self.restored_indices = self.restored_indices, []
        return restored_indices

    def collect_metrics(self) -> list[dict]:
        """Return what callbacks have logged on the local runner and each ready remote runner since the last call."""
        handles = self.get_ready_runners()
        results = map(self._get_result, handles, [handle.actor.get_metrics.remote() for handle in handles])
        return [self.local_runner.get_metrics(), *filter(None, results)]

    def stop(self) -> None:
        for handle in (*self.starting_runners, *self.ready_runners):
            ray.kill(handle.actor)

    @property
    def _window_size(self) -> int:
        return min(2 * len(self.ready_runners) + 1, MAX_PREFETCH_BATCHES)

    def _put_weight_deltas(self, handles: list[RunnerHandle]) -> list[ray.ObjectRef | None]:
        """Return the delta to send with one call to each of `handles`, or None where its weights are current."""
        version = self.weight_versions.version
        oldest_version = min((handle.weight_version for handle in handles), default=version)
        delta_ref = ray.put(self.weight_versions.get_delta(oldest_version)) if oldest_version < version else None
        delta_refs = []
        for handle in handles:
            delta_refs.append(delta_ref if handle.weight_version < version else None)
            handle.weight_version = version
        return delta_refs

    def _get_result(self, handle: RunnerHandle, object_ref: ray.ObjectRef) -> Any:
        """Return the value of `object_ref`. If the runner has failed, schedule a replacement and return None."""
        if handle not in self.ready_runners:
            return None
        try:
            return get_remote_result(object_ref, SAMPLE_TIMEOUT_SECONDS)
        except RayError as error:
            if isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False):
                raise  # The runner's code raised, and a replacement's would too.
            log.warning("A runner was lost. Training continues, and a replacement starts when a CPU is available.")
            ray.kill(handle.actor)
            self.ready_runners.remove(handle)
            new_actor = self.restart_actor(handle.worker_index)
            self.starting_runners.append(self._set_up_runner(handle.worker_index, new_actor, is_replacement=True))
            return None

    def _set_up_runner(self, worker_index: int, actor: Any, is_replacement: bool = False) -> RunnerHandle:
        setup_ref = actor.set_inputs.options(name="load the graph").remote(self.inputs_ref)
        return RunnerHandle(worker_index, actor, setup_ref, is_replacement)
