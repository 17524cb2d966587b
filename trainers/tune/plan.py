"""Divides the cluster and the time limit among the trials of a search."""

import math
from typing import NamedTuple

import numpy as np

from kgrl.budget import Stopwatch
from kgrl.nn.policy import PathPolicy
from kgrl.recipe import Recipe
from kgrl.trainers.auto_config import MIN_GPU_EDGES
from kgrl.trainers.pipeline import list_stages
from kgrl.trainers.placement import Bundle, NodeResources, divide_gpus
from kgrl.trainers.training_data import TrainingData
from kgrl.trainers.training_inputs import TrainingInputs
from kgrl.trainers.tune.search_space import SearchSpace

TRIALS_PER_GPU = 4
"""CUDA contexts take turns on a GPU, so a few trials with runners use it better than one trial for each CPU."""
MAX_RUNNERS = {"cpu": 2, "cuda": 7}
"""The upper limit of a trial's default runner count, by its device."""
CPUS_PER_RUNNER = 4
"""A learner on a CPU is slower than its runners, so it gets one for this many of the CPUs that its trial could use."""
BACKGROUND_FRACTION = 0.25
"""The base models that train beside the trials get this fraction of the CPUs, and of a GPU that no trial uses."""

STAGE_TIME_SCALE = 0.5
"""The other stages get this multiple of their time fractions in the recipe, which leaves more for the trials."""
PLANNED_TIME_FRACTION = 0.85
"""The rest of the trials' time is a margin for building algorithms, for checkpoints and for fewer early stops."""
MAX_VALIDATION_TIME_FRACTION = 0.25
"""To stay within this fraction of its time, a trial is validated on fewer facts, down to `MIN_TRIAL_FACTS`."""
MIN_TRIAL_FACTS = 100
PROBE_FACT_COUNT = 32


class TrialResources(NamedTuple):
    device: str = "cpu"
    concurrency: int = 1
    runner_count: int = 0
    gpus: float = 0
    """The fraction of a GPU for each trial, and for the base models that train beside the trials."""

    @property
    def bundles(self) -> list[Bundle]:
        learner_bundle = {"CPU": 1, "GPU": self.gpus} if self.gpus else {"CPU": 1.0}
        return [learner_bundle] + [{"CPU": 1}] * self.runner_count


class TrialBudget(NamedTuple):
    """Seconds that are None do not limit the recipe's step counts."""

    policy_seconds: float | None = None
    base_model_seconds: float | None = None
    """The time for each of `SearchSpace.trial_stages`."""
    validation_fraction: float = 1.0
    """The fraction of the `checkpoints` and `trials` splits on which a trial is evaluated."""


class SearchPlan(NamedTuple):
    space: SearchSpace
    scheduler: str
    """Either "asha" or "pbt"."""
    trial_count: int
    resources: TrialResources
    trial_budget: TrialBudget = TrialBudget()

    def get_validation_epochs(self, recipe: Recipe) -> set[int]:
        """Return the epochs after which a trial validates. PBT's match `train`, so a replay keeps its policy."""
        return self.space.get_validation_epochs(recipe, all_cycles=self.scheduler == "pbt")


def select_trial_device(nodes: list[NodeResources], edge_count: int) -> str:
    """Return the default device of trials if `nodes` have a GPU. A small graph's trials are too short for runners."""
    has_more_cpu_trials = sum(node.cpus for node in nodes) > TRIALS_PER_GPU * sum(node.gpus for node in nodes)
    return "cpu" if edge_count < MIN_GPU_EDGES and has_more_cpu_trials else "cuda"


