"""Counts the withheld `CtD` facts of Hetionet among the first 100 suggestions, with and without `--target CtD`.

python benchmarks/treatments.py DATA OUTPUT_DIRECTORY [--minutes 10] [--seed 0]

DATA is the directory of hetionet-1m. Repeat the command to continue an interrupted benchmark.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

import kgrl
from kgrl.atomic_io import write_file
from kgrl.data.readers.tsv import serialize_tsv

RELATION = "CtD"
WITHHELD_COUNT = 150
CUTOFF = "100"
OPTIONS_BY_RUN = {"targeted": ["--target", RELATION], "untargeted": []}


def write_split(data: Path, directory: Path, seed: int) -> None:
    """Write `data` to `directory / "data"`, and a random draw of its training facts to `withheld.tsv` instead."""
    dataset = kgrl.read(data)
    relation_rows = np.flatnonzero(dataset.train[:, 1] == dataset.relations.index(RELATION))
    withheld_rows = np.random.default_rng(seed).choice(relation_rows, WITHHELD_COUNT, replace=False)
    (directory / "data").mkdir(parents=True, exist_ok=True)
    for path in (*data.glob("entities.*"), *data.glob("relations.*")):
        write_file(directory / "data" / path.name, path.read_bytes(), True)
    facts_by_file = {
        "data/train.tsv": np.delete(dataset.train, withheld_rows, axis=0),
        "data/valid.tsv": dataset.valid,
        "data/test.tsv": dataset.test,
        "withheld.tsv": dataset.train[withheld_rows],  # Last, because it marks the split as complete.
    }
    for name, facts in facts_by_file.items():
        write_file(directory / name, serialize_tsv(list(dataset.decode_facts(facts))), True)


def count_hits(directory: Path, run_name: str, minutes: float) -> dict[str, int]:
    """Train or resume the run `run_name`, and return the hits of `suggest` and of each baseline."""
    model_directory = directory / f"{run_name}-{minutes:g}"
    if not model_directory.exists():
        options = ["--minutes", str(minutes), "--type-column", "description", "--resume", *OPTIONS_BY_RUN[run_name]]
        command = [sys.executable, "-m", "kgrl", "train", str(directory / "data"), "-o", str(model_directory)]
        subprocess.run([*command, *options], check=True)
    result = kgrl.load(model_directory).evaluate(directory / "withheld.tsv", target=RELATION)
    (backtest,) = result["backtest"]
    return {method: metrics["hits"][CUTOFF] for method, metrics in backtest["methods"].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--minutes", type=float, default=10, help="the time limit of each of the two runs")
    parser.add_argument("--seed", type=int, default=0, help="the seed that draws the withheld facts")
    arguments = parser.parse_args()
    directory = arguments.output_directory / f"seed-{arguments.seed}"
    if not (directory / "withheld.tsv").exists():
        write_split(arguments.data, directory, arguments.seed)
    targeted, untargeted = (count_hits(directory, run_name, arguments.minutes) for run_name in OPTIONS_BY_RUN)
    print(f"| Method | Of {WITHHELD_COUNT} withheld facts, in the first {CUTOFF} suggestions |\n|---|---|")
    print(f"| `--target {RELATION}` | {targeted['suggest']} |")
    print(f"| No target | {untargeted['suggest']} |")
    print(f"| Counting two-step rules | {targeted['rules']} |")


if __name__ == "__main__":
    main()
