"""Times kgrl on one thread, for comparison with other systems:  python benchmarks/speed.py [MODEL ...]

For each MODEL of FB15K-237, prints the startup time, the latency of one query, and the throughput of bulk queries.
Without a MODEL, prints the throughput of RL training on that graph at MultiHopKG's size. Run it on an idle machine.
Set OMP_NUM_THREADS=2 for two threads.
"""

import os

os.environ["NUMBA_NUM_THREADS"] = os.environ.setdefault("OMP_NUM_THREADS", "1")

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
from torch.utils.flop_counter import FlopCounterMode

import kgrl
from kgrl.data import Dataset
from kgrl.recipe import Recipe
from kgrl.trainers import CycDEConfig
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.session import ray_session

DATASET_NAME = "fb15k-237"
BULK_FACT_COUNT = 2000
WARMUP_QUERY_COUNT = 20
TIMED_QUERY_COUNT = 300
MULTIHOPKG_SETTINGS = {"width": 200, "walks_per_question": 20, "max_hops": 3, "questions_per_update": 128}
RL_ONLY_SETTINGS = {"first_seq2seq_share": 0, "last_seq2seq_share": 0, "epoch_updates": 10, "scorer_updates": 50}


def time_python(arguments: list[str]) -> float:
    return timeit(
        partial(subprocess.run, [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL), number=1
    )


def measure_training_throughput(dataset: Dataset, recipe_name: str) -> str:
    recipe = Recipe.load(recipe_name).with_overrides(MULTIHOPKG_SETTINGS | RL_ONLY_SETTINGS | {"text_model": "none"})
    algorithm = CycDEConfig.from_inputs(Pipeline(dataset).build_inputs(recipe)).build_algo()
    algorithm.train()  # Warmup.
    results = [algorithm.train()]
    # FLOPs are counted between the timed epochs, because rollouts share more states as training proceeds.
    with FlopCounterMode(display=False) as counter:
        algorithm.train()
    results.append(algorithm.train())
    algorithm.stop()
    throughput = np.mean([result["questions_per_second"] for result in results])
    epoch_seconds = np.mean([result["seconds"] for result in results])
    return (
        f"{throughput:.0f} queries/s, {counter.get_total_flops() / epoch_seconds / 1e9:.0f} GFLOP/s in matrix products"
    )


def measure_bulk_throughput(model_directory: str, facts: list[tuple[str, str, str]]) -> str:
    """Time `kgrl ask` on the tail and head queries of `facts`, with ten answers and their paths for each, as JSON."""
    tail_queries = [(head, relation) for head, relation, _ in facts]
    head_queries = [(tail, relation) for _, relation, tail in facts]
    with tempfile.TemporaryDirectory() as directory:

        def time_queries(queries: list[tuple[str, str]], *options: str) -> float:
            file = Path(directory, "queries.tsv")
            file.write_text("".join(f"{entity}\t{relation}\n" for entity, relation in queries))
            return time_python(["-m", "kgrl", "ask", model_directory, "--queries", str(file), "--json", *options])

        load_seconds = min(time_queries(tail_queries[:1]) for _ in range(2))
        query_seconds = time_queries(tail_queries) + time_queries(head_queries, "--heads") - 2 * load_seconds
    query_count = 2 * len(facts)
    return (
        f"{query_count / query_seconds:.0f} queries/s; "
        f"{query_count / (query_seconds + load_seconds):.0f} with {load_seconds:.1f} s of loading"
    )


def measure_startup(model_directory: str, query: tuple[str, str]) -> str:
    """Return the median times of three commands, over five interleaved repetitions."""
    commands = {
        "import torch": ["-c", "import torch"],
        "--help": ["-m", "kgrl", "--help"],
        "ask": ["-m", "kgrl", "ask", model_directory, *query],
    }
    medians = np.median([list(map(time_python, commands.values())) for _ in range(5)], axis=0)
    return ", ".join(
        f"{name} {seconds:.2f} s ({seconds / medians[0]:.2f}x)" for name, seconds in zip(commands, medians, strict=True)
    )


def measure_query_latency(model_directory: str, queries: list[tuple[str, str]]) -> str:
    model = kgrl.load(model_directory)
    seconds = [timeit(partial(model.ask, *query), number=1) for query in queries][WARMUP_QUERY_COUNT:]
    return "median {:.1f} ms, 95th percentile {:.1f} ms".format(*1000 * np.percentile(seconds, [50, 95]))


def main(model_directories: list[str]) -> None:
    dataset = kgrl.read(DATASET_NAME)
    facts = list(dataset.decode_facts(np.random.default_rng(0).permutation(dataset.test)[:BULK_FACT_COUNT]))
    queries = [fact[:2] for fact in facts[: WARMUP_QUERY_COUNT + TIMED_QUERY_COUNT]]
    for directory in model_directories:
        print(f"Startup, {directory}: {measure_startup(directory, queries[0])}", flush=True)
        print(f"One query, {directory}: {measure_query_latency(directory, queries)}", flush=True)
        print(f"Bulk queries, {directory}: {measure_bulk_throughput(directory, facts)}", flush=True)
    if not model_directories:
        with ray_session(include_dashboard=False):
            for recipe_name in ("default", "paper"):
                print(f"RL training, {recipe_name}: {measure_training_throughput(dataset, recipe_name)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
