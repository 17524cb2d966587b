"""The `tune` command."""

from __future__ import annotations

import itertools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import kgrl
from kgrl.cli.options import OutputPath
from kgrl.cli.output import print_line, stderr_console, stdout_console
from kgrl.cli.train import TrainingOptions, _print_scores
from kgrl.report.terminal import ProgressBar, render_table

if TYPE_CHECKING:
    from kgrl.trainers.tune.trial import Trial


def tune(
    *data: Path,
    out: OutputPath,
    space: str = "default",
    trials: int = 12,
    scheduler: Literal["asha", "pbt"] = "asha",
    concurrency: int | None = None,
    runners: int | None = None,
    options: TrainingOptions | None = None,
) -> None:
    """Search for better settings, and keep the best model.

    Args:
        data: As for train.
        out: Where to save the best model, the table of trials, the plots and Ray Tune's experiment.
        space: The settings to search: default, wide, base-models, text, or a TOML file.
        trials: How many combinations of settings to try. With pbt, the size of the population.
        scheduler: asha stops the worse trials early; pbt replaces them with perturbed copies of the better ones.
        concurrency: How many trials run at once. Default: one for each CPU, or four for each GPU.
        runners: Remote processes that sample for each trial. Default: depends on the CPUs that the trials leave.
    """
    ended_counts = itertools.count(1)
    with ProgressBar(stderr_console) as progress_bar:

        def show_progress(trial: Trial) -> None:
            score = f", validation MRR {trial.scores[-1]:.3f}" if trial.scores else ""
            progress_bar.update(next(ended_counts) / trials, f"trial {trial.number} {trial.status}{score}")

        kwargs = (options or TrainingOptions()).to_kwargs()
        kwargs |= {"space": space, "trials": trials, "scheduler": scheduler, "concurrency": concurrency}
        result = kgrl.tune(data, out, runners=runners, on_trial=show_progress, **kwargs)
    headings = ["trial", *result.trials[0].settings, "MRR", "status"]
    stdout_console.print(render_table(headings, map(_format_trial_row, result.trials)), soft_wrap=False)
    print_line(
        "Those that got furthest come first. Each MRR is the searched models' own, on the facts that chose it.", "dim"
    )
    _print_scores(result.model)
    print_line(f"The best model is {out / 'best'}. The table and a plot for each setting are beside it.")
    print_line(f"For the trials' curves:  {shlex.join(['tensorboard', '--logdir', str(out / 'tune')])}")


def _format_trial_row(trial: Trial) -> list[object]:
    values = [f"{value:.3g}" if isinstance(value, float) else value for value in trial.settings.values()]
    return [trial.number, *values, f"{trial.scores[-1]:.3f}" if trial.scores else "", trial.error or trial.status]
