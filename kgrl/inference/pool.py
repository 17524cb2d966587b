"""The predictor pool, which applies a function of the predictor to chunks of queries, on threads or on workers.

The chunks do not depend on the pool, so neither do the results.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain
from operator import length_hint
from statistics import median
from typing import Any, Protocol, Self

import numpy as np
import torch

from kgrl.nn.parallel import parallel_map

CHUNK_SIZE = 64
MIN_CHUNK_SIZE = 16
WORKER_STARTUP_SECONDS = 8
"""Workers start only if they would save more time than this: about what Ray and their imports take."""
THREAD_SPEEDUP = 2
"""The GIL limits the threads of one process to about this many cores."""
MIN_TIMED_CHUNKS = 9
"""The first chunk of each thread loads kernels and fills caches, so the median cost needs over twice as many."""


class Workers(Protocol):
    """The interface of `kgrl.trainers.worker_pool.WorkerPool`, which this package cannot import."""

    @property
    def worker_count(self) -> int: ...

    def map[S, T, R](
        self, name: str, build_state: Callable[[], S], function: Callable[[S, T], R], items: Iterable[T]
    ) -> Generator[R]: ...


class Predictor(Protocol):
    def to(self, device: str) -> Self: ...


@dataclass
class PredictorPool:
    """Without arguments, a pool has only this process's threads."""

    workers: Workers | None = None
    start_workers: Callable[[], Workers] | None = None
    """Sets `workers` once the remaining work is worth their startup."""
    worker_device: str = "cpu"
    is_eager: bool = False
    """Whether `start_workers` is called for any work of more than one chunk."""
    _chunk_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=4 * MIN_TIMED_CHUNKS))
    _last_job: tuple[Any, Any, Callable[[], Any]] | None = None

    def __reduce__(self) -> tuple[type[PredictorPool], tuple[()]]:
        return PredictorPool, ()  # A worker does not distribute its chunk any further.

    def map[P: Predictor, T, R](
        self, name: str, predictor: P, function: Callable[[P, T], R], chunks: Iterable[T], chunk_count: int
    ) -> Generator[R]:
        """Yield `function(predictor, chunk)` in order. `name` labels the work in Ray's dashboard.

        `chunk_count` estimates the chunks of this call and of the caller's later ones, or is 0 if that is unknown.
        """
        remaining_chunks = iter(chunks)
        first_remote_chunk: list[T] = []

        def take_local_chunks() -> Iterator[T]:
            for index, chunk in enumerate(remaining_chunks):
                # Of an unknown amount of work, as much again is assumed to remain.
                if chunk_count != 1 and self._should_use_workers(max(chunk_count - index, 0) if chunk_count else index):
                    first_remote_chunk.append(chunk)
                    return
                yield chunk

        def run_local_chunk(chunk: T) -> R:
            start_seconds = time.thread_time()
            result = function(predictor, chunk)
            self._chunk_seconds.append(time.thread_time() - start_seconds)
            return result

        yield from parallel_map(run_local_chunk, take_local_chunks())
        if first_remote_chunk:
            if self.workers is None and self.start_workers:
                self.workers = self.start_workers()
            assert self.workers
            build_state = self._get_job_builder(predictor, function)
            yield from self.workers.map(name, build_state, _run_job, chain(first_remote_chunk, remaining_chunks))

    def _should_use_workers(self, remaining_chunk_count: int) -> bool:
        if self.workers is not None:
            return self.workers.worker_count > 0
        if self.start_workers is None or self.is_eager:
            return self.is_eager and remaining_chunk_count > 0
        if len(self._chunk_seconds) < MIN_TIMED_CHUNKS:
            return False
        cpu_seconds = remaining_chunk_count * median(self._chunk_seconds.copy())
        return cpu_seconds / THREAD_SPEEDUP - cpu_seconds / torch.get_num_threads() > WORKER_STARTUP_SECONDS

    def _get_job_builder(self, predictor: Predictor, function: Callable[..., Any]) -> Callable[[], Any]:
        """Return the workers' `build_state`: the same object for the same arguments, so that they keep their state."""
        if not (self._last_job and self._last_job[0] is predictor and self._last_job[1] is function):
            self._last_job = predictor, function, partial(_build_job, predictor.to("cpu"), function, self.worker_device)
        return self._last_job[2]


@dataclass(eq=False)
class InferenceResources:
    """Where a model answers. Calls that overlap, such as two `ask_many` iterators, share the workers."""

    device: str = "cpu"
    """The device of this process's networks."""
    worker_device: str = "cpu"
    open_workers: Callable[[], AbstractContextManager[Workers]] | None = None
    is_eager: bool = False
    _workers: Workers | None = None
    _user_count: int = 0
    _stack: ExitStack = field(default_factory=ExitStack)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def __reduce__(self) -> tuple[type[InferenceResources], tuple[str]]:
        return InferenceResources, (self.device,)  # A model that is sent to another process answers there.

    @contextmanager
    def open_pool(self) -> Iterator[PredictorPool]:
        """Yield a pool that starts workers on demand. They stop when the last open pool closes."""
        with self._lock:
            self._user_count += 1
        try:
            start_workers = self._start_workers if self.open_workers else None
            yield PredictorPool(None, start_workers, self.worker_device, self.is_eager)
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._workers = None
                    self._stack.close()

    def _start_workers(self) -> Workers:
        assert self.open_workers
        with self._lock:
            self._workers = self._workers or self._stack.enter_context(self.open_workers())
            return copy(self._workers)  # The same processes, with separate bookkeeping for each caller.


def iterate_chunks[T](items: Iterable[T]) -> tuple[Iterator[tuple[T, ...]], int]:
    """Return the chunks of `items`, which are read lazily, and the number of chunks, or 0 if that is unknown."""
    item_count = length_hint(items)
    size = min(CHUNK_SIZE, max(MIN_CHUNK_SIZE, math.ceil(item_count / 2))) if item_count else CHUNK_SIZE
    return batched(items, size), math.ceil(item_count / size)  # noqa: B911 - `strict` needs Python 3.13


def split_chunks(count: int) -> list[np.ndarray]:
    """Return the chunks of the indices below `count`."""
    return list(map(np.array, iterate_chunks(range(count))[0]))


def _build_job(predictor: Predictor, function: Callable[..., Any], device: str) -> Callable[[Any], Any]:
    # Until a worker is ready, the caller runs the chunks, and it may have no GPU.
    return partial(function, predictor.to(device if device == "cpu" or torch.cuda.is_available() else "cpu"))


def _run_job[T, R](job: Callable[[T], R], chunk: T) -> R:
    return job(chunk)
