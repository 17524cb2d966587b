"""The measurements of `hardware.py`, one for each process:  python benchmarks/hardware_probes.py PROBE DATA [...]

A probe uses the CPUs and the GPU that the process can see, and prints its measurements as a last line of JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import kgrl
from kgrl.budget import Stopwatch
from kgrl.recipe import Recipe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SETTINGS = {"text_model": "none"}
SEARCH_SETTINGS = SETTINGS | {
    "epochs": 8,
    "cycle_length": 4,
    "epoch_updates": 20,
    "questions_per_update": 256,
    "width": 32,
    "judge": False,
    "judge_facts": 64,
    "scorer_width": 256,
    "kge_batch_size": 1024,
    "scorer_updates": 100,
}
"""Fixed work, so that a search does the same on any hardware."""
SEARCH_SPACE = "[kl_weight]\nlow = 0.01\nhigh = 1.0\nlog = true\n"
SIZE_SETTINGS = ("questions_per_update", "width", "gnn_batch_size", "vicinity_size", "gnn_hidden_dim", "scorer_width")
EVALUATED_FACT_COUNT = 20_000
SUGGEST_QUERY_COUNT = 30_000
SAMPLING_WORKER_COUNT = 12
SAMPLING_SECONDS = 1.5
PROFILED_STEP_COUNT = 10
Measurements = dict[str, float | str]


def get_process_seconds() -> float:
    return time.time() - psutil.Process().create_time()


def measure_training(data: str, model_directory: str, minutes: str) -> Measurements:
    budget_minutes = float(minutes) - get_process_seconds() / 60
    model = kgrl.train(data, model_directory, minutes=budget_minutes, settings=SETTINGS)
    measurements: Measurements = {
        "training wall time, s": get_process_seconds(),
        "sizes": ", ".join(f"{name} {getattr(model.recipe, name)}" for name in SIZE_SETTINGS),
    }
    histories = json.loads(Path(model_directory, "training", "stages.json").read_text())
    histories["policy"] = json.loads(Path(model_directory, "training", "history.json").read_text())
    for name in ("policy", "gnn", "kge"):
        intervals = [metrics for metrics in histories[name] if "waiting_share" in metrics]
        seconds = [metrics["seconds"] for metrics in intervals]
        for label, key in (("training queries/s", "questions_per_second"), ("share of time waiting", "waiting_share")):
            measurements[f"{name}: {label}"] = np.average([metrics[key] for metrics in intervals], weights=seconds)
    return measurements


def measure_answering(data: str, model_directory: str, fraction: str) -> Measurements:
    """Time `evaluate` and `suggest` on `fraction` of the full query counts. Each includes starting its workers."""
    model = kgrl.load(model_directory)
    test_facts = np.random.default_rng(0).permutation(model.dataset.test)
    facts = list(model.dataset.decode_facts(test_facts[: int(float(fraction) * EVALUATED_FACT_COUNT)]))
    stopwatch = Stopwatch()
    mrr = model.evaluate(facts)["both"]["mrr"]
    evaluation_rate = 2 * len(facts) / stopwatch.elapsed_seconds
    stopwatch = Stopwatch()
    query_count = model.suggest(questions=int(float(fraction) * SUGGEST_QUERY_COUNT)).asked
    measurements: Measurements = {
        "test facts": float(len(facts)),
        "test MRR of the whole machine's model": mrr,
        "evaluate: queries/s": evaluation_rate,
        "suggest: queries/s": query_count / stopwatch.elapsed_seconds,
    }
    if DEVICE == "cuda":  # "auto" answers on the CPUs.
        model = kgrl.load(model_directory, device=DEVICE)
        stopwatch = Stopwatch()
        model.evaluate(facts)
        measurements["evaluate --device cuda: queries/s"] = 2 * len(facts) / stopwatch.elapsed_seconds
    return measurements


def measure_search(data: str, output_directory: str) -> Measurements:
    space_file = Path(f"{output_directory}.toml")
    space_file.write_text(SEARCH_SPACE)
    kgrl.tune(data, output_directory, space=space_file, trials=12, settings=SEARCH_SETTINGS)
    return {"12 trials: search seconds": get_process_seconds()}


def build_context(data: str) -> Any:
    """Return the context of a run on `DEVICE` whose supervised models have taken a few steps."""
    from kgrl.trainers.pipeline import POLICY_INPUTS, Pipeline

    recipe = Recipe.load().with_overrides(SETTINGS | {"scorer_updates": 10})
    return Pipeline(kgrl.read(data), DEVICE).run_stages(recipe, POLICY_INPUTS)


def build_loop(context: Any, stage_name: str) -> Any:
    from kgrl.trainers.pipeline import list_stages

    return next(spec for spec in list_stages() if spec.name == stage_name).build_stage(context).loop


def build_rollout_sampler(inputs: Any) -> Callable[[int], Any]:
    from kgrl.trainers.cycde.config import CycDEConfig
    from kgrl.trainers.cycde.env_runner import CycDEEnvRunner

    runner = CycDEEnvRunner(config=CycDEConfig.from_inputs(inputs), worker_index=1)
    runner.set_inputs(inputs)
    return partial(runner.produce_batch, "rl")


def measure_sampling(data: str) -> Measurements:
    """Return the batches that a pool of workers delivers, as a fraction of what as many single workers would."""
    from kgrl.trainers.worker_pool import WorkerPool, open_worker_pool

    with open_worker_pool(worker_count=SAMPLING_WORKER_COUNT) as pool:
        context = build_context(data)
        get_gnn_batch = build_loop(context, "gnn").get_batch
        samplers = {
            "GNN subgraphs": lambda: lambda step: get_gnn_batch(step).pack(),
            "rollouts": partial(build_rollout_sampler, context.build_policy_inputs()),
        }
        worker_count = pool.wait_until_ready()
        measurements: Measurements = {}
        for name, build_sampler in samplers.items():
            pool_rate = measure_batch_rate(pool, name, build_sampler)
            single_rate = measure_batch_rate(WorkerPool(pool.actors[:1]), name, build_sampler)
            measurements[f"{name}: efficiency of {worker_count} workers"] = pool_rate / (worker_count * single_rate)
    return measurements


def measure_batch_rate(pool: Any, name: str, build_sampler: Callable[[], Any]) -> float:
    worker_count = pool.wait_until_ready()
    batches = pool.map(name, build_sampler, lambda sample_batch, step: sample_batch(step), count())
    list(islice(batches, 6 * worker_count))  # Every worker has built its sampler, and the queue has been emptied.
    stopwatch = Stopwatch()
    for batch_count, _ in enumerate(batches, 1):
        if stopwatch.elapsed_seconds > SAMPLING_SECONDS and batch_count >= 6 * worker_count:
            break
    return batch_count / stopwatch.elapsed_seconds


def measure_profiles(data: str) -> Measurements:
    """Print the costliest operators of each learner's step on a ready batch, and return its time outside them."""
    from kgrl.trainers import CycDEConfig
    from kgrl.trainers.session import ray_session

    context = build_context(data)
    measurements: Measurements = {}
    for name in ("gnn", "kge"):
        loop = build_loop(context, name)
        batch = loop.get_batch(0).pack()
        run_step = partial(run_supervised_step, loop, batch)
        measurements |= profile_step(name, run_step)
        if DEVICE == "cuda":
            measurements |= time_precisions(name, loop, run_step)
    with ray_session(include_dashboard=False):
        algorithm = CycDEConfig.from_inputs(context.build_policy_inputs(), device=DEVICE).build_algo()
        for epoch in {epoch.phase: epoch for epoch in algorithm.schedule}.values():
            algorithm.learner.begin_epoch(epoch._replace(ends_phase=False))
            ready_batch = algorithm.env_runner.produce_batch(epoch.phase, 0)
            measurements |= profile_step(
                f"policy, {epoch.phase}", partial(algorithm.learner.update_policy, ready_batch)
            )
        algorithm.stop()
    return measurements


