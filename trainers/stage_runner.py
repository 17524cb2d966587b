"""Runs stages side by side, interval by interval, with their budgets, checkpoints and events."""

import logging
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from kgrl.base_models import registry
from kgrl.budget import Budget, Stopwatch
from kgrl.trainers.checkpoint import CheckpointStore
from kgrl.trainers.reservation import LearnerLostError, Reservation
from kgrl.trainers.resources import MAX_LEARNER_THREADS
from kgrl.trainers.stage import History, StageContext, StageSpec, StageState
from kgrl.trainers.stage_graph import StageGraph
from kgrl.trainers.stage_host import InProcessLearner, ProcessSetup, StageReport
from kgrl.trainers.time_allocation import TimeAllocator
from kgrl.trainers.worker_pool import WorkerPool

log = logging.getLogger(__name__)


class StageEvent(NamedTuple):
    spec: StageSpec
    is_start: bool
    """True before the stage's first interval, and False after each interval and its checkpoint."""
    histories: dict[str, History]
    """The metrics of every stage so far."""
    remaining_by_stage: dict[str, float]
    """The fraction of each stage's intervals that have yet to run."""
    remaining_fraction: float
    """The fraction of the run that is still to be done."""
    time_fractions: dict[str, float]
    """Each stage's fraction of the run, on its learner."""


StageObserver = Callable[[StageEvent], None]
_TaskArguments = tuple[Any, ...]
"""The name of a task, a method of `StageHost`, and its arguments."""


