"""The settings that a search varies, and the rungs at which its trials can be compared fairly."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, get_args

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from ray import tune

from kgrl.errors import KgrlError, format_suggestion
from kgrl.recipe import Recipe, read_config
from kgrl.trainers.cycde.schedule import build_schedule
from kgrl.trainers.pipeline import BASE_MODEL_GROUP, POLICY_INPUTS, list_stages

MAX_RUNGS = 4
PBT_SETTINGS = ("cycle_length", "kl_weight", "raw_entity_weight")
"""The settings that can change while a policy trains."""
_COMMON_SETTINGS = {"max_hops", "judge", "text_model", "seed"}
"""Base models depend on these, but the policy's score decides among their values."""
_TASK_SETTINGS = {"target_relations", "hold_out"}
"""These select the held-out facts, so trials with different values would not be comparable."""
_ADAPTATION_SETTINGS = {"generated_triples", "adaptation_steps"}
"""These change the meta-learner's score, but not its weights."""


@dataclass(frozen=True)
class SearchSpace:
    base: Recipe
    ranges: dict[str, BaseDistribution]

    @classmethod
    def load(cls, source: str | Path, base: Recipe) -> SearchSpace:
        tables = read_config("spaces", source)
        if not tables:
            raise KgrlError(f"{source} names no setting to search.")
        if task_settings := _TASK_SETTINGS & tables.keys():
            raise KgrlError(
                f"{source}: {min(task_settings)} cannot be searched: it selects the facts that score the trials. "
                "Give --target and --hold-out to `kgrl tune` instead."
            )
        if "path_types" in tables:
            raise KgrlError(f"{source}: path_types cannot be searched: MRR does not score it. Give it with --set.")
        try:
            space = cls(base, {name: _parse_distribution(name, table) for name, table in tables.items()})
            for name in tables:
                for value in space._get_bounds(name):
                    base.with_overrides({name: value})
        except (KgrlError, ValueError, TypeError) as error:
            raise KgrlError(f"{source}: {error}") from error
        if "meta_learner" in space.scored_stages and not base.text:
            raise KgrlError(f"{source} has settings of the meta-learner, which only a run with --text has. Add --text.")
        return space

    @property
    def scored_stages(self) -> list[str]:
        """The base models that have a searched setting of their own. Each one's MRR is part of a trial's score."""
        return [name for name, settings in _get_own_settings().items() if settings & self.ranges.keys()]

    @property
    def trains_policy(self) -> bool:
        """Whether trials train a policy. If only base models' own settings are searched, it is trained afterwards."""
        return bool(self.ranges.keys() - set().union(*_get_own_settings().values()))

    @property
    def policy_inputs(self) -> Sequence[str]:
        """The stages that a trial's policy reads, if it trains one."""
        return POLICY_INPUTS if self.trains_policy else ()

    @property
    def varied_stages(self) -> list[str]:
        """The base models whose weights depend on a searched setting."""
        return [name for name, settings in _get_base_model_settings().items() if settings & self.ranges.keys()]

    @property
    def trial_stages(self) -> list[str]:
        """The base models that trials fit: the varied ones that are scored or that feed the policy."""
        return [name for name in self.varied_stages if name in (*self.scored_stages, *self.policy_inputs)]

    def is_log_scale(self, name: str) -> bool:
        return getattr(self.ranges[name], "log", False)

    def get_initial_point(self, resolved_base: Recipe) -> dict[str, Any] | None:
        """Return the base recipe's values, which run first as a baseline, or None if they lie outside the space.

        `resolved_base` has the values for those settings whose range does not include "auto".
        """
        point = {}
        for name in self.ranges:
            values = [getattr(recipe, name) for recipe in (self.base, resolved_base)]
            if not (values := [value for value in values if self._contains(name, value)]):
                return None
            point[name] = values[0]
        return point

    def get_rungs(self) -> list[Fraction]:
        """Return up to `MAX_RUNGS` fractions of a trial's budget at which every possible trial ends a cycle."""
        if not self.trains_policy:
            return [Fraction(1)]
        combinations = itertools.product(self._list_values("epochs"), self._list_values("cycle_length"))
        cycle_ends = [
            {Fraction(end, epochs) for end in (*range(cycle_length, epochs, cycle_length), epochs)}
            for epochs, cycle_length in combinations
        ]
        common_ends = sorted(set.intersection(*cycle_ends))
        indices = np.unique(np.ceil(np.linspace(0, len(common_ends), MAX_RUNGS + 1)[1:])).astype(int) - 1
        return [common_ends[index] for index in indices]

    def get_validation_epochs(self, recipe: Recipe, all_cycles: bool = False) -> set[int]:
        """Return the zero-based epochs after which a trial validates, all in the last cycle before a rung.

        A short cycle thus gets no more checkpoints to select from than a long one. With one rung, or with `all_cycles`,
        they match `train`.
        """
        rung_epochs = [rung * recipe.epochs for rung in self.get_rungs()]
        window = recipe.epochs if all_cycles or len(rung_epochs) == 1 else recipe.cycle_length
        return {
            index
            for index, epoch in enumerate(build_schedule(recipe))
            if epoch.runs_validation and any(end - window <= index < end for end in rung_epochs)
        }

    def get_mutations(self) -> dict[str, Any]:
        """Return the searched ones among `PBT_SETTINGS`, in the format of PBT's `hyperparam_mutations`."""
        mutations: dict[str, Any] = {}
        for name in filter(self.ranges.__contains__, PBT_SETTINGS):
            if isinstance(self.ranges[name], FloatDistribution):
                sample_range = tune.loguniform if self.is_log_scale(name) else tune.uniform
                mutations[name] = sample_range(*self._get_bounds(name))
            else:
                mutations[name] = self._list_values(name)
        return mutations

    def clip_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return `settings` with each value of a continuous range clipped to that range."""
        names = [name for name in settings if isinstance(self.ranges[name], FloatDistribution)]
        return settings | {name: float(np.clip(settings[name], *self._get_bounds(name))) for name in names}

    def _contains(self, name: str, value: Any) -> bool:
        bounds = self._get_bounds(name)
        if isinstance(self.ranges[name], CategoricalDistribution):
            return value in bounds
        return isinstance(value, int | float) and bounds[0] <= value <= bounds[1]

    def _get_bounds(self, name: str) -> list[Any]:
        """Return [low, high] of the setting `name`, or all its choices if it is categorical."""
        distribution: Any = self.ranges[name]
        if isinstance(distribution, CategoricalDistribution):
            return list(distribution.choices)
        return [distribution.low, distribution.high]

    def _list_values(self, name: str) -> list[Any]:
        if name not in self.ranges:
            return [getattr(self.base, name)]
        bounds = self._get_bounds(name)
        return list(range(bounds[0], bounds[1] + 1)) if isinstance(self.ranges[name], IntDistribution) else bounds


def _get_base_model_settings() -> dict[str, set[str]]:
    return {spec.name: set(spec.settings or ()) for spec in list_stages() if spec.group == BASE_MODEL_GROUP}


def _get_own_settings() -> dict[str, set[str]]:
    """Return, for each base model, those of its settings that are not `_COMMON_SETTINGS`."""
    settings = {name: keys - _COMMON_SETTINGS for name, keys in _get_base_model_settings().items()}
    settings["meta_learner"] |= _ADAPTATION_SETTINGS
    return settings


def _parse_distribution(name: str, table: Any) -> BaseDistribution:
    if name not in Recipe.model_fields:
        raise KgrlError(f'No setting "{name}".{format_suggestion(name, list(Recipe.model_fields))}')
    keys = set(table) if isinstance(table, dict) else set()
    if keys == {"choices"} and isinstance(table["choices"], list):
        return CategoricalDistribution(table["choices"])
    if keys - {"log"} != {"low", "high"}:
        raise KgrlError(f"[{name}] needs either a list of choices, or low and high (and optionally log).")
    if not _is_integer(Recipe.model_fields[name].annotation):
        return FloatDistribution(**table)
    schema = Recipe.model_json_schema()["properties"][name]
    step = max(variant.get("multipleOf", 1) for variant in schema.get("anyOf", [schema]))
    return IntDistribution(**table, step=step)


def _is_integer(annotation: Any) -> bool:
    return annotation is int or any(map(_is_integer, get_args(annotation)))
