"""Runs the Ray Tune experiment, with the callback that assigns trials to workers and saves their checkpoints."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray import tune

from kgrl.base_models import registry
from kgrl.budget import Budget
from kgrl.errors import KgrlError
from kgrl.process_environment import override_environment
from kgrl.recipe import ResolvedRecipe
from kgrl.trainers.metrics import extract_scalars, publish_gauges, publish_progress
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.placement import TIMEOUT_VARIABLE, start_timeout
from kgrl.trainers.transfer import Payload
from kgrl.trainers.tune.plan import SearchPlan
from kgrl.trainers.tune.schedulers import ResumableASHA, SynchronousPBT, TrialGenerator
from kgrl.trainers.tune.shared_outputs import SharedOutputs, fetch_outputs
from kgrl.trainers.tune.trainable import TrialAssignment, TrialWorker
from kgrl.trainers.tune.trial import EXPERIMENT_NAME, SearchTrial, Trial

TEXT_STAGES = ("relation_text", "text_features")
"""These run in the driver if a trial changes their settings, because only it may have the text model's files."""


class TrialCoordinator(tune.Callback, tune.Stopper):
    """Connects the trials' checkpoints to the workers, and stops the experiment at the deadline or after an error."""

    def __init__(
        self,
        plan: SearchPlan,
        pipeline: Pipeline,
        shared_outputs: SharedOutputs,
        budget: Budget,
        on_trial: Callable[[Trial], None],
    ) -> None:
        self.plan = plan
        self.pipeline = pipeline
        self.shared_outputs = shared_outputs
        self.budget = budget
        self.on_trial = on_trial
        self.trials: list[SearchTrial] = []
        self.error: BaseException | None = None
        """Stops the experiment, and is then raised. Tune would lose its last logs, and wrap it in a traceback."""
        self._resource_timeout = start_timeout()
        self._pipeline_references: dict[str, ray.ObjectRef] = {}

    def __getstate__(self) -> dict:
        """Pickle nothing into Tune's experiment state."""
        return {}

    def __call__(self, trial_id: str, result: dict) -> bool:
        """Never stop a single trial, since the scheduler does that."""
        return False

    def stop_all(self) -> bool:
        """Stop after the deadline only once a trial has finished, so that the search yields a model."""
        has_model = any(trial.outcome == "finished" for trial in self.trials)
        return self.error is not None or (self.budget.is_expired and has_model)

    def stop_after_failure(self, future: Future) -> None:
        self.error = self.error or future.exception()

    def resolve_recipe(self, trial: SearchTrial) -> ResolvedRecipe:
        schedule = {"pbt_schedule": trial.progress.pbt_schedule} if trial.progress.pbt_schedule else {}
        return self.pipeline.resolve_recipe(self.plan.space.base.with_overrides(trial.config | schedule))

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        self.trials = trials
        if any(trial.status == trial.RUNNING for trial in trials):
            self._resource_timeout = start_timeout()
        elif self._resource_timeout.is_expired:
            self.error = KgrlError(
                f"Timed out waiting for a trial's resources. Add a node, or raise {TIMEOUT_VARIABLE}."
            )

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        actor = trial.temporary_state.ray_actor
        # Tune reuses actors and names no task. This makes the dashboard list the iterations under the trial's name.
        actor.train = actor.__getattr__("train").options(name=str(trial))
        assign_trial = actor.assign_trial.options(name="start a trial")
        try:
            recipe = self.resolve_recipe(trial)
            outputs = fetch_outputs(self.shared_outputs.find_outputs(recipe), TEXT_STAGES)
            context = self.pipeline.run_stages(recipe, TEXT_STAGES, outputs=outputs)
        except KgrlError as error:
            assign_trial.remote(None, error)
            return
        self.shared_outputs.add_outputs(recipe, context.outputs)
        if recipe.text_model not in self._pipeline_references:  # The pipeline has the pinned revisions.
            worker_pipeline = self.pipeline.fork(self.plan.resources.device)
            self._pipeline_references[recipe.text_model] = ray.put(Payload(worker_pipeline))
        references = self.shared_outputs.find_outputs(recipe)
        state = trial.load_policy_state()
        assignment = TrialAssignment(self.plan, recipe, references, trial.progress, state, registry.BASE_MODELS)
        assign_trial.remote(self._pipeline_references[recipe.text_model], Payload(assignment))

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict, **_: Any) -> None:
        if result["epoch"]:
            publish_gauges(str(trial), extract_scalars("policy", result))
            epoch_count = trial.config.get("epochs", self.plan.space.base.epochs)
            publish_progress(str(trial), {"policy": 1 - result["epoch"] / epoch_count})
        if "checkpoint" not in result:
            return
        trial.progress, policy_state, new_outputs = result.pop("checkpoint")
        if result["done"]:
            is_complete = len(trial.progress.scores) == len(self.plan.space.get_rungs())
            trial.outcome = "finished" if is_complete else "stopped early"
            policy_state = {"best": policy_state.get("best", {})}
        with self._store_error():
            if new_outputs:
                self.shared_outputs.add_outputs(self.resolve_recipe(trial), new_outputs, save=True)
            trial.save_checkpoint(policy_state, result)
            if trial.outcome:
                self.on_trial(trial.to_record())

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        trial.outcome = "failed"
        with self._store_error():
            trial.save_checkpoint({})
            self.on_trial(trial.to_record())

    @contextmanager
    def _store_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = error


def run_experiment(directory: Path, coordinator: TrialCoordinator, callbacks: Sequence[Any]) -> tune.ResultGrid:
    """Run the trials of `coordinator.plan` that have not ended in `directory`, and return the results of all."""
    plan = coordinator.plan
    rung_count = len(plan.space.get_rungs())
    initial_point = plan.space.get_initial_point(coordinator.pipeline.resolve_recipe(plan.space.base))
    environment = {
        "TUNE_MAX_PENDING_TRIALS_PG": str(plan.resources.concurrency),
        "RAY_AIR_NEW_OUTPUT": "0",  # The new reporter prints even with `verbose=0`.
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
    }
    with override_environment(environment), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Tune leaves its own handler installed.
            stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        analysis = tune.run(  # `Tuner` would pickle the user's callbacks into `directory`.
            TrialWorker,
            name=EXPERIMENT_NAME,
            storage_path=str(directory.resolve()),
            metric="score",
            mode="max",
            search_alg=TrialGenerator(directory, plan, initial_point),
            scheduler=SynchronousPBT(plan, coordinator.budget)
            if plan.scheduler == "pbt"
            else ResumableASHA(rung_count),
            callbacks=[coordinator, *callbacks],
            stop=coordinator,
            reuse_actors=True,
            raise_on_failed_trial=False,
            verbose=0,
        )
    if coordinator.error:
        raise coordinator.error
    ended_count = sum(trial.outcome is not None for trial in coordinator.trials)
    if ended_count < max(plan.trial_count, len(coordinator.trials)) and not coordinator.stop_all():
        raise KeyboardInterrupt  # Tune catches Ctrl-C to stop its actors, and then returns normally.
    return tune.ResultGrid(analysis)
