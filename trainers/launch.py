"""The start of `kgrl train`. It imports torch only once Ray's processes are importing it too."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from kgrl.budget import Budget
from kgrl.data import Dataset
from kgrl.devices import LOCAL_ADDRESSES
from kgrl.recipe import Recipe
from kgrl.trainers.inductive import adapt_recipe
from kgrl.trainers.reservation import Reservation
from kgrl.trainers.resources import ResourceRequest
from kgrl.trainers.session import ray_session

if TYPE_CHECKING:
    from kgrl.model import Model
    from kgrl.serialization import ModelBundle
    from kgrl.trainers.progress import Progress


def count_learners(recipe: Recipe) -> int:
    """Return how many stages can train at once: KGE and then the policy, the GNN, and the two text models."""
    return 1 + (recipe.judge and recipe.surveyor_updates != 0) + 2 * recipe.text


def train_model(
    dataset: Dataset,
    recipe: Recipe,
    initial_bundle: ModelBundle | None,
    output_directory: Path | None,
    request: ResourceRequest,
    budget: Budget,
    *,
    minutes: float | None,
    resume: bool,
    overwrite: bool,
    reading_seconds: float,
    on_progress: Callable[[Progress], None],
) -> Model:
    """Train a model and save it in `output_directory`. The first `reading_seconds` of `budget` went to `dataset`."""
    recipe = adapt_recipe(recipe, dataset)
    fact_count = len((dataset.training_dataset or dataset).train)
    with ExitStack() as stack:
        starts_ray = request.address in LOCAL_ADDRESSES and not ray.is_initialized()
        stack.enter_context(ray_session(request.address))
        reservation = Reservation(request, count_learners(recipe), fact_count, is_single_use=starts_ray)
        stack.callback(reservation.close)
        if starts_ray:  # Any other Ray may make the run wait, so there the output directory is checked first.
            reservation.acquire_resources()

        from kgrl.trainers.run_state import RunState
        from kgrl.trainers.training_run import run_pipeline
        from kgrl.trainers.warm_start import WarmStart

        directory = output_directory or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kgrl-")), "model")
        warm_start = WarmStart.from_bundle(initial_bundle) if initial_bundle else None
        run = RunState(directory, dataset, recipe, minutes, overwrite, warm_start)
        stack.enter_context(run.acquire_directory(resume, keep_on_failure=output_directory is not None))
        if run.finished_model:
            return run.finished_model
        if not starts_ray:
            reservation.acquire_resources()
        return run_pipeline(run, reservation, budget, reading_seconds, on_progress)
