"""Times every command, on the command line and in Python, with its peak memory. Prints tables for docs/speed.md.

    python benchmarks/commands.py OUTPUT_DIRECTORY [PATTERN ...]

A pattern selects timings by GRAPH/INTERFACE/COMMAND, as in '3m/*/ask*'. A timing that is already in OUTPUT_DIRECTORY
is skipped. All commands use the model that `kgrl train` wrote. Run this on an idle machine.
"""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from importlib import import_module
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from shutil import rmtree

import numpy as np
from cost import KGRL_EXECUTABLE, measure_resources

import kgrl
from kgrl.data import dataset_folder, read_facts
from kgrl.data.query_file import read_queries
from kgrl.data.readers.tsv import serialize_tsv

GRAPHS = {"umls": None, "codex-m": None, "300k": 300_000, "3m": 3_000_000}
"""The fact count of each synthetic graph, or None for a data set from the registry."""
INTERFACES = ("command", "python")
COMMANDS = (
    *("check", "train", "load", "ask", "ask many", "why", "suggest", "evaluate", "add", "teach", "tune"),
    *("score", "score many", "score pairs", "rules", "rules all", "embeddings"),
)
QUERY_COUNT = 500
EVALUATED_FACT_COUNT = 100
ADDED_FACT_COUNT = 100
GRID_SIZE = 100
"""The file of "score many" combines up to this many heads and tails of the relation with the most tails."""
SUPPORT_SIZE = 4
SETTINGS = {
    "epochs": 4,
    "cycle_length": 4,
    "epoch_updates": 10,
    "scorer_updates": 200,
    "surveyor_updates": 100,
    "judge_facts": 128,
    "max_hops": 3,
}
"""The same small budget for every graph, so that the timings differ only by the cost of graph size."""


