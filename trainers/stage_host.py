"""Runs one stage at a time, in a learner's process or in the caller's."""

import gc
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kgrl.base_models import registry
from kgrl.base_models.protocol import BaseModel
from kgrl.budget import Budget
from kgrl.errors import KgrlError
from kgrl.trainers.stage import History, Stage, StageContext, StageOutput, StageSpec, StageState
from kgrl.trainers.training_data import TrainingData


class StageReport(NamedTuple):
    """A stage between two intervals."""

    interval_weights: list[float]
    """One for each remaining interval."""
    interval_count: int
    history: History
    state: StageState
    """Empty before the stage has run an interval in this host."""
    output: StageOutput | None

    @property
    def remaining_intervals(self) -> int:
        return len(self.interval_weights)


class ProcessSetup(NamedTuple):
    """What a learner's process needs to run a stage as the driver's would."""

    thread_count: int
    base_models: Sequence[type[BaseModel]]
    """The driver's `BASE_MODELS`, which the user's program may have extended."""
    text_model_files: Mapping[str, bytes]
    """By file name, if the stage loads the text model. The learner's node may not have the driver's files."""


class StageHost:
    def __init__(self) -> None:
        self._stage: Any = None
        self._flushes_denormals = False
        self._exit_stack = ExitStack()

    def warm_up(self, device: str, trains_policy: bool) -> None:
        """Do the slow parts of the first stage's start, while the driver still prepares the data."""
        import_module("kgrl.trainers.cycde.algorithm" if trains_policy else "kgrl.trainers.pipeline")
        if device == "cpu" or torch.cuda.is_available():
            torch.optim.SGD([torch.zeros(1, device=device)])  # Creates the CUDA context, and imports torch's compiler.
        if gc.get_freeze_count():  # A reused learner may hold the previous run's reference cycles.
            gc.collect()
        gc.freeze()  # Otherwise the collection before each stage would scan all modules and loaded kernels.

    def start_stage(
        self,
        spec: StageSpec,
        context: StageContext,
        data: TrainingData,
        state: StageState,
        history: History,
        setup: ProcessSetup | None,
    ) -> StageReport:
        """Build the stage on `data`, which `context` lacks, and continue after `history` from `state`."""
        context = replace(context, data=data)
        if setup:
            context = self._set_up_process(setup, context)
        self._flushes_denormals = spec.group is not None
        stage: Stage = spec.build_stage(context)
        self._stage = stage
        self._exit_stack.callback(stage.close)
        if history:
            stage.load_state_dict(state)
            stage.history = list(history)
        if stage.remaining_intervals:
            stage.start()
        return self._build_report({})

    def run_interval(self, budget: Budget) -> StageReport:
        torch.set_flush_denormal(self._flushes_denormals)  # Denormal optimizer states slow a CPU severalfold.
        try:
            self._stage.run_interval(budget)
        finally:
            torch.set_flush_denormal(False)
        self._stage.validate_interval()
        return self._build_report(self._stage.state_dict())

    def measure_stages(self, specs: Sequence[StageSpec], context: StageContext, data: TrainingData) -> dict[str, Any]:
        """Return the result of `measure_required_seconds` for each of `specs`, by name."""
        context = replace(context, data=data)
        return {spec.name: spec.measure_required_seconds(context) for spec in specs if spec.measure_required_seconds}

    def close(self) -> None:
        self._stage = None
        self._exit_stack.close()

    def _build_report(self, state: StageState) -> StageReport:
        stage = self._stage
        output = stage.get_output() if stage.history else None
        report = StageReport(stage.get_interval_weights(), stage.interval_count, stage.history, state, output)
        if not stage.remaining_intervals:
            self.close()
        return report

    def _set_up_process(self, setup: ProcessSetup, context: StageContext) -> StageContext:
        if context.device != "cpu" and not torch.cuda.is_available():
            raise KgrlError("Ray assigned a GPU, but PyTorch finds none on the learner's node. Use --device cpu.")
        gc.collect()  # The previous stage's tensors are in reference cycles.
        torch.cuda.empty_cache()
        torch.set_num_threads(setup.thread_count)
        registry.BASE_MODELS[:] = setup.base_models
        if not setup.text_model_files:
            return context
        directory = self._exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="kgrl-"))
        for name, content in setup.text_model_files.items():
            Path(directory, name).write_bytes(content)
        return replace(context, text_source=directory)


class InProcessLearner:
    """Has the task methods of a `Reservation` with one learner, and runs the tasks in the calling thread."""

    def __init__(self) -> None:
        self.host = StageHost()
        self._run_task: Any = None

    def share_value(self, value: Any) -> Any:
        return value

    def submit_task(self, learner_index: int, name: str, method: str, *arguments: Any) -> None:
        self._run_task = partial(getattr(self.host, method), *arguments)

    def wait_for_result(self) -> tuple[int, Any]:
        return 0, self._run_task()