def plan_resources(
    nodes: list[NodeResources],
    device: str,
    max_concurrency: int,
    concurrency: int | None,
    runner_count: int | None,
    has_background_work: bool = False,
) -> TrialResources:
    """Divide the free `nodes` among at most `max_concurrency` trials. None selects the default for an argument.

    Background work gets the same share of a GPU as a trial. Trials that need its CPUs start when it has ended.
    """
    cpu_count = sum(node.cpus for node in nodes)
    gpu_nodes = [node for node in nodes if node.gpus and node.cpus] if device == "cuda" else []
    gpus = sum(node.gpus for node in gpu_nodes)
    if concurrency is None:
        concurrency = cpu_count // (1 + (runner_count or 0))
        if gpu_nodes:
            concurrency = min(concurrency, sum(min(n.cpus, math.ceil(TRIALS_PER_GPU * n.gpus)) for n in gpu_nodes))
    concurrency = max(1, min(concurrency, max_concurrency))
    if runner_count is None:
        trial_cpus = cpu_count // concurrency
        runner_count = max(0, min(trial_cpus - 1 if gpus else trial_cpus // CPUS_PER_RUNNER, MAX_RUNNERS[device]))
    process_count = concurrency + 1 if has_background_work else concurrency
    return TrialResources(device, concurrency, runner_count, divide_gpus(gpus, process_count) if gpus else 0)


def plan_background_cpus(cpu_count: int, resources: TrialResources) -> int:
    """Return the CPU count for background work, or 0 if the rest of `cpu_count` would be too few for one trial."""
    background_cpus = int(BACKGROUND_FRACTION * cpu_count)
    return background_cpus if cpu_count - background_cpus >= len(resources.bundles) else 0


def plan_trial_budget(
    plan: SearchPlan, cpu_count: int, seconds: float, validation_seconds: float, fact_count: int
) -> TrialBudget:
    """Return the budget with which all trials end within `seconds` on `cpu_count` CPUs, given typical early stops.

    `validation_seconds` is the time that a trial takes to validate on all facts, and `fact_count` compare the trials.
    """
    space = plan.space
    trial_seconds = PLANNED_TIME_FRACTION * max(seconds, 0) / _estimate_makespan(plan, cpu_count)
    affordable_fraction = MAX_VALIDATION_TIME_FRACTION * trial_seconds / validation_seconds
    validation_fraction = min(1, max(affordable_fraction, MIN_TRIAL_FACTS / fact_count))
    training_seconds = max(trial_seconds - validation_fraction * validation_seconds, 0)
    if not space.trial_stages:
        return TrialBudget(training_seconds, None, validation_fraction)
    policy_fraction = 1 - STAGE_TIME_SCALE * space.base.get_base_model_time_fraction() if space.trains_policy else 0
    base_model_seconds = (1 - policy_fraction) * training_seconds / len(space.trial_stages)
    return TrialBudget(policy_fraction * training_seconds, base_model_seconds, validation_fraction)


def sum_final_time_fractions(space: SearchSpace, data: TrainingData, fits_base_models: bool) -> float:
    """Return the fraction of the time limit for the stages that run after the trials."""
    recipe = space.base
    specs = [spec for spec in list_stages() if "policy" in spec.inputs and spec.is_enabled(recipe, data)]
    fraction = sum(spec.get_time_fraction(recipe) for spec in specs if spec.get_time_fraction)
    base_model_fraction = recipe.get_base_model_time_fraction()
    if not space.trains_policy:
        fraction = 1 - base_model_fraction
    return STAGE_TIME_SCALE * (fraction + base_model_fraction if fits_base_models else fraction)


def measure_validation_seconds(plan: SearchPlan, inputs: TrainingInputs) -> float:
    """Return the time that a trial takes to validate on all facts, extrapolated from an untrained policy's."""
    space = plan.space
    splits = inputs.validation_splits
    policy = PathPolicy.from_config(inputs.recipe, inputs.dimensions)
    inputs.evaluate_policy(policy, splits.trials[:1])  # Loads the kernels.
    probe_facts = splits.trials[:PROBE_FACT_COUNT]
    stopwatch = Stopwatch()
    inputs.evaluate_policy(policy, probe_facts)
    fact_count = len(space.scored_stages) * len(splits.trials)
    if space.trains_policy:
        fact_count += len(plan.get_validation_epochs(space.base)) * len(splits.checkpoints)
        fact_count += len(space.get_rungs()) * len(splits.trials)
    return stopwatch.elapsed_seconds * fact_count / len(probe_facts)


def _estimate_makespan(plan: SearchPlan, cpu_count: int) -> float:
    """Return the duration of the search, in units of one complete trial.

    ASHA prunes at rungs 1, 2, 4 and so on. The first trial passes all of them, and half of the others pass each.
    A trial fits its base models before the first rung, so with those no early stop is assumed.
    """
    concurrency = max(1, min(plan.resources.concurrency, cpu_count // len(plan.resources.bundles)))
    if plan.scheduler == "pbt" or plan.space.trial_stages:
        return math.ceil(plan.trial_count / concurrency)
    lengths = np.diff([0, *map(float, plan.space.get_rungs())])
    survivor_counts = (1 + (plan.trial_count - 1) / 2 ** index.bit_length() for index in range(len(lengths)))
    return sum(length * math.ceil(count / concurrency) for length, count in zip(lengths, survivor_counts, strict=True))