def generate_graph(fact_count: int) -> list[tuple[str, str, str]]:
    """Return ten facts per entity, in 50 relations, with power-law tails.

    One hub has a thirtieth of the facts, and r1 is the composition of r0 with itself.
    """
    rng = np.random.default_rng(0)
    entity_count = fact_count // 10
    hub_degree = fact_count // 30
    head_F = rng.integers(entity_count, size=fact_count)
    relation_F = rng.integers(3, 50, size=fact_count)
    tail_F = (entity_count * rng.random(fact_count) ** 3).astype(int)

    head_F[:hub_degree] = rng.permutation(entity_count)[:hub_degree]
    relation_F[:hub_degree] = 2
    tail_F[:hub_degree] = entity_count

    r0_rows = slice(hub_degree, hub_degree + entity_count)
    head_F[r0_rows] = np.arange(entity_count)
    relation_F[r0_rows] = 0
    r0_tail_N = tail_F[r0_rows]
    r1_facts = np.column_stack([head_F[r0_rows], np.ones(entity_count, int), r0_tail_N[r0_tail_N]])
    facts = np.concatenate([np.column_stack([head_F, relation_F, tail_F])[:-entity_count], r1_facts])
    return [(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in rng.permutation(facts).tolist()]


def write_input_files(graph_name: str, directory: Path) -> None:
    """Write the graph as CSV, a search space, and small files of held-out facts."""
    if fact_count := GRAPHS[graph_name]:
        facts = generate_graph(fact_count + QUERY_COUNT)
        train = facts[QUERY_COUNT:]
        held_out = facts[:QUERY_COUNT]
    else:
        dataset = kgrl.read(dataset_folder(graph_name))
        train = list(dataset.decode_facts(dataset.train))
        held_out = list(dataset.decode_facts(np.random.default_rng(0).permutation(dataset.test)))
    directory.mkdir(parents=True)
    (directory / "edges.csv").write_text("head,relation,tail\n" + "".join(",".join(fact) + "\n" for fact in train))
    (directory / "space.toml").write_text("[learning_rate]\nlow = 0.001\nhigh = 0.02\n")
    support = [(head, "new_relation", tail) for head, relation, tail in held_out if relation == held_out[0][1]]
    ((grid_relation, _),) = Counter(relation for relation, _ in {fact[1:] for fact in train}).most_common(1)
    heads, _, tails = (
        list(dict.fromkeys(column))[:GRID_SIZE]
        for column in zip(*(fact for fact in train if fact[1] == grid_relation), strict=True)
    )
    rows_by_name: dict[str, list] = {
        "queries": [fact[:2] for fact in held_out[:QUERY_COUNT]],
        "evaluated": held_out[:EVALUATED_FACT_COUNT],
        "added": [(f"new{index}", *fact[1:]) for index, fact in enumerate(held_out[:ADDED_FACT_COUNT])],
        "grid": list(product(heads, [grid_relation], tails)),
        "pairs": [fact[::2] for fact in held_out[:EVALUATED_FACT_COUNT]],
        "support": support[:SUPPORT_SIZE],
    }
    for name, rows in rows_by_name.items():
        (directory / f"{name}.tsv").write_bytes(serialize_tsv(rows))


def measure_cli(command: str, directory: Path) -> dict | None:
    """Return the resource usage of `command`, or None if only Python has it."""
    edges = directory / "edges.csv"
    model = directory / "model"
    output = directory / "output"
    fact = read_facts(directory / "evaluated.tsv")[0]
    overrides = [argument for key, value in SETTINGS.items() for argument in ("--set", f"{key}={value}")]
    arguments: dict[str, list[str | Path]] = {
        "check": ["check", edges],
        "train": ["train", edges, "-o", model, "--overwrite", *overrides],
        "ask": ["ask", model, *fact[:2]],
        "ask many": ["ask", model, "--queries", directory / "queries.tsv", "--json"],
        "why": ["why", model, *fact],
        "suggest": ["suggest", model, "--questions", str(QUERY_COUNT), "-o", directory / "review.html"],
        "evaluate": ["evaluate", model, directory / "evaluated.tsv"],
        "score": ["score", model, directory / "evaluated.tsv"],
        "score many": ["score", model, directory / "grid.tsv", "-o", directory / "scores.csv", "--overwrite"],
        "score pairs": ["score", model, directory / "pairs.tsv"],
        "rules": ["rules", model, "--relation", fact[1]],
        "rules all": ["rules", model],
        "add": ["add", model, directory / "added.tsv", "-o", output],
        "teach": ["teach", model, directory / "support.tsv", "-o", output],
        "tune": ["tune", edges, "-o", output, "--trials", "2", "--space", directory / "space.toml", *overrides],
    }
    if command not in arguments:
        return None
    with measure_resources() as usage:
        subprocess.run([KGRL_EXECUTABLE, *arguments[command]], check=True, stdout=subprocess.DEVNULL)
    return usage


def measure_python(command: str, directory: Path) -> dict:
    """Return the resource usage of `command`. Imports, loading and a warmup query count towards memory but not time."""
    import_module("kgrl.trainers.tune.tuner" if command in ("train", "tune") else "kgrl.model")
    edges = directory / "edges.csv"
    space = directory / "space.toml"
    fact = read_facts(directory / "evaluated.tsv")[0]
    queries = [query[:2] for query in read_queries(directory / "queries.tsv")]
    if command not in ("check", "train", "tune", "load"):
        model = kgrl.load(directory / "model")
        model.ask(*queries[-1])
    calls: dict[str, Callable[[], object]] = {
        "load": lambda: kgrl.load(directory / "model"),
        "ask": lambda: model.ask(*fact[:2]),
        "ask many": lambda: list(model.ask_many(queries)),
        "why": lambda: model.why(*fact),
        "suggest": lambda: model.suggest(questions=QUERY_COUNT),
        "evaluate": lambda: model.evaluate(directory / "evaluated.tsv"),
        "score": lambda: model.score(directory / "evaluated.tsv"),
        "score many": lambda: model.score(directory / "grid.tsv").to_pandas(),
        "score pairs": lambda: model.score(directory / "pairs.tsv"),
        "rules": lambda: model.rules(fact[1]),
        "rules all": lambda: model.rules(),
        "embeddings": lambda: model.embeddings().to_pandas(),
        "add": lambda: model.add(directory / "added.tsv"),
        "teach": lambda: model.teach(directory / "support.tsv"),
        "check": lambda: kgrl.check(edges),
        "train": lambda: kgrl.train(edges, settings=SETTINGS),
        "tune": lambda: kgrl.tune(edges, directory / "output", trials=2, space=space, settings=SETTINGS),
    }
    with measure_resources(include_self=True) as usage:
        calls[command]()
    return usage


def run_in_subprocess[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function` in a new process, so that its memory does not affect other measurements."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_tables(output_directory: Path, costs: dict[str, dict]) -> None:
    def format_cost(name: str) -> str:
        return "{seconds:.3g} s, {gigabytes:.1f} GB".format(**costs[name]) if name in costs else ""

    for interface in INTERFACES:
        print(f"\n| {interface} | {' | '.join(GRAPHS)} |")
        for command in COMMANDS:
            cells = [format_cost(f"{graph_name}/{interface}/{command}") for graph_name in GRAPHS]
            print(f"| {command} | {' | '.join(cells)} |")
    for graph_name in GRAPHS:
        history_file = output_directory / graph_name / "model" / "training" / "history.json"
        if history_file.exists():
            history = json.loads(history_file.read_bytes())
            seconds = {epoch["phase"]: epoch["seconds"] / epoch["updates"] for epoch in history}
            print(f"One policy step, {graph_name}: seq2seq {seconds['seq2seq']:.3f} s, RL {seconds['rl']:.3f} s")


def main(output_directory: Path, patterns: list[str]) -> None:
    costs_file = output_directory / "costs.json"
    costs = json.loads(costs_file.read_bytes()) if costs_file.exists() else {}
    for graph_name, interface, command in product(GRAPHS, INTERFACES, COMMANDS):
        name = f"{graph_name}/{interface}/{command}"
        if name in costs or not any(fnmatch(name, pattern) for pattern in patterns):
            continue
        directory = output_directory / graph_name
        if not directory.exists():
            run_in_subprocess(write_input_files, graph_name, directory)
        rmtree(directory / "output", ignore_errors=True)
        if interface == "command":
            usage = measure_cli(command, directory)
        else:
            usage = run_in_subprocess(measure_python, command, directory)
        if usage:
            costs[name] = usage
            costs_file.write_text(json.dumps(costs))
    print_tables(output_directory, costs)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["*"])
