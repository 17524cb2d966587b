"""An ordered, prefetching `map` over Ray actors, for samplers and for bulk inference."""

import gc
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from itertools import islice
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError
from ray.util.placement_group import get_current_placement_group, remove_placement_group

from kgrl.cpu import GC_THRESHOLD
from kgrl.devices import LOCAL_ADDRESSES
from kgrl.errors import KgrlError
from kgrl.trainers.placement import (
    MIN_GPU_FRACTION,
    Bundle,
    NodeResources,
    acquire_group,
    build_actor_options,
    divide_gpus,
)
from kgrl.trainers.session import ray_session
from kgrl.trainers.transfer import Payload, get_remote_result

log = logging.getLogger(__name__)

PREFETCH_ITEMS = 3
"""The number of unconsumed items for each worker."""
MAX_ATTEMPTS = 3
"""An item that was running on this many lost workers may be what kills them."""
PING_TIMEOUT_SECONDS = 5
"""After a worker is lost, the others have this long to respond before its item is resubmitted."""
WORKER_LOSS_ERRORS = (RayActorError, ObjectLostError, OutOfMemoryError)


class PoolWorker:
    """The actor. It keeps the state of the latest `build_state`."""

    def __init__(self) -> None:
        gc.set_threshold(GC_THRESHOLD)
        import_module("torch").set_num_threads(1)
        self.base_models = _get_base_models()  # The worker reports that it is ready after these slow imports.
        self.state_id = ""
        self.state: Any = None

    def __repr__(self) -> str:
        return "kgrl worker: samples and inference"

    def process_item(self, builder_refs: list[ray.ObjectRef], function: Callable[..., Any], item: Any) -> Any:
        """Return `function(state, item)`. `builder_refs` has one reference, which Ray does not fetch in a list."""
        [builder_ref] = builder_refs
        if builder_ref.hex() != self.state_id:
            self.state_id = ""
            self.state = None
            self.base_models[:], build_state = ray.get(builder_ref)
            self.state = build_state()
            self.state_id = builder_ref.hex()
        return function(self.state, item)


@dataclass(eq=False)
class _Request:
    item: Any
    worker_index: int | None = None
    """None if the item is to run in the caller's process."""
    result_ref: Any = None
    attempt_count: int = 0


class WorkerPool:
    """Runs functions on `actors`. Without actors, or while none is ready, it runs them in the caller's process."""

    def __init__(self, actors: Sequence[Any] = ()) -> None:
        self.actors = list(actors)
        self._ready_indices: set[int] = set()
        self._pending_pings: dict[ray.ObjectRef, int] = {}
        self._unchecked_indices = set(range(len(actors)))
        self._builder: _StateBuilder | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerPool, (self.actors,)

    @property
    def worker_count(self) -> int:
        return len(self.actors)

    def map[S, T, R](
        self, name: str, build_state: Callable[[], S], function: Callable[[S, T], R], items: Iterable[T]
    ) -> Generator[R]:
        """Yield `function(build_state(), item)` for each of `items`, in order, from Ray tasks called `name`.

        Each process calls `build_state` once, also for consecutive maps with the same object. Arrays in a result from
        a worker are read-only. `items` may be endless, and those of a lost worker are run again.
        """
        if self._builder is None or self._builder.build_state is not build_state:
            self._builder = _StateBuilder(build_state)
        builder = self._builder
        iterator = iter(items)
        requests: deque[_Request] = deque()
        loads = [0] * self.worker_count

        def submit_request(request: _Request) -> None:
            request.worker_index = min(self._ready_indices, key=loads.__getitem__, default=None)
            if request.worker_index is not None:
                loads[request.worker_index] += 1
                request.attempt_count += 1
                task = self.actors[request.worker_index].process_item.options(name=name)
                request.result_ref = task.remote([builder.object_ref], Payload(function), Payload(request.item))

        while True:
            self.wait_until_ready(timeout=0)
            capacity = max(PREFETCH_ITEMS * len(self._ready_indices), 1)
            for item in islice(iterator, max(capacity - len(requests), 0)):
                requests.append(_Request(item))
                submit_request(requests[-1])
            if not requests:
                return
            request = requests[0]
            if request.worker_index is None:
                yield function(builder.local_state, requests.popleft().item)
                continue
            loads[request.worker_index] -= 1
            try:
                result = get_remote_result(request.result_ref)
            except WORKER_LOSS_ERRORS as error:
                if request.attempt_count == MAX_ATTEMPTS:
                    raise KgrlError(f'"{name}" lost its worker {MAX_ATTEMPTS} times. Check their memory.') from error
                self._mark_lost(request.worker_index)
                submit_request(request)
            else:
                requests.popleft()
                yield result

    def wait_until_ready(self, timeout: float | None = None) -> int:
        """Wait up to `timeout` seconds for the workers that are starting, and return the number that are ready."""
        while self._unchecked_indices:
            index = self._unchecked_indices.pop()
            self._pending_pings[self.actors[index].__ray_ready__.options(max_task_retries=-1).remote()] = index
        if self._pending_pings:
            for ping in ray.wait(list(self._pending_pings), num_returns=len(self._pending_pings), timeout=timeout)[0]:
                index = self._pending_pings.pop(ping)
                try:
                    ray.get(ping)
                except ray.exceptions.RayError as error:
                    log.warning(f"A worker could not start. Install this version of kgrl on every node.\n{error}")
                else:
                    self._ready_indices.add(index)
        return len(self._ready_indices)

    def _mark_lost(self, worker_index: int) -> None:
        if worker_index in self._ready_indices:
            log.warning("A worker was lost. Its work is repeated, and it restarts when a CPU is available.")
            self._unchecked_indices |= self._ready_indices  # A failed node loses all of its workers at once.
            self._ready_indices.clear()
            self.wait_until_ready(PING_TIMEOUT_SECONDS)


