"""The progress of a training run, as `kgrl.train` reports it to `on_progress`."""

from statistics import fmean
from typing import NamedTuple

from kgrl.budget import Budget
from kgrl.recipe import Recipe
from kgrl.trainers.cycde.schedule import build_schedule
from kgrl.trainers.pipeline import BASE_MODEL_GROUP, list_base_model_stages
from kgrl.trainers.stage_runner import StageEvent


class Progress(NamedTuple):
    epoch: int
    """The number of completed policy epochs."""
    epochs: int
    phase: str
    """The stage: "text", "embedding" (supervised base models), "seq2seq" or "rl" (policy), or "judge" (reranker)."""
    valid_mrr: float | None
    """The policy's latest validation MRR."""
    seconds_left: float | None
    done: float
    """The approximate fraction of the whole run that is complete."""


def build_progress(event: StageEvent, recipe: Recipe, budget: Budget) -> Progress | None:
    """Return the progress at `event`, or None for an event that is not reported. `budget` is the whole run's."""
    history = event.histories.get("policy", [])
    seconds_left = budget.remaining_seconds if budget.has_deadline else None
    is_base_model = event.spec.group == BASE_MODEL_GROUP
    if event.spec.name == "text_features" and event.is_start:
        phase = "text"
    elif event.spec.name != "policy" and (event.is_start or not is_base_model):
        return None
    elif len(history) >= recipe.epochs:
        phase = "embedding" if any(map(event.remaining_by_stage.get, list_base_model_stages())) else "judge"
    elif history or not is_base_model:  # The GNN may still train beside the policy.
        phase = build_schedule(recipe)[len(history)].phase
    else:
        phase = "embedding"
    if seconds_left is None and (durations := [metrics["seconds"] for metrics in history[1:][-recipe.cycle_length :]]):
        seconds_left = fmean(durations) * recipe.epochs * event.remaining_fraction / event.time_fractions["policy"]
    valid_mrr = next((metrics["valid_mrr"] for metrics in reversed(history) if "valid_mrr" in metrics), None)
    return Progress(len(history), recipe.epochs, phase, valid_mrr, seconds_left, max(1 - event.remaining_fraction, 0))
