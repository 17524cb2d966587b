"""Samples a training loop's batches on CPU workers, and moves them to the learner's device ahead of their steps."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import torch

from kgrl.nn.tensor_utils import PackedBatch, TensorBatch
from kgrl.nn.training_loop import TrainingLoop
from kgrl.trainers.worker_pool import WorkerPool

PREFETCH_BATCHES = 4
"""The number of batches on the device that wait for their step."""


def stream_batches(name: str, loop: TrainingLoop, workers: WorkerPool) -> Generator[TensorBatch]:
    """Yield `loop.get_batch(step)` on the loop's device, from its next step on. The Ray tasks are called `name`."""
    get_batch = loop.get_batch
    device = loop.device
    first_step = sum(loop.interval_steps)
    if device.type == "cpu" and not workers.worker_count:  # No CPU is free for a second thread.
        return (get_batch(step) for step in count(first_step))
    task_size = loop.steps_per_task
    step_ranges = (range(start, start + task_size) for start in count(first_step, task_size))
    results = workers.map(name, lambda: get_batch, _sample_batches, step_ranges)
    return _prefetch_items(_transfer_batches(results, device), max(PREFETCH_BATCHES, task_size))


def _sample_batches(get_batch: Callable[[int], TensorBatch], steps: range) -> list[PackedBatch]:
    return [get_batch(step).pack() for step in steps]


def _transfer_batches(results: Generator[list[PackedBatch]], device: torch.device) -> Generator[TensorBatch]:
    with closing(results):
        for batches in results:
            yield from (batch.to(device) for batch in batches)


def _prefetch_items[T](items: Generator[T], item_count: int) -> Generator[T]:
    """Yield the endless `items`, which another thread advances by up to `item_count`."""
    executor = ThreadPoolExecutor(1, "kgrl-prefetch")
    futures = deque(executor.submit(next, items) for _ in range(item_count))
    try:
        while True:
            yield futures.popleft().result()
            futures.append(executor.submit(next, items))
    finally:
        executor.shutdown(cancel_futures=True)
        items.close()
