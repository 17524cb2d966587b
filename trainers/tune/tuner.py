"""`kgrl tune`: the pipeline's stages, with a search over the settings in place of the stages that they affect."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kgrl import serialization
from kgrl.atomic_io import LOCK_NAME
from kgrl.budget import Budget, Stopwatch
from kgrl.data import Dataset
from kgrl.errors import KgrlError
from kgrl.fewshot.reptile import MAX_RARE_FACTS, MIN_RARE_FACTS, MIN_RARE_RELATIONS
from kgrl.model import Model
from kgrl.recipe import ResolvedRecipe
from kgrl.report.data_report import build_data_report
from kgrl.report.data_report_tables import log_data_report
from kgrl.tabular import ResultList
from kgrl.trainers.auto_config import Hardware
from kgrl.trainers.checkpoint import CheckpointStore, lock_checkpoints
from kgrl.trainers.compilation import compile_cluster_kernels, compile_kernels
from kgrl.trainers.cycde.schedule import get_default_query_count
from kgrl.trainers.metrics import MetricsLogger
from kgrl.trainers.pipeline import Pipeline, list_base_model_stages, list_stages
from kgrl.trainers.placement import (
    MIN_GPU_FRACTION,
    REPORT_INTERVAL_SECONDS,
    NodeResources,
    wait_for_free_nodes,
    wait_for_resources,
)
from kgrl.trainers.policy_stage import build_policy_output
from kgrl.trainers.reservation import Reservation, reserve_resources
from kgrl.trainers.resources import ResourceRequest
from kgrl.trainers.session import ray_session
from kgrl.trainers.stage import StageContext
from kgrl.trainers.stage_runner import StageObserver
from kgrl.trainers.time_allocation import estimate_exit_seconds
from kgrl.trainers.training_data import TrainingData
from kgrl.trainers.tune.experiment import TEXT_STAGES, TrialCoordinator, run_experiment
from kgrl.trainers.tune.plan import (
    BACKGROUND_FRACTION,
    STAGE_TIME_SCALE,
    SearchPlan,
    TrialBudget,
    TrialResources,
    measure_validation_seconds,
    plan_background_cpus,
    plan_resources,
    plan_trial_budget,
    select_trial_device,
    sum_final_time_fractions,
)
from kgrl.trainers.tune.results import Tuned, rank_trials, write_reports
from kgrl.trainers.tune.search_space import PBT_SETTINGS, SearchSpace
from kgrl.trainers.tune.shared_outputs import SharedOutputs, fetch_outputs
from kgrl.trainers.tune.trial import SearchTrial, Trial, list_trial_checkpoints

log = logging.getLogger(__name__)

MIN_HELD_OUT_FACTS = 40
"""A quarter of the held-out facts are used to compare trials."""
SHORT_TRIAL_FRACTION = 0.1
"""A warning is logged if the best trial had time for less than this fraction of the default query count."""
CHECKPOINT_NAME = "search"
"""The checkpoint with the hardware and the trial budget, which stay fixed so that all trials are comparable."""


@dataclass(frozen=True)
class SearchRequest:
    space: SearchSpace
    resources: ResourceRequest
    trial_count: int = 12
    scheduler: str = "asha"
    concurrency: int | None = None
    on_trial: Callable[[Trial], None] = lambda _: None
    callbacks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if ":" in self.resources.device:
            raise KgrlError("A search uses every GPU. Pass --device cuda, and select them with CUDA_VISIBLE_DEVICES.")
        if self.trial_count < 1:
            raise KgrlError(f"--trials must be at least 1, not {self.trial_count}.")
        if self.concurrency is not None and self.concurrency < 1:
            raise KgrlError(f"--concurrency must be at least 1, not {self.concurrency}.")
        if self.scheduler not in ("asha", "pbt"):
            raise KgrlError(f'No scheduler "{self.scheduler}". Use asha or pbt.')
        if self.scheduler == "pbt" and not self.space.get_mutations():
            raise KgrlError(f"PBT changes {', '.join(PBT_SETTINGS)}, and the space has none of them. Use asha.")
        if self.scheduler == "pbt" and len(self.space.get_rungs()) < 2:
            raise KgrlError(
                "PBT needs an epoch before the last at which every cycle_length ends a cycle. Raise epochs."
            )


def run_search(
    directory: Path, dataset: Dataset, request: SearchRequest, budget: Budget, resume: bool, reading_seconds: float = 0
) -> Tuned:
    """Run trials until `directory` has `request.trial_count` or `budget` expires, and build the best one's model.

    The first `reading_seconds` of `budget` went to reading `dataset`.
    """
    with open_search(directory, dataset, request, resume) as checkpoints, ExitStack() as ray_stack:
        excluded_seconds = compile_kernels()
        pipeline = Pipeline(dataset, recipe=request.space.base)
        log_data_report(build_data_report(dataset, pipeline.data.final_data.split))
        _check_validation_data(pipeline.data, request.space)
        ray_stack.enter_context(ray_session(request.resources.address))
        stopwatch = Stopwatch()
        device = request.resources.select_device()
        gpus = 0 if device == "cpu" else MIN_GPU_FRACTION
        minimum_bundles = TrialResources(device, 1, request.resources.runners or 0, gpus).bundles
        wait_for_resources(minimum_bundles)
        compile_cluster_kernels()
        nodes = wait_for_free_nodes(minimum_bundles)  # Another job may have taken the resources meanwhile.
        excluded_seconds += stopwatch.elapsed_seconds
        setup_seconds = budget.elapsed_seconds - excluded_seconds - reading_seconds
        budget = budget.extend_deadline(excluded_seconds)
        search_budget = budget.reserve_seconds(estimate_exit_seconds(setup_seconds) if budget.has_deadline else 0)
        tuned = Search(request, pipeline, checkpoints, nodes, device, search_budget, setup_seconds).tune_model()
    if overrun := budget.overrun_seconds:
        log.warning(f"The search went {overrun:.0f} s over --minutes, to finish one trial. Raise --minutes.")
    return tuned


class Search:
    """Fits the base models that no searched setting changes, runs the trials, and completes the best one's model."""

    def __init__(
        self,
        request: SearchRequest,
        pipeline: Pipeline,
        checkpoints: CheckpointStore,
        nodes: list[NodeResources],
        device: str,
        budget: Budget,
        startup_seconds: float,
    ) -> None:
        """`startup_seconds` is the time that a new process takes to import kgrl and connect to Ray."""
        self.request = request
        self.pipeline = pipeline
        self.checkpoints = checkpoints
        self.budget = budget
        self.startup_seconds = startup_seconds
        self.shared_outputs = SharedOutputs(checkpoints)
        space = request.space
        enabled_stages = [spec.name for spec in list_stages() if spec.is_enabled(space.base, pipeline.data)]
        fixed_stages = set(list_base_model_stages()).intersection(enabled_stages).difference(space.varied_stages)
        self.cpu_count = sum(node.cpus for node in nodes)
        self.stage_request = replace(request.resources, runners=None, device=device)
        if device == "cuda" and request.resources.device == "auto":
            device = select_trial_device(nodes, pipeline.data.graph.num_edges)
        plan_arguments = nodes, device, request.trial_count, request.concurrency, request.resources.runners
        resources = plan_resources(*plan_arguments)
        independent_stages = fixed_stages.difference(space.scored_stages, space.policy_inputs)
        self.background_cpus = plan_background_cpus(self.cpu_count, resources) if independent_stages else 0
        self.background_stages = independent_stages if self.background_cpus else set()
        self.foreground_stages = fixed_stages - self.background_stages
        if self.background_cpus:
            resources = plan_resources(*plan_arguments, has_background_work=True)
        self.plan = SearchPlan(space, request.scheduler, request.trial_count, resources)
        _, self.metadata = checkpoints.load_state(CHECKPOINT_NAME) or ({}, {})
        pipeline.hardware = Hardware(*self.metadata.get("hardware", (device, len(resources.bundles))))
        self.refitted_stages = []
        """The best trial's base models that had a fraction of their time, and on which its policy does not depend."""
        if budget.has_deadline and resources.concurrency < request.trial_count:
            self.refitted_stages = [name for name in space.trial_stages if name not in space.policy_inputs]

    def tune_model(self) -> Tuned:
        request = self.request
        space = request.space
        fits_base_models = bool(self.refitted_stages) or space.varied_stages != space.trial_stages
        budget = self.budget.take_fraction(1 - sum_final_time_fractions(space, self.pipeline.data, fits_base_models))
        self._save_metadata(hardware=self.pipeline.hardware)
        with self._fit_fixed_stages(budget) as (context, background_fit):
            self.plan = self.plan._replace(trial_budget=self._get_trial_budget(context, budget))
            self._save_metadata(
                trial_budget=self.plan.trial_budget, recipe=self.pipeline.resolve_recipe(space.base).model_dump()
            )
            coordinator = TrialCoordinator(self.plan, self.pipeline, self.shared_outputs, budget, request.on_trial)
            background_fit.add_done_callback(coordinator.stop_after_failure)
            device, concurrency, runner_count, _ = self.plan.resources
            log.info(f"Running trials on {device}, {concurrency} at a time, with {runner_count} runners each.")
            result_grid = run_experiment(self.checkpoints.directory, coordinator, request.callbacks)
            background_fit.result()
        ranked_trials = rank_trials(coordinator.trials)
        trials = [trial.to_record() for trial in ranked_trials]
        if trials[0].status != "finished":
            raise KgrlError(f"No trial finished. {next((trial.error for trial in trials if trial.error), '')}")
        if len(trials) < request.trial_count:
            log.warning(f"Time ran out after {len(trials)} of {request.trial_count} trials. --resume runs the rest.")
        write_reports(self.checkpoints.directory, space, trials)
        model = self._build_model(ranked_trials[0], coordinator.resolve_recipe(ranked_trials[0]))
        model.save(self.checkpoints.directory / "best", overwrite=True)
        return Tuned(model, ResultList(trials), result_grid)

    def _save_metadata(self, **values: Any) -> None:
        self.metadata |= values
        self.checkpoints.save_state(CHECKPOINT_NAME, {}, self.metadata)

    def _create_observer(self) -> StageObserver:
        return MetricsLogger(None, self.checkpoints.directory.name).publish_event

    def _reserve_resources(self, learner_count: int, **limits: Any) -> AbstractContextManager[Reservation]:
        time.sleep(REPORT_INTERVAL_SECONDS)  # Until then, the resources that the trials have freed seem to be in use.
        fact_count = len(self.pipeline.data.dataset.train)
        return reserve_resources(replace(self.stage_request, **limits), max(learner_count, 1), fact_count)

    @contextmanager
    def _fit_fixed_stages(self, background_budget: Budget) -> Iterator[tuple[StageContext, Future]]:
        """Fit `foreground_stages`. `background_stages` continue in a thread, and free their resources when they end."""
        base = self.request.space.base
        budget = self.budget.take_fraction(STAGE_TIME_SCALE * base.get_base_model_time_fraction())

        def fit_stages(pipeline: Pipeline, names: Iterable[str], **options: Any) -> StageContext:
            context = pipeline.run_stages(
                base, names, checkpoints=self.checkpoints, observer=self._create_observer(), **options
            )
            self.shared_outputs.add_outputs(pipeline.resolve_recipe(base), context.outputs)
            return context

        with ThreadPoolExecutor(1) as executor, ExitStack() as stack:
            background_stack = stack.enter_context(ExitStack())
            background_reservation = None
            if self.background_stages:
                limits = {"max_cpus": self.background_cpus, "max_gpus": self.plan.resources.gpus or BACKGROUND_FRACTION}
                manager = self._reserve_resources(len(self.background_stages), **limits)
                background_reservation = background_stack.enter_context(manager)
                stack.callback(background_reservation.cancel)
            with self._reserve_resources(len(self.foreground_stages)) as reservation:
                context = fit_stages(self.pipeline, [*TEXT_STAGES, "rules"], reservation=reservation)
                background_fit = executor.submit(
                    fit_stages,
                    self.pipeline.fork("cpu"),
                    self.background_stages,
                    budget=background_budget,
                    outputs=context.outputs,
                    reservation=background_reservation,
                )
                release_stack = background_stack.pop_all()
                background_fit.add_done_callback(lambda _: release_stack.close())
                fit_stages(self.pipeline, self.foreground_stages, budget=budget, reservation=reservation)
            yield context, background_fit

    def _get_trial_budget(self, context: StageContext, budget: Budget) -> TrialBudget:
        if list_trial_checkpoints(self.checkpoints.directory):
            return TrialBudget(*self.metadata["trial_budget"])
        if not budget.has_deadline:
            return TrialBudget()
        space = self.request.space
        validation_seconds = measure_validation_seconds(self.plan, context.build_policy_inputs())
        startup_count = len(space.get_rungs()) if self.plan.scheduler == "pbt" else 1  # Tune stops paused workers.
        seconds = budget.remaining_seconds - startup_count * self.startup_seconds
        fact_count = len(context.data.validation_splits.trials)
        return plan_trial_budget(
            self.plan, self.cpu_count - self.background_cpus, seconds, validation_seconds, fact_count
        )

    def _build_model(self, trial: SearchTrial, recipe: ResolvedRecipe) -> Model:
        """Run the stages of `recipe` that neither `trial` nor the search has run."""
        references = self.shared_outputs.find_outputs(recipe)
        outputs = fetch_outputs({name: references[name] for name in references.keys() - self.refitted_stages})
        if history := trial.progress.history:
            outputs["policy"] = build_policy_output(recipe, trial.load_policy_state()["best"], history)
            query_count = recipe.questions_per_update * sum(metrics["updates"] for metrics in history)
            data = self.pipeline.data
            fraction = query_count / get_default_query_count(data.graph, data.edge_masking.edge_mixture)
            if self.plan.trial_budget.policy_seconds is not None and fraction < SHORT_TRIAL_FRACTION:
                log.warning(
                    f"The best trial had time for {fraction:.1%} of the default training, so its model may be worse "
                    "than one from `kgrl train`. Use more --minutes, or fewer --trials."
                )
        with self._reserve_resources(len(self.request.space.varied_stages)) as reservation:
            context = self.pipeline.run_stages(
                recipe,
                budget=self.budget,
                observer=self._create_observer(),
                outputs=outputs,
                after_search=True,
                reservation=reservation,
            )
        return Model(context.build_bundle())


