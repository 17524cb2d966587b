"""Processes batches on parallel threads. A batch is many small operations, which gain little from intra-op threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from threading import Barrier

import torch

MAX_WORKERS = 4
"""Each worker holds one batch in memory, and more workers would mostly wait for the GIL."""


def parallel_map[T, R](function: Callable[[T], R], batches: Iterable[T]) -> Iterator[R]:
    """Yield `function(batch)` in order, on as many threads as torch may use, with one pending batch per thread."""
    batches = iter(batches)
    first_batches = list(islice(batches, min(torch.get_num_threads(), MAX_WORKERS)))
    num_workers = len(first_batches)
    if num_workers < 2:
        yield from map(function, chain(first_batches, batches))
        return
    with ThreadPoolExecutor(num_workers) as pool:
        _limit_worker_threads(pool, num_workers)
        futures = deque(pool.submit(function, batch) for batch in first_batches)
        for batch in batches:
            result = futures.popleft().result()
            futures.append(pool.submit(function, batch))
            yield result
        while futures:
            yield futures.popleft().result()


def _limit_worker_threads(pool: ThreadPoolExecutor, num_workers: int) -> None:
    """Limit each worker of `pool` to one torch thread."""
    original_limit = torch.get_num_threads()
    barrier = Barrier(num_workers)

    def set_limit(_: int) -> None:
        torch.get_num_threads()  # The first call in a thread would overwrite the limit.
        torch.set_num_threads(1)
        barrier.wait()

    try:
        list(pool.map(set_limit, range(num_workers)))
    finally:
        barrier.abort()
        torch.set_num_threads(original_limit)  # The limit is per thread, but a new thread inherits the last one set.
