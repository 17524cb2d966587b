"""The `demo`, `train` and `compile` commands."""

from __future__ import annotations

import json
import shlex
import time
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import kgrl
from kgrl.cli.options import OptionalOutputPath, OutputPath, ReadOptionsParameter, RepeatedOption
from kgrl.cli.output import print_line, stderr_console, stdout_console
from kgrl.errors import KgrlError
from kgrl.layout import DEFAULT_LAYOUT
from kgrl.report.formatting import format_completeness
from kgrl.report.metric_tables import build_summary_section
from kgrl.report.terminal import ProgressBar, format_duration, render_answers, render_sections

if TYPE_CHECKING:
    from kgrl.model import Model
    from kgrl.trainers.progress import Progress

DEMO_SETTINGS = {"epochs": 8, "cycle_length": 4, "epoch_updates": 30}
"""Two short cycles: under a third of the policy training that `train` would give the demo graph."""
_PHASE_DESCRIPTIONS = {
    "text": "encoding the texts",
    "embedding": "training KGE and GNN",
    "seq2seq": "seq2seq",
    "rl": "RL",
    "judge": "training the reranker",
}


@Parameter(name="*")
@dataclass(kw_only=True)
class TrainingOptions:
    """The options shared by `train` and `tune`."""

    minutes: float | None = None
    """A time limit for the whole command. Without one, the amount of training depends on the graph's size."""
    target: RepeatedOption = ()
    """A relation to spend the training and the calibration on. The whole graph stays as evidence. Can be repeated."""
    hold_out: Literal["facts", "heads", "tails"] | None = None
    """With --target: hold out single facts (the default), or all target facts of some heads or tails."""
    recipe: str | None = None
    """default, paper, or a TOML file of settings."""
    set: Annotated[list[str], Parameter(show_default=False)] = field(default_factory=list)
    """KEY=VALUE: override one setting of the recipe. Can be repeated."""
    seed: int | None = None
    """The random seed."""
    entities: Path | None = None
    """A file of id, name and description for entities."""
    relations: Path | None = None
    """A file of id, name and description for relations."""
    text: bool = False
    """Learn from the entities' names and descriptions too, so that one with no facts can be queried."""
    layout: ReadOptionsParameter = DEFAULT_LAYOUT
    device: str = "auto"
    """Where the networks train: auto, cpu, cuda or cuda:N."""
    address: str | None = None
    """A Ray cluster to join. Default: a private Ray on this machine."""
    resume: bool = False
    """Continue an interrupted run."""

    def to_kwargs(self) -> dict[str, Any]:
        kwargs = {name: value for name, value in vars(self).items() if name != "set"}
        return kwargs | {"settings": dict(map(_parse_override, self.set))}


def demo(*, out: OptionalOutputPath = None, resume: bool = False, overwrite: bool = False) -> None:
    """Train for about a minute on a packaged graph of cities and countries, and ask it for facts it lacks.

    Args:
        out: Save the model in this directory.
        resume: As for train.
        overwrite: As for train.
    """
    from kgrl.data import DEMO

    model = _train_with_progress(DEMO, out, settings=DEMO_SETTINGS, resume=resume, overwrite=overwrite)
    dataset = model.dataset
    print_line("\nThe graph (from GeoNames, CC BY 4.0) was not given the answers to these queries:\n")
    for head, relation, tail in dataset.test:
        answers = model.ask(dataset.entities.ids[head], dataset.relations.ids[relation], top=1)
        stdout_console.print(render_answers(answers, dataset))
        if [answer.entity for answer in answers.answers] != [dataset.entities.ids[tail]]:
            print_line(f"  That is a miss: the answer left out is {dataset.entities.names[tail]}.", "yellow")
        stdout_console.print()
    print_line("Now your own graph:  kgrl train facts.csv -o my-model")


