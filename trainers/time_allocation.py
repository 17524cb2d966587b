"""Divides a time limit among the stages, by the recipe's fractions and by the costs and gains measured in the run."""

import math
from collections.abc import Sequence
from statistics import fmean

from kgrl.budget import Budget
from kgrl.trainers.stage import DurationRange, History, StageSpec
from kgrl.trainers.stage_graph import StageGraph

EXIT_TO_SETUP_RATIO = 0.4
"""Saving the model, stopping Ray and exiting take less than this fraction of the time that setting them up took."""
EXIT_MARGIN_SECONDS = 2
SAVE_TO_CHECKPOINT_RATIO = 2
"""Saving the model, with its checksums, takes up to this multiple of the time to checkpoint each stage once."""


class TimeAllocator:
    """Divides the remaining time before each interval, so that time a stage leaves unused goes to its successors.

    A stage that can be measured in advance gets its fraction, within its `DurationRange`. The stages before it on one
    learner share the rest in proportion to their fractions, so a stage that has a learner to itself gets all of it.
    """

    def __init__(self, budget: Budget, graph: StageGraph) -> None:
        self.budget = budget
        self.graph = graph
        self.remaining_by_stage = dict.fromkeys(graph.time_fractions, 1.0)
        """The fraction of each stage's intervals that have yet to run."""
        self.required_seconds: dict[str, DurationRange | None] = {}
        self.checkpoint_seconds: dict[str, float] = {}
        """For each stage so far, the latest time to write its checkpoint and metrics."""
        self._seconds_per_fraction = math.inf
        """Converts a measured stage's fraction to its maximum reserve. Unused time does not raise it."""

    @property
    def remaining_fraction(self) -> float:
        """The fraction of the run that is still to be done, on the longest sequence of stages."""
        sequences = ([spec, *self.graph.list_successors(spec)] for spec in self.graph.specs if self._get_weight(spec))
        return max((sum(map(self._get_weight, sequence)) for sequence in sequences), default=0)

    def start_stage(self) -> None:
        if fraction := self.remaining_fraction:
            self._seconds_per_fraction = min(self._seconds_per_fraction, self.budget.remaining_seconds / fraction)

    def list_unmeasured_stages(self, spec: StageSpec) -> list[StageSpec]:
        """Return the stages whose duration would change the budget of `spec`, and has not been measured."""
        if not self.budget.has_deadline or not self._get_weight(spec):
            return []
        successors = self.graph.list_successors(spec)
        return [
            other for other in successors if other.measure_required_seconds and other.name not in self.required_seconds
        ]

    def allocate_interval(self, spec: StageSpec, interval_weights: Sequence[float], history: History) -> Budget:
        """Return the training budget of the next interval of `spec`, whose remaining ones have `interval_weights`."""
        if not self.budget.has_deadline or not self._get_weight(spec):
            return Budget()
        seconds = self.budget.remaining_seconds - SAVE_TO_CHECKPOINT_RATIO * sum(self.checkpoint_seconds.values())
        total_weight = stage_weight = self._get_weight(spec) * fmean(interval_weights)
        for successor in self.graph.list_successors(spec):
            if successor.measure_required_seconds:
                duration = self.required_seconds.get(successor.name) or DurationRange(0, math.inf)
                allotted_seconds = self._seconds_per_fraction * self._get_weight(successor)
                seconds -= min(max(allotted_seconds, duration.min_seconds), duration.max_seconds)
            else:
                total_weight += self._get_weight(successor)
        seconds *= stage_weight / total_weight
        if validation_seconds := [metrics.get("validation_seconds", 0) for metrics in history]:
            # Not every interval validates, but the last one does.
            seconds -= max(validation_seconds) + (len(interval_weights) - 1) * fmean(validation_seconds)
        return Budget(seconds=seconds * interval_weights[0] / sum(interval_weights))

    def _get_weight(self, spec: StageSpec) -> float:
        return self.graph.time_fractions[spec.name] * self.remaining_by_stage[spec.name]


def estimate_exit_seconds(setup_seconds: float) -> float:
    """Return the time to reserve for plotting, saving the model, stopping Ray and exiting Python.

    `setup_seconds` is the measured time of the imports, of Ray's start and of splitting the dataset.
    """
    return EXIT_TO_SETUP_RATIO * setup_seconds + EXIT_MARGIN_SECONDS