@dataclass
class _StateBuilder:
    build_state: Callable[[], Any]

    @cached_property
    def local_state(self) -> Any:
        return self.build_state()

    @cached_property
    def object_ref(self) -> ray.ObjectRef:
        return ray.put(Payload((_get_base_models(), self.build_state)))


def _get_base_models() -> list[type]:
    """Return `BASE_MODELS`, which the user's program may have extended. Importing it imports torch."""
    return import_module("kgrl.base_models.registry").BASE_MODELS


def start_pool_worker(options: dict[str, Any]) -> Any:
    """Start a `PoolWorker`. Ray restarts it after a failure, once its bundle has a node."""
    return ray.remote(PoolWorker).options(max_restarts=-1, **options).remote()


@contextmanager
def open_worker_pool(
    address: str | None = None, worker_count: int | None = None, device: str = "cpu"
) -> Iterator[WorkerPool]:
    """Yield a pool with a worker for each free CPU, or at most `worker_count`, on a private Ray or at `address`.

    With `device` "cuda", the workers run on the nodes that have a free GPU, and share those GPUs.
    """
    options = {"include_dashboard": False} if address in LOCAL_ADDRESSES else {}
    with ray_session(address, **options), ExitStack() as stack:
        group = get_current_placement_group()
        if group is None:
            minimum_bundle: Bundle = {"CPU": 1} if device == "cpu" else {"CPU": 1, "GPU": MIN_GPU_FRACTION}
            group = acquire_group([minimum_bundle], lambda nodes: _fit_worker_bundles(nodes, device)[:worker_count])
            stack.callback(remove_placement_group, group)
        shares = [
            (bundle_index, 1, share.get("GPU", 0))
            for bundle_index, bundle in enumerate(group.bundle_specs)
            for share in _fit_worker_bundles([NodeResources.from_bundle(bundle)], device)
        ][:worker_count]
        actors = [start_pool_worker(build_actor_options(group, *share, index)) for index, share in enumerate(shares)]
        for actor in actors:
            stack.callback(ray.kill, actor)
        yield WorkerPool(actors)


def _fit_worker_bundles(nodes: list[NodeResources], device: str) -> list[Bundle]:
    if device == "cpu":
        return [{"CPU": 1} for node in nodes for _ in range(node.cpus)]
    gpu_nodes = [node for node in nodes if node.cpus and node.gpus]
    return [{"CPU": 1, "GPU": divide_gpus(node.gpus, node.cpus)} for node in gpu_nodes for _ in range(node.cpus)]