def run_supervised_step(loop: Any, batch: Any) -> None:
    loop.run_step(batch.to(DEVICE), 1.0)


def time_precisions(name: str, loop: Any, run_step: Callable[[], object]) -> Measurements:
    """Time `run_step` with TF32 products, and with its loss under bfloat16 autocast. Training uses neither."""
    measurements: Measurements = {}
    torch.set_float32_matmul_precision("high")
    measurements[f"{name}: step with TF32, ms"] = 1e3 * time_step(run_step)
    torch.set_float32_matmul_precision("highest")
    loop.compute_loss = torch.autocast(DEVICE, torch.bfloat16)(loop.compute_loss)
    try:
        measurements[f"{name}: step with bfloat16, ms"] = 1e3 * time_step(run_step)
    except RuntimeError as error:  # An in-place operation does not cast its operands.
        measurements[f"{name}: step with bfloat16, ms"] = f"fails: {error}"
    return measurements


def time_step(run_step: Callable[[], object], warmup_count: int = 3) -> float:
    """Return the mean seconds of `run_step`, after `warmup_count` calls."""
    for _ in range(warmup_count):
        run_step()
    torch.get_device_module(DEVICE).synchronize()
    stopwatch = Stopwatch()
    for _ in range(PROFILED_STEP_COUNT):
        run_step()
    torch.get_device_module(DEVICE).synchronize()
    return stopwatch.elapsed_seconds / PROFILED_STEP_COUNT


def profile_step(name: str, run_step: Callable[[], object]) -> Measurements:
    """Time `run_step`, and then profile it. The profiler's own cost counts as time outside torch."""
    step_seconds = time_step(run_step)
    with torch.profiler.profile() as profiler:
        profiled_seconds = PROFILED_STEP_COUNT * time_step(run_step, warmup_count=0)
    operators = [event for event in profiler.key_averages() if not event.is_user_annotation]
    torch_seconds = sum(event.self_cpu_time_total for event in operators) / 1e6
    sort_key = "self_device_time_total" if DEVICE == "cuda" else "self_cpu_time_total"
    for event in sorted(operators, key=lambda event: -getattr(event, sort_key))[:8]:
        print(f"\n  {name}: {getattr(event, sort_key) / 1e3 / PROFILED_STEP_COUNT:7.2f} ms  {event.key[:70]}", end="")
    print()
    return {
        f"{name}: step, ms": 1e3 * step_seconds,
        f"{name}: share of the step outside torch": 1 - torch_seconds / profiled_seconds,
    }


PROBES: dict[str, Callable[..., Measurements]] = {
    "train": measure_training,
    "answer": measure_answering,
    "search": measure_search,
    "sampling": measure_sampling,
    "profile": measure_profiles,
}

if __name__ == "__main__":
    print(json.dumps(PROBES[sys.argv[1]](*sys.argv[2:])))
