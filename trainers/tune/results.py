"""The outputs of a search: the table of trials, and a plot for each setting."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

from ray.tune import ResultGrid

from kgrl.atomic_io import write_file
from kgrl.model import Model
from kgrl.report.plots import plot_hyperparameter
from kgrl.tabular import ResultList, Tabular
from kgrl.trainers.tune.search_space import SearchSpace
from kgrl.trainers.tune.trial import SearchTrial, Trial


@dataclass(frozen=True)
class Tuned(Tabular):
    model: Model
    """The model of the best trial."""
    trials: ResultList[Trial]
    """The trials that have ended, best first."""
    result_grid: ResultGrid
    """Tune's results of all trials, including those of earlier invocations."""


def rank_trials(trials: list[SearchTrial]) -> list[SearchTrial]:
    """Return those of `trials` that have ended, best first: by the number of rungs reached, then by score."""

    def get_sort_key(trial: SearchTrial) -> tuple:
        scores = trial.progress.scores
        return trial.outcome != "failed", len(scores), scores[-1:], -trial.number

    return sorted((trial for trial in trials if trial.outcome), key=get_sort_key, reverse=True)


def write_reports(directory: Path, space: SearchSpace, trials: list[Trial]) -> None:
    """Write `trials.csv` and the plots of `trials`, the first of which has finished."""
    score_columns = [f"mrr_{index + 1}" for index in range(len(trials[0].scores))]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, ["trial", *space.ranges, *score_columns, "status", "error"])
    writer.writeheader()
    for trial in trials:
        row = {"trial": trial.number, "status": trial.status, "error": trial.error}
        writer.writerow(row | trial.settings | dict(zip(score_columns, trial.scores, strict=False)))
    write_file(directory / "trials.csv", buffer.getvalue().encode())
    for name in space.ranges:
        values, scores = zip(*((trial.settings[name], trial.scores) for trial in trials), strict=True)
        write_file(directory / f"{name}.png", plot_hyperparameter(name, values, scores, space.is_log_scale(name)))