def train(
    *data: Path,
    out: OutputPath,
    options: TrainingOptions | None = None,
    runners: int | None = None,
    overwrite: bool = False,
) -> None:
    """Train a model on a graph.

    Args:
        data: Files of facts and entities; a directory; a data set name, such as wn18rr; or a model to warm start from.
        out: Where to save the model.
        runners: Processes that sample for each learner. Default: by the free CPUs and the graph; none on two cores.
        overwrite: Replace an existing model or unfinished run.
    """
    kwargs = (options or TrainingOptions()).to_kwargs()
    model = _train_with_progress(data, out, runners=runners, overwrite=overwrite, **kwargs)
    dataset = model.dataset
    targets = model.predictor.targets
    head, relation, _ = targets.select_facts(dataset.train)[0]
    query = dataset.entities.display_names[head], dataset.relations.display_names[relation]
    ask_command = shlex.join(["kgrl", "ask", str(out), *query, "--known"])
    suggest_command = shlex.join(["kgrl", "suggest", str(out), "-o", "review.html"])
    print_line(f"Saved to {out}, with its learning curve in {out / 'training'}. Try:")
    print_line(f"  {suggest_command}\n  {ask_command}")
    if len(targets.select_facts(dataset.test)):
        target_options = [f"--target={relation_id}" for relation_id in model.recipe.target_relations]
        command = shlex.join(["kgrl", "evaluate", str(out), *target_options])
        print_line(f"The scores above count test facts as wrong answers. For the test split's own:\n  {command}")


def compile_kernels() -> None:
    """Compile the CPU kernels now, so that no later command has to."""
    from kgrl import kernels
    from kgrl.directories import is_temporary

    if is_temporary(kernels.get_cache_directory()):
        raise KgrlError("The installation and HOME are read-only. Set NUMBA_CACHE_DIR to a writable directory.")
    if not kernels.is_cache_complete():
        from kgrl.trainers import compilation

        compilation.compile_kernels()
    print_line(f"The kernels are compiled, in {kernels.get_cache_directory()}.")


def _train_with_progress(data: Any, output_directory: Path | None, **kwargs: Any) -> Model:
    from kgrl.data.inductive import TRAINING_GRAPH_FILE

    start_time = time.monotonic()
    with ProgressBar(stderr_console) as progress_bar:

        def show_progress(progress: Progress) -> None:
            score = "" if progress.valid_mrr is None else f", policy validation MRR {progress.valid_mrr:.3f}"
            progress_bar.update(progress.done, _PHASE_DESCRIPTIONS[progress.phase] + score, progress.seconds_left)

        model = kgrl.train(data, output_directory, on_progress=show_progress, **kwargs)
    graph = model.graph
    duration = format_duration(time.monotonic() - start_time)
    sizes = (
        f"{graph.num_edges // 2:,} facts, {graph.num_entities:,} entities and "
        f"{graph.num_directed_relations // 2:,} relations"
    )
    if summary := model.bundle.training_files.get(TRAINING_GRAPH_FILE):
        fact_count = json.loads(summary)["facts"]
        print_line(f"Trained on {fact_count:,} facts in {duration}, to answer on an inference graph of {sizes}.")
    else:
        print_line(f"Trained on {sizes} in {duration}.")
    _print_scores(model)
    return model


def _print_scores(model: Model) -> None:
    if relations := model.predictor.targets.relations:
        names = ", ".join(model.dataset.relations.display_names[relation] for relation in relations)
        scope = "" if model.recipe.hold_out == "facts" else f", for {model.recipe.hold_out} with no such fact"
        print_line(f"The scores and the calibration are those of {names}{scope}. Other confidences are not calibrated.")
    if model.bundle.held_out:
        stdout_console.print(render_sections([build_summary_section(model.bundle.held_out)]))
        print_line(format_completeness(model.completeness))
    else:
        print_line("The graph is too small to hold facts out, so it has no scores.")
    if not model.predictor.head.calibrator.is_fitted:
        print_line("It has too few held-out facts to calibrate on, so its confidences are a guess.", "yellow")


def _parse_override(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. The value is parsed as TOML, or kept as a string if that fails."""
    key, separator, value = (token.strip() for token in text.partition("="))
    if not separator:
        raise KgrlError(f'--set takes KEY=VALUE, not "{text}".')
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
