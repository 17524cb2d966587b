import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pytest import approx

import kgrl
from kgrl.nn.parallel import parallel_map


@pytest.fixture(autouse=True)
def two_torch_threads():
    original_limit = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_limit)


def get_thread_limits():
    """Return torch's thread limit in the current thread and in a new thread."""
    with ThreadPoolExecutor(1) as pool:
        return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()


def test_parallel_map_runs_single_threaded_workers_concurrently_and_preserves_order():
    barrier = threading.Barrier(2, timeout=30)

    def process_batch(batch):
        barrier.wait()
        return batch, torch.get_num_threads()

    assert list(parallel_map(process_batch, range(6))) == [(batch, 1) for batch in range(6)]
    assert get_thread_limits() == (2, 2)


def test_parallel_map_skips_remaining_batches_when_closed():
    processed_batches = []
    results = parallel_map(processed_batches.append, range(100))
    next(results)
    assert get_thread_limits() == (2, 2)
    results.close()
    assert sorted(processed_batches) == [0, 1, 2]


def test_parallel_map_propagates_exceptions():
    with pytest.raises(ZeroDivisionError):
        list(parallel_map(lambda batch: 1 / batch, [2, 1, 0, 3]))
    assert get_thread_limits() == (2, 2)


def test_ask_many_is_independent_of_thread_count(trained_model_directory):
    model = kgrl.load(trained_model_directory)
    queries = [(f"person{i}", "citizen_of") for i in range(80)]
    parallel_results = list(model.ask_many(queries, top=2))
    torch.set_num_threads(1)
    for parallel, serial in zip(parallel_results, model.ask_many(queries, top=2), strict=True):
        assert [(a.entity, a.paths) for a in parallel.answers] == [(a.entity, a.paths) for a in serial.answers] != []
        assert [a.confidence for a in parallel.answers] == approx([a.confidence for a in serial.answers], abs=1e-4)
