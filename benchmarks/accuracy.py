"""Trains and evaluates through the command line, and writes kgrl's rows of docs/results.md.

    python benchmarks/accuracy.py OUTPUT_DIRECTORY [PATTERN ...]

Each run has the steps NAME.train and NAME.score, and a headline run also has NAME.without (feature ablations)
and NAME.untrained (a random policy).
The last step is `clusters`. A pattern selects steps, as in 'umls*' or '*.train'. A step whose result is in
OUTPUT_DIRECTORY is skipped, so use a new directory for new code. A row is written once all of its seeds are evaluated,
and other rows are unchanged. Data sets are found by name. Training is timed, so run this on an idle machine.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ablations import evaluate_cluster_coverage, evaluate_feature_ablations, evaluate_untrained_policy
from convergence import plot_convergence
from cost import KGRL_EXECUTABLE, measure_resources
from results_page import DOCS_DIRECTORY, update_results_page
from runs import CLUSTERING_RUN, RUNS, SCHEDULE_RUNS, Run

from kgrl.atomic_io import write_file
from kgrl.data import dataset_folder
from kgrl.serialization import get_run_directory


class Step(NamedTuple):
    name: str
    required_runs: list[str]
    """The runs that must have been trained."""
    compute_result: Callable[[], dict]


def train_model(run: Run, directory: Path) -> dict:
    for stale_directory in (directory, get_run_directory(directory)):  # Resuming would invalidate the timing.
        shutil.rmtree(stale_directory, ignore_errors=True)
    arguments = [run.command, str(dataset_folder(run.dataset)), "-o", str(directory), "--minutes", str(run.minutes)]
    with measure_resources() as usage:
        subprocess.run([KGRL_EXECUTABLE, *arguments, *run.options], stdout=sys.stderr, check=True)
    return usage


def evaluate_run(run: Run, directory: Path) -> dict:
    model_directory = directory / "best" if run.command == "tune" else directory
    arguments = ["evaluate", str(model_directory), "--json"]
    for file in dataset_folder(run.dataset).glob("extra/test_negatives.*"):
        arguments += ["--false-facts", str(file)]
    result = json.loads(subprocess.check_output([KGRL_EXECUTABLE, *arguments]))
    result["history"] = json.loads((model_directory / "training" / "history.json").read_bytes())
    if run.command == "tune":
        result["trials"] = len((directory / "trials.csv").read_bytes().splitlines()) - 1
    return result


def iterate_steps(output_directory: Path) -> Iterator[Step]:
    for name, run in RUNS.items():
        directory = output_directory / name
        yield Step(f"{name}.train", [], partial(train_model, run, directory))
        yield Step(f"{name}.score", [name], partial(evaluate_run, run, directory))
        if name == run.dataset:
            yield Step(f"{name}.without", [name], partial(evaluate_feature_ablations, directory))
            yield Step(f"{name}.untrained", [name], partial(evaluate_untrained_policy, directory))
    model_directories = {label: output_directory / name for label, name in SCHEDULE_RUNS.items()}
    compute_coverage = partial(evaluate_cluster_coverage, output_directory / CLUSTERING_RUN, model_directories)
    yield Step("clusters", [CLUSTERING_RUN, *SCHEDULE_RUNS.values()], compute_coverage)


def main(output_directory: Path, patterns: list[str]) -> None:
    def is_done(step_name: str) -> bool:
        return (output_directory / f"{step_name}.json").exists()

    output_directory.mkdir(parents=True, exist_ok=True)
    for step in iterate_steps(output_directory):
        if is_done(step.name) or not any(fnmatch(step.name, pattern) for pattern in patterns):
            continue
        if missing_runs := [name for name in step.required_runs if not is_done(f"{name}.train")]:
            print(f"Skipping {step.name}: {missing_runs[0]} has not been trained.", file=sys.stderr)
        else:
            write_file(output_directory / f"{step.name}.json", json.dumps(step.compute_result()).encode())
    results = {file.stem: json.loads(file.read_bytes()) for file in output_directory.glob("*.json")}
    update_results_page(results)
    if all(is_done(f"{name}.score") for name in SCHEDULE_RUNS.values()):
        histories = {label: results[f"{name}.score"]["history"] for label, name in SCHEDULE_RUNS.items()}
        plot_convergence(histories, DOCS_DIRECTORY / "convergence.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["*"])
