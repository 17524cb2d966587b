import itertools
import os
import signal
import uuid
from contextlib import closing

import numpy as np
import pytest
import ray

from kgrl import KgrlError
from kgrl.trainers.transfer import Payload
from kgrl.trainers.worker_pool import PREFETCH_ITEMS, WorkerPool, open_worker_pool


@pytest.fixture(scope="module")
def pool(ray_runtime):
    with open_worker_pool() as pool:
        assert pool.wait_until_ready() == 2
        yield pool


def test_map_without_workers_runs_lazily_in_the_caller_and_builds_state_once():
    states = []

    def build_state():
        states.append(10)
        return states[-1]

    pool = WorkerPool()
    for _ in range(2):
        assert list(itertools.islice(pool.map("add", build_state, int.__add__, itertools.count()), 3)) == [10, 11, 12]
    assert states == [10]


def test_workers_of_a_private_ray_keep_the_callers_priority(pool):
    [(process_id, niceness)] = pool.map("read niceness", int, lambda *_: (os.getpid(), os.nice(0)), [0])
    assert process_id != os.getpid()
    assert niceness == os.nice(0)


def test_map_keeps_order_and_builds_state_once_in_each_worker(pool):
    def describe_item(state, item):
        return item, os.getpid(), state, ray.get_runtime_context().get_task_name()

    results = [result for _ in range(2) for result in pool.map("describe", uuid.uuid4, describe_item, range(20))]
    items, process_ids, states, names = zip(*results, strict=True)
    assert items == (*range(20), *range(20))
    assert len(set(process_ids) - {os.getpid()}) == len(set(states)) == 2
    assert set(names) == {"describe"}


def test_map_reads_endless_items_only_a_few_ahead(pool):
    items = itertools.count()
    with closing(pool.map("add", int, lambda state, item: state + item, items)) as results:
        assert next(results) == 0
    assert next(items) == 2 * PREFETCH_ITEMS


def test_map_raises_user_error_of_worker_as_itself(pool):
    def reject_item(*_):
        raise KgrlError("Bad item.")

    with pytest.raises(KgrlError, match=r"^Bad item\.$"):
        list(pool.map("reject", int, reject_item, range(3)))


def test_payload_shares_frozen_arrays_and_copies_writable_ones(ray_runtime):
    frozen = np.arange(100_000)
    frozen.setflags(write=False)
    object_ref = ray.put(Payload((frozen, frozen.copy())))
    first, second = ray.get(object_ref), ray.get(object_ref)
    assert [array.flags.writeable for array in first] == [False, True]
    assert list(map(np.shares_memory, first, second)) == [True, False]
    assert np.array_equal(first, [frozen, frozen])


@pytest.mark.slow
def test_map_repeats_items_of_killed_worker_and_uses_its_replacement(pool):
    def get_process_id(_, item):
        return item, os.getpid()

    results = pool.map("identify", int, get_process_id, range(50))
    _, killed_id = next(results)
    os.kill(killed_id, signal.SIGKILL)
    assert [item for item, _ in results] == list(range(1, 50))
    assert pool.wait_until_ready() == 2
    process_ids = {process_id for _, process_id in pool.map("identify", int, get_process_id, range(10))}
    assert len(process_ids - {killed_id, os.getpid()}) == 2