@contextmanager
def open_search(directory: Path, dataset: Dataset, request: SearchRequest, resume: bool) -> Iterator[CheckpointStore]:
    """Lock `directory`, check that the search may start or resume there, and yield its checkpoints."""
    ranges = {f"the range of {name}": repr(distribution) for name, distribution in request.space.ranges.items()}
    settings = request.space.base.model_dump() | ranges | {"--scheduler": request.scheduler}
    with lock_checkpoints(directory, dataset, settings) as checkpoints:
        if checkpoints.list_files():
            if not resume:
                raise KgrlError(f"{directory} already holds a search. Add --resume, or choose another directory.")
            checkpoints.check_resumable()
            serialization.check_output_directory(directory / "best", overwrite=True)
        elif any(file.name != LOCK_NAME for file in directory.iterdir()):
            raise KgrlError(f"{directory} is not empty and holds no search. Choose another directory.")
        try:
            yield checkpoints
        except BaseException as error:
            if checkpoints.list_files():
                error.add_note(f"The search is kept in {directory}. Add --resume to continue.")
            raise


def _check_validation_data(data: TrainingData, space: SearchSpace) -> None:
    if (held_out_count := len(data.split.held_out)) < MIN_HELD_OUT_FACTS:
        raise KgrlError(
            f"This graph is too small to tune: {held_out_count} facts can be held out, and comparing trials takes "
            f"{MIN_HELD_OUT_FACTS}. Use `kgrl train` with its defaults."
        )
    if "meta_learner" in space.scored_stages and not data.meta_validation_D.any():
        raise KgrlError(
            f"Tuning the meta-learner needs a graph with {MIN_RARE_RELATIONS} relations of {MIN_RARE_FACTS} to "
            f"{MAX_RARE_FACTS - 1} facts."
        )
