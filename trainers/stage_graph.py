"""The dependencies between the stages of a run, and which learner runs each."""

from collections.abc import Sequence
from itertools import cycle

from kgrl.recipe import Recipe
from kgrl.trainers.stage import StageSpec

MIN_TIME_FRACTION = 0.01
"""The lower bound of the fraction that the other stages leave for the policy."""


def find_ancestors(specs: Sequence[StageSpec]) -> dict[str, set[str]]:
    """Return the direct and indirect inputs of each stage. `specs` lists inputs first, and omits disabled stages."""
    ancestors: dict[str, set[str]] = {}
    for spec in specs:
        inputs = ancestors.keys() & set(spec.inputs)
        ancestors[spec.name] = inputs.union(*(ancestors[name] for name in inputs))
    return ancestors


class StageGraph:
    """Assigns `pending_specs` to learners in advance, so that no thread count, and so no result, depends on timing.

    The first learner runs the policy's chain of inputs, the policy and the last stage. The others share the rest.
    Only the second loads the text model, while the first mines the rules.
    """

    def __init__(
        self, enabled_specs: Sequence[StageSpec], pending_specs: Sequence[StageSpec], recipe: Recipe, learner_count: int
    ) -> None:
        self.specs = list(pending_specs)
        self.ancestors = find_ancestors(enabled_specs)
        group_fractions = {
            spec.group or spec.name: spec.get_time_fraction(recipe) for spec in enabled_specs if spec.get_time_fraction
        }
        remainder = max(1 - sum(group_fractions.values()), MIN_TIME_FRACTION)
        self.time_fractions = {
            spec.name: group_fractions.get(spec.group or spec.name, remainder) for spec in self.specs
        }
        """Each stage's fraction of a time limit, on its learner."""
        self.learner_indices = self._assign_learners(learner_count)
        for spec in self.specs:
            if spec.group:
                group_size = sum(other.group == spec.group for other in self.list_stages_on_learner(spec))
                self.time_fractions[spec.name] /= group_size

    def list_stages_on_learner(self, spec: StageSpec) -> list[StageSpec]:
        """Return the stages on the learner of `spec`, in their order."""
        return [other for other in self.specs if self.learner_indices[other.name] == self.learner_indices[spec.name]]

    def list_successors(self, spec: StageSpec) -> list[StageSpec]:
        """Return the stages that cannot start before `spec` has ended."""
        later_specs = self.specs[self.specs.index(spec) + 1 :]
        learner_specs = self.list_stages_on_learner(spec)
        return [other for other in later_specs if other in learner_specs or spec.name in self.ancestors[other.name]]

    def get_concurrent_rank(self, spec: StageSpec) -> tuple[int, int]:
        """Return the rank of the learner of `spec` among those that can train at the same time, and their number."""
        own_index = self.learner_indices[spec.name]
        indices = {own_index}
        for name, index in self.learner_indices.items():
            is_independent = name not in self.ancestors[spec.name] and spec.name not in self.ancestors[name]
            if is_independent and self.time_fractions[name]:
                indices.add(index)
        return sorted(indices).index(own_index), len(indices)

    def _assign_learners(self, learner_count: int) -> dict[str, int]:
        main_names = {spec.name for spec in self.specs[-1:]}
        for spec in self.specs:
            if spec.get_time_fraction is None:
                main_names |= {spec.name, *self.ancestors[spec.name]}
        side_indices = cycle(range(1, learner_count) or [0])
        indices = {}
        for spec in self.specs:
            if spec.loads_text_model:
                indices[spec.name] = min(1, learner_count - 1)
            elif spec.name in main_names or not self.time_fractions[spec.name]:
                indices[spec.name] = 0
            else:
                indices[spec.name] = next(side_indices)
        return indices