@dataclass
class StageRunner:
    context: StageContext
    """The run's context, whose `outputs` this fills."""
    enabled_specs: Sequence[StageSpec]
    budget: Budget
    reservation: Reservation | None = None
    """Without one, the stages run in turn in this process."""
    checkpoints: CheckpointStore | None = None
    observer: StageObserver | None = None
    initial_seconds: float = 0
    """The time that the run had used before `stopwatch` started, including the time before it was resumed."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def run_stages(self, specs: Sequence[StageSpec]) -> None:
        """Run the remaining intervals of `specs`. After the loss of a learner, each continues from its last one."""
        self._specs = specs
        self._unpublished_reports: list[tuple[StageSpec, bool]] = []
        self._unfinished_specs = list(specs)
        self._states: dict[str, StageState] = {}
        self._histories = {name: output.history for name, output in self.context.outputs.items()}
        self._remaining_by_stage = {spec.name: 1.0 for spec in specs}
        for spec in specs:
            if self.checkpoints and (checkpoint := self.checkpoints.load_state(spec.name)):
                self._states[spec.name], metadata = checkpoint
                self._histories[spec.name] = metadata["history"]
                self._remaining_by_stage[spec.name] = metadata.get("remaining_fraction", 1.0)
        if self.reservation is None:
            learner = InProcessLearner()
            try:
                return self._run_on_learners(learner, 1)
            finally:
                learner.host.close()
        error_messages = set()
        while True:
            try:
                return self._run_on_learners(self.reservation, self.reservation.plan.learner_count)
            except LearnerLostError as error:
                if str(error) in error_messages:  # The task itself may be the cause.
                    raise
                error_messages.add(str(error))
                log.warning(f"{error} Each stage continues from its last interval.")
                self.reservation.restart()

    def _run_on_learners(self, learners: Reservation | InProcessLearner, learner_count: int) -> None:
        self._graph = StageGraph(self.enabled_specs, self._specs, self.context.recipe, learner_count)
        self._allocator = TimeAllocator(self.budget, self._graph)
        self._allocator.remaining_by_stage = self._remaining_by_stage
        data = learners.share_value(self.context.data)
        running_stages: dict[int, Generator[_TaskArguments, Any]] = {}
        while self._unfinished_specs:
            for spec in filter(self._is_ready, self._unfinished_specs):
                learner_index = self._graph.learner_indices[spec.name]
                if learner_index not in running_stages:
                    running_stages[learner_index] = self._generate_tasks(spec, data)
                    learners.submit_task(learner_index, *next(running_stages[learner_index]))
            self._publish_reports()  # Only now, so that no learner waits for a checkpoint to be written.
            learner_index, result = learners.wait_for_result()
            try:
                task = running_stages[learner_index].send(result)
            except StopIteration:
                del running_stages[learner_index]
                needed_indices = {self._graph.learner_indices[spec.name] for spec in self._unfinished_specs}
                if self.reservation and learner_index not in needed_indices:
                    self.reservation.release_learner(learner_index)
            else:
                learners.submit_task(learner_index, *task)
        self._publish_reports()

    def _is_ready(self, spec: StageSpec) -> bool:
        return not any(spec in self._graph.list_successors(other) for other in self._unfinished_specs)

    def _generate_tasks(self, spec: StageSpec, data: Any) -> Generator[_TaskArguments, Any]:
        """Yield the tasks of one stage, and receive their results. `data` stands for `context.data`."""
        name = spec.name
        checkpoint = self._states.get(name, {}), self._histories.get(name, [])
        context = self._build_context(spec, self._graph.ancestors[name])
        report = yield f"{name}: start", "start_stage", spec, context, data, *checkpoint, self._build_setup(spec)
        self._allocator.start_stage()
        self._record_report(spec, report, is_start=True)
        while report.remaining_intervals:
            if probed_specs := list(filter(self._has_inputs, self._allocator.list_unmeasured_stages(spec))):
                self._allocator.required_seconds |= {probed.name: None for probed in probed_specs}  # Only once.
                context = self._build_context(spec, set(self.context.outputs))
                durations = yield f"{name}: time the last stages", "measure_stages", probed_specs, context, data
                self._allocator.required_seconds |= durations
            weights = report.interval_weights if self.context.recipe.adaptive_time else [1] * report.remaining_intervals
            budget = self._allocator.allocate_interval(spec, weights, report.history)
            interval = report.interval_count - report.remaining_intervals + 1
            report = yield f"{name} {interval}/{report.interval_count}", "run_interval", budget
            self._states[name] = report.state
            self._record_report(spec, report, is_start=False)
        self._unfinished_specs.remove(spec)

    def _has_inputs(self, spec: StageSpec) -> bool:
        """Return whether each input of `spec` has an output, if only that of its first intervals."""
        return self._graph.ancestors[spec.name] <= self.context.outputs.keys()

    def _build_context(self, spec: StageSpec, input_names: set[str]) -> StageContext:
        """Return the context of `spec`, without the data. Its recipe has the step counts of the finished inputs."""
        outputs = self.context.outputs
        inputs = {other.name: outputs[other.name] for other in self.enabled_specs if other.name in input_names}
        recipe = self.context.recipe
        for name, output in inputs.items():
            if not self._remaining_by_stage.get(name):
                recipe = recipe.with_overrides(output.settings)
        context = replace(self.context, recipe=recipe, data=None, outputs=inputs)  # type: ignore[arg-type]
        if self.reservation is None:
            return context
        plan = self.reservation.plan
        rank, learner_count = self._graph.get_concurrent_rank(spec)
        actors = self.reservation.pool_workers
        start, stop = (math.ceil(len(actors) * index / learner_count) for index in (rank, rank + 1))
        workers = WorkerPool(actors[start:stop])
        return replace(context, device=plan.device, workers=workers, runner_count=plan.runner_count)

    def _build_setup(self, spec: StageSpec) -> ProcessSetup | None:
        if self.reservation is None:
            return None
        rank, learner_count = self._graph.get_concurrent_rank(spec)
        thread_count = min(max((self.reservation.plan.learner_cpus + rank) // learner_count, 1), MAX_LEARNER_THREADS)
        directory = Path(self.context.text_source)
        paths = directory.iterdir() if spec.loads_text_model and directory.is_absolute() and directory.is_dir() else []
        files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        return ProcessSetup(thread_count, registry.BASE_MODELS, files)

    def _record_report(self, spec: StageSpec, report: StageReport, is_start: bool) -> None:
        self._unpublished_reports.append((spec, is_start))
        history = self._histories.get(spec.name, [])
        if new_metrics := report.history[len(history) :]:
            elapsed_seconds = self.initial_seconds + self.stopwatch.elapsed_seconds
            history = [*history, *new_metrics[:-1], new_metrics[-1] | {"elapsed": elapsed_seconds}]
        self._histories[spec.name] = history
        self._remaining_by_stage[spec.name] = report.remaining_intervals / report.interval_count
        if report.output:
            self.context.outputs[spec.name] = replace(report.output, history=history)

    def _publish_reports(self) -> None:
        """Write the checkpoint of each recorded report, and notify the observer."""
        while self._unpublished_reports:
            spec, is_start = self._unpublished_reports.pop(0)
            stopwatch = Stopwatch()
            if not is_start:
                self._save_checkpoint(spec)
            if spec not in self._unfinished_specs:
                self._states.pop(spec.name, None)
            if self.observer:
                event = StageEvent(
                    spec,
                    is_start,
                    dict(self._histories),
                    dict(self._remaining_by_stage),
                    self._allocator.remaining_fraction,
                    self._graph.time_fractions,
                )
                self.observer(event)
            self._allocator.checkpoint_seconds[spec.name] = stopwatch.elapsed_seconds

    def _save_checkpoint(self, spec: StageSpec) -> None:
        if self.checkpoints and spec.is_checkpointed:
            history = self._histories[spec.name]
            metadata = {
                "history": history,
                "elapsed": history[-1]["elapsed"],
                "remaining_fraction": self._remaining_by_stage[spec.name],
                "recipe": self.context.recipe.model_dump(),
            }
            self.checkpoints.save_state(spec.name, self._states[spec.name], metadata)
