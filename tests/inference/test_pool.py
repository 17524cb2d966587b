import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from devices import needs_cuda
from pytest import approx

import kgrl
from kgrl.inference import pool as pool_module
from kgrl.inference.pool import InferenceResources, PredictorPool, iterate_chunks
from kgrl.model import Model
from kgrl.trainers.worker_pool import WorkerPool, open_worker_pool

QUERIES = [(f"person{index}", "citizen_of") for index in range(70)] + [("nobody", "citizen_of")]
COUNT_ACTORS_CODE = """
import sys
from kgrl.trainers.session import ray_session
from ray._private.state import actors
with ray_session(sys.argv[1]):
    print(sum(actor["ActorClassName"] == "PoolWorker" for actor in actors().values()))"""


class PlainPredictor:
    def to(self, device):
        return self


def spend_cpu_time(predictor, chunk):
    end_seconds = time.thread_time() + 0.002
    while time.thread_time() < end_seconds:
        pass
    return chunk


def collect_results(model):
    """Return the results of every bulk method as (ids and paths, numbers)."""
    answers = [answer for result in model.ask_many(QUERIES, top=3, avoid="person99") for answer in result.answers]
    suggestions = model.suggest(top=40, questions=300)
    facts = [(fact.head, fact.relation, fact.tail) for fact in suggestions]
    evaluation = model.evaluate()
    numbers = [item.confidence for item in (*answers, *suggestions)] + model.confidence(facts)
    numbers += [evaluation["both"]["mrr"], evaluation["calibration"]["error"], suggestions.plausible]
    return [(answer.entity, answer.paths) for answer in answers] + facts, numbers


@pytest.mark.parametrize(
    ("cpu_count", "chunk_count", "expected_starts"), [(16, 20, 0), (16, 1000, 1), (2, 1000, 0), (16, 0, 1)]
)
def test_pool_starts_workers_only_if_they_save_time(monkeypatch, cpu_count, chunk_count, expected_starts):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cpu_count)
    monkeypatch.setattr(pool_module, "parallel_map", map)
    monkeypatch.setattr(pool_module, "WORKER_STARTUP_SECONDS", 0.04)
    starts = []
    pool = PredictorPool(start_workers=lambda: starts.append(1) or WorkerPool())
    chunks = range(min(chunk_count or 80, 80))
    assert list(pool.map("test", PlainPredictor(), spend_cpu_time, chunks, chunk_count)) == list(chunks)
    assert len(starts) == expected_starts


def test_placement_shares_workers_until_last_pool_closes():
    events = []

    @contextmanager
    def open_workers():
        events.append("start")
        yield WorkerPool()
        events.append("stop")

    resources = InferenceResources(open_workers=open_workers, is_eager=True)
    with resources.open_pool() as outer_pool:
        assert list(outer_pool.map("test", PlainPredictor(), spend_cpu_time, [1], 1)) == [1]
        assert events == []
        with resources.open_pool() as inner_pool:
            for pool in (inner_pool, outer_pool):
                assert list(pool.map("test", PlainPredictor(), spend_cpu_time, [1, 2], 2)) == [1, 2]
        assert events == ["start"]
    assert events == ["start", "stop"]


@pytest.mark.parametrize("count", [0, 1, 17, 64, 129, 1000])
def test_iterate_chunks_covers_items_in_order(count):
    chunks, chunk_count = iterate_chunks(range(count))
    chunks = list(chunks)
    assert [item for chunk in chunks for item in chunk] == list(range(count))
    assert chunk_count == len(chunks)


def test_model_gives_same_results_on_workers_and_threads(ray_runtime, trained_model_directory):
    with open_worker_pool() as workers:
        assert workers.wait_until_ready() == 2

        @contextmanager
        def open_workers():
            yield workers

        model = Model.load(trained_model_directory, InferenceResources(open_workers=open_workers, is_eager=True))
        with model.resources.open_pool() as pool:
            process_ids = set(pool.map("test", model.predictor, lambda *_: os.getpid(), range(64), 64))
        assert len(process_ids - {os.getpid()}) == 2
        ids, numbers = collect_results(model)
    expected_ids, expected_numbers = collect_results(kgrl.load(trained_model_directory))
    assert ids == expected_ids
    assert numbers == approx(expected_numbers, abs=1e-5)


@pytest.mark.slow
def test_evaluate_command_runs_on_cluster_at_address(cluster, trained_model_directory):
    arguments = ["evaluate", trained_model_directory, "--json", "--address", cluster.address]
    process = subprocess.run([sys.executable, "-m", "kgrl", *arguments], capture_output=True, check=True)
    result = json.loads(process.stdout)
    output = subprocess.check_output([sys.executable, "-c", COUNT_ACTORS_CODE, cluster.address])
    assert int(output.split()[-1]) == 1
    assert result["both"] == approx(kgrl.load(trained_model_directory).evaluate()["both"])


def test_small_batch_imports_neither_ray_nor_slow_libraries(trained_model_directory):
    code = f"""
import sys, kgrl
assert len(list(kgrl.load(sys.argv[1]).ask_many({QUERIES}))) == {len(QUERIES)}
assert not {{"ray", "scipy.sparse", "torch_geometric"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code, trained_model_directory], check=True)


@needs_cuda
def test_model_gives_same_results_on_cuda(trained_model_directory):
    model = kgrl.load(trained_model_directory, device="cuda")
    assert model.predictor.head.reranker.mean_F.is_cuda
    assert model.predictor.candidate_generator.search.policy.relations.is_cuda
    assert collect_results(model)[1] == approx(collect_results(kgrl.load(trained_model_directory))[1], abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "tpu"}, "No device"), ({"device": "cuda:99"}, "not here"), ({"address": "ray://a:1"}, "HOST:PORT")],
)
def test_load_rejects_invalid_placement(options, message, tmp_path):
    with pytest.raises(kgrl.KgrlError, match=message):
        kgrl.load(tmp_path, **options)
