"""Writes measured rows into the tables of docs/results.md, each of which follows a `<!-- NAME -->` marker."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from runs import MINUTES_BY_DATASET, RUNS

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
KEY_COLUMN_COUNTS = {"ablations": 2, "tuning": 2, "untrained": 2}
"""A row replaces the one with the same leading cells: this many of them, or one in the other tables."""


class Row(NamedTuple):
    table: str
    cells: list[str]


def update_results_page(results: dict[str, dict]) -> None:
    """Insert or replace the rows that `results`, which maps each finished step to its result, determine."""
    page = DOCS_DIRECTORY / "results.md"
    text = page.read_text("utf-8")
    for table, cells in build_rows(results):
        match = re.search(rf"<!-- {table} -->\n\|.*\n\|.*\n((?:\|.*\n)*)", text)
        if not match:
            raise SystemExit(f"{page} has no table marked <!-- {table} -->.")
        key = f"| {' | '.join(cells[: KEY_COLUMN_COUNTS.get(table, 1)])} |"
        new_line = f"| {' | '.join(cells)} |\n"
        lines = [new_line if line.startswith(key) else line for line in match[1].splitlines(keepends=True)]
        text = text[: match.start(1)] + "".join(dict.fromkeys([*lines, new_line])) + text[match.end(1) :]
    page.write_text(text, "utf-8")


def build_rows(results: dict[str, dict]) -> Iterator[Row]:
    """Yield each row for which all seeds have been evaluated."""
    names_by_row = defaultdict(list)
    for name, run in RUNS.items():
        names_by_row[run.table, run.dataset, run.label, run.minutes].append(name)
    for (table, dataset, label, minutes), names in names_by_row.items():
        if not all(f"{name}.score" in results for name in names):
            continue
        runs = [results[f"{name}.train"] | results[f"{name}.score"] for name in names]
        if table == "headline":
            yield from build_headline_rows(dataset, minutes, runs, results.get(f"{dataset}.without"))
        elif table == "quick":
            costs = [format_mean(runs, key, format_spec=".0f") for key in ("seconds", "cpu_seconds")]
            yield Row(table, [dataset, f"{minutes:g}", *costs, format_mean(runs, "paths_only", "tail", "mrr")])
        elif table == "ablations":
            yield Row(table, [dataset, label, *format_rank_metrics(runs), *format_training_summary(runs[0]["history"])])
        elif untuned_result := results.get(f"{dataset}.score"):
            for command, command_runs in (("train", [untuned_result]), (label, runs)):
                trial_count = str(command_runs[0].get("trials", 1))
                policy_mrr = format_mean(command_runs, "alone", "walker", "tail", "mrr")
                yield Row(table, [dataset, f"`{command}`", trial_count, *format_rank_metrics(command_runs), policy_mrr])
    for dataset in MINUTES_BY_DATASET:
        for label, result in results.get(f"{dataset}.untrained", {}).items():
            mrrs = [format_mean([result], *keys, "both", "mrr") for keys in ([], ["alone", "walker"])]
            rates = [format_mean([result], "first_with_path", side, format_spec=".1%") for side in ("tail", "head")]
            yield Row("untrained", [dataset, label, *mrrs, *rates])
    for label, result in results.get("clusters", {}).items():
        yield Row("clusters", [label, f"{result['covered']:.1%} of {result['clusters']}"])


def build_headline_rows(dataset: str, minutes: float, runs: list[dict], ablation_mrrs: dict | None) -> Iterator[Row]:
    costs = [format_mean(runs, "seconds", format_spec=".0f"), format_mean(runs, "gigabytes", format_spec=".1f")]
    seed_mrrs = ", ".join(format_mean([run], "tail", "mrr") for run in runs) if len(runs) > 1 else ""
    other_mrrs = [format_mean(runs, side, "mrr") for side in ("head", "both")]
    metrics = [format_tail_mrr(runs), seed_mrrs, *format_tail_hits(runs), *other_mrrs]
    yield Row("headline", [dataset, f"{minutes:g}", *costs, *metrics])

    base_mrrs = [format_mean(runs, "alone", key, "tail", "mrr") for key in ("walker", "surveyor", "embedding")]
    ablated_mrrs = [format_mean([ablation_mrrs], key) if ablation_mrrs else "" for key in ("linked", "linked and gnn")]
    yield Row("base-models", [dataset, *base_mrrs, *ablated_mrrs, format_mean(runs, "paths_only", "tail", "mrr")])

    rates = [format_mean(runs, "reached", "tail", format_spec=".1%")]
    rates += [format_mean(runs, "first_with_path", side, format_spec=".1%") for side in ("tail", "head")]
    yield Row("evidence", [dataset, *rates, format_mean(runs, "calibration", "error", include_range=True)])

    if "false_facts" in runs[0]:
        metrics = [format_mean(runs, "false_facts", key) for key in ("auc", "accuracy", "accuracy_at_half")]
        yield Row("false", [dataset, *metrics])


def format_mean(runs: list[dict], *keys: str | int, format_spec: str = ".3f", include_range: bool = False) -> str:
    """Format the mean over `runs` of the value at the nested `keys`."""
    values: list[Any] = runs
    for key in keys:
        values = [value[key] for value in values]
    statistics = np.mean(values), min(values), max(values)
    mean, low, high = (format(value, format_spec).removeprefix("0") for value in statistics)
    return f"{mean} ({low}-{high})" if include_range and len(runs) > 1 else mean


def format_tail_mrr(runs: list[dict]) -> str:
    """Format the tail MRR with its bootstrap interval."""
    low, high = (format_mean(runs, "intervals", "tail", "mrr", bound) for bound in (0, 1))
    return f"{format_mean(runs, 'tail', 'mrr')} ({low}-{high})"


def format_tail_hits(runs: list[dict]) -> list[str]:
    return [format_mean(runs, "tail", key) for key in ("hits@1", "hits@10")]


def format_rank_metrics(runs: list[dict]) -> list[str]:
    return [format_tail_mrr(runs), *format_tail_hits(runs), format_mean(runs, "both", "mrr")]


def format_training_summary(history: list[dict]) -> list[str]:
    """Format the step count, the best epoch, and the validation MRRs of the best and the last epoch."""
    validated_epochs = [epoch for epoch in history if "valid_mrr" in epoch]
    best_epoch = max(reversed(validated_epochs), key=lambda epoch: epoch["valid_mrr"])
    mrrs = ", ".join(format_mean([epoch], "valid_mrr") for epoch in (best_epoch, history[-1]))
    step_count = sum(epoch["updates"] for epoch in history)
    return [f"{step_count:,}", f"{best_epoch['epoch']}, {best_epoch['phase']}", mrrs]
