"""The stage that trains the policy. One interval is one epoch, which is one call of `CycDE.train`."""

from importlib import import_module
from typing import Any, Literal

import numpy as np

from kgrl.budget import Budget, Stopwatch
from kgrl.nn.tensor_utils import ArrayDict
from kgrl.recipe import Recipe
from kgrl.trainers.interval_weights import compute_epoch_weights
from kgrl.trainers.stage import History, Stage, StageContext, StageOutput, StageState
from kgrl.trainers.training_inputs import TrainingInputs


class PolicyStage(Stage):
    """Runs the algorithm in this process, with `runner_count` remote env runners."""

    def __init__(
        self,
        inputs: TrainingInputs,
        device: str = "cpu",
        runner_count: int = 0,
        validation_epochs: set[int] | Literal["schedule"] = "schedule",
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.interval_count = inputs.recipe.epochs
        self._options = runner_count, device, validation_epochs
        self._state: StageState = {}
        self._algorithm: Any = None
        self._stopwatch = Stopwatch()

    @classmethod
    def from_context(cls, context: StageContext) -> PolicyStage:
        return cls(context.build_policy_inputs(), context.device, context.runner_count)

    @property
    def best_policy_state(self) -> ArrayDict:
        """The weights that the algorithm has selected by validation, or else the latest weights."""
        return self._state.get("best") or self._state["policy"]

    def get_interval_weights(self) -> list[float]:
        if not self.remaining_intervals:
            return []
        self.start()
        phases = [epoch.phase for epoch in self._algorithm.schedule[len(self.history) :]]
        return compute_epoch_weights(self.history, phases, protects_rl=self._algorithm.prioritizes_evidence)

    def start(self) -> None:
        if self._algorithm is None:
            # The algorithm imports the pipeline, and only the process that runs this stage needs to import RLlib.
            config_class = import_module("kgrl.trainers").CycDEConfig
            inputs = self.inputs._replace(recipe=self.inputs.recipe.for_epoch(len(self.history)))
            self._algorithm = config_class.from_inputs(inputs, *self._options).build_algo()
            if self._state:
                self._algorithm.load_state_dict(self._state)

    def run_interval(self, budget: Budget) -> None:
        recipe = self.inputs.recipe
        if self.history and recipe.for_epoch(len(self.history)) != recipe.for_epoch(len(self.history) - 1):
            # A new segment of `pbt_schedule` selects its own best policy, as the trial that it replays did.
            progress = self._state["progress"] | {"best_mrr": np.array(-np.inf)}
            self.load_state_dict(self._state | {"progress": progress, "best": {}})
        self.start()
        if budget.has_deadline and recipe.epoch_updates == "auto":
            self._algorithm.set_budget(budget)
        self._algorithm.train()
        self._state = self._algorithm.state_dict()
        self.history.append(self._algorithm.history[-1] | {"elapsed": self._stopwatch.elapsed_seconds})

    def state_dict(self) -> StageState:
        return self._state

    def load_state_dict(self, state: StageState) -> None:
        self.close()
        self._state = state

    def get_output(self) -> StageOutput:
        return build_policy_output(self.inputs.recipe, self.best_policy_state, self.history)

    def close(self) -> None:
        algorithm, self._algorithm = self._algorithm, None
        if algorithm is not None:
            algorithm.stop()


def build_policy_output(recipe: Recipe, policy_state: ArrayDict, history: History) -> StageOutput:
    """Return the output of the policy stage. It records the step counts only if `history` has every epoch."""
    settings = {}
    if len(history) == recipe.epochs:
        epoch_steps = tuple(metrics["updates"] for metrics in history)
        settings["epoch_updates"] = epoch_steps if len(set(epoch_steps)) > 1 else epoch_steps[0]
    return StageOutput({"policy": policy_state}, settings, history)
