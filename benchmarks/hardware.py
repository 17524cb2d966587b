"""Compares a whole machine, with its GPU, against two of its cores:  python benchmarks/hardware.py DATA [DATA ...]

Prints the scale table of docs/speed.md, and a profile of each learner's step. With FB15K-237 and hetionet-1m it is
sized to end within nine minutes on one GPU and 16 cores. The first DATA trains for --minutes and is also searched; the
others train for a third of that. Each measurement is a process of `hardware_probes.py`, and prints its result at once.
One that fails or hangs does not end the others. The two-core measurements run together, each on its own pair of CPUs
and without the GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from kgrl.report.markdown import render_markdown_table

PROBES_SCRIPT = Path(__file__).with_name("hardware_probes.py")
PARTS = ("train", "answer", "search", "sampling", "profile")
PROBE_TIMEOUT_SECONDS = 220
"""For each probe, apart from the minutes of a training run."""
BASELINE_CPU_COUNT = 2
BASELINE_MINUTES = 1
"""The two-core run only measures throughput. Its accuracy at full length is in docs/results.md."""
Measurements = dict[str, float | str]


def run_probe(probe: str, data: str, *arguments: Any, cpus: list[int] | None = None) -> Measurements:
    """Return the measurements of `probe`, on the whole machine or else on `cpus` alone."""
    timeout_seconds = PROBE_TIMEOUT_SECONDS + (60 * arguments[-1] if probe == "train" else 0)
    command = ["timeout", "--signal=INT", "--kill-after=15", str(timeout_seconds)]
    command += [sys.executable, str(PROBES_SCRIPT), probe, data, *map(str, arguments)]
    environment = dict(os.environ)
    if cpus:
        command = ["taskset", "--cpu-list", ",".join(map(str, cpus)), *command]
        environment["CUDA_VISIBLE_DEVICES"] = ""
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    label = f"{probe}, {Path(data).name}, {'two cores' if cpus else 'whole machine'}"
    if process.returncode:
        print(f"{label} FAILED:\n{process.stderr[-3000:]}", flush=True)
        return {}
    print(f"{label}: {process.stdout}", flush=True)
    return json.loads(process.stdout.splitlines()[-1])


def run_baselines(jobs: list[tuple]) -> list[Measurements]:
    """Run each of `jobs`, which are arguments of `run_probe`, on a free pair of CPUs."""
    cpus = sorted(os.sched_getaffinity(0))
    free_pairs: SimpleQueue[list[int]] = SimpleQueue()
    for start in range(0, len(cpus) - 1, BASELINE_CPU_COUNT):
        free_pairs.put(cpus[start : start + BASELINE_CPU_COUNT])

    def run_on_free_pair(job: tuple) -> Measurements:
        pair = free_pairs.get()
        try:
            return run_probe(*job, cpus=pair)
        finally:
            free_pairs.put(pair)

    with ThreadPoolExecutor(free_pairs.qsize()) as executor:
        return list(executor.map(run_on_free_pair, jobs))


def format_row(name: str, value: float | str, baseline: float | str | None) -> list[str]:
    """Return a row of the table. The ratio is above 1 where the whole machine is faster."""
    ratio = ""
    if baseline and name.endswith(("queries/s", "search seconds")):
        speedup = float(value) / float(baseline)
        ratio = f"{1 / speedup if name.endswith('seconds') else speedup:.1f}x"
    return [name, format_value(baseline), format_value(value), ratio]


def format_value(value: float | str | None) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return value or ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help='"answer" needs "train".')
    options = parser.parse_args()
    subprocess.run([sys.executable, "-m", "kgrl", "compile"], check=True)
    with tempfile.TemporaryDirectory() as directory:
        first_data = options.data[0]
        jobs: list[tuple] = [("profile", first_data)]
        baseline_jobs: list[tuple] = [("search", first_data, Path(directory, "search-baseline"))]
        for index, data in enumerate(options.data):
            model = Path(directory, f"model-{index}")
            minutes = options.minutes / 3 if index else options.minutes
            jobs += [("train", data, model, minutes), ("answer", data, model, 1), ("sampling", data)]
            baseline_jobs += [("train", data, f"{model}-baseline", BASELINE_MINUTES), ("answer", data, model, 0.1)]
        jobs.append(("search", first_data, Path(directory, "search")))
        jobs = [job for job in jobs if job[0] in options.parts]
        baseline_jobs = [job for job in baseline_jobs if job[0] in options.parts]
        results = {job[:2]: run_probe(*job) for job in jobs}
        baselines = dict(zip((job[:2] for job in baseline_jobs), run_baselines(baseline_jobs), strict=True))
    rows = [
        [Path(data).name, *format_row(name, value, baselines.get((probe, data), {}).get(name))]
        for (probe, data), measurements in results.items()
        for name, value in measurements.items()
    ]
    print(render_markdown_table(["Graph", "Measurement", "Two cores", "Whole machine", "Speedup"], rows))
    if not all([*results.values(), *baselines.values()]):
        sys.exit("A measurement failed.")


if __name__ == "__main__":
    main()
