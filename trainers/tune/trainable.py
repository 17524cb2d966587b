"""The Ray actor that runs trials, one after another."""

import copy
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import ray
from ray import tune

from kgrl.base_models import registry
from kgrl.base_models.protocol import BaseModel, InferenceContext, compute_filtered_mrr
from kgrl.budget import Budget
from kgrl.errors import KgrlError
from kgrl.fewshot.adaptation import FewShotTextModel
from kgrl.fewshot.episodic_training import evaluate_meta_learner
from kgrl.graph.csr import to_bidirectional_edges
from kgrl.nn.policy import PathPolicy
from kgrl.recipe import ResolvedRecipe
from kgrl.trainers.metrics import POLICY_METRIC_DESCRIPTIONS
from kgrl.trainers.pipeline import POLICY_INPUTS, Pipeline
from kgrl.trainers.policy_stage import PolicyStage
from kgrl.trainers.reservation import MIN_POOL_SIZE, Reservation, reserve_resources
from kgrl.trainers.resources import ResourceRequest
from kgrl.trainers.stage import StageContext, StageOutput, StageState
from kgrl.trainers.transfer import Payload
from kgrl.trainers.tune.plan import SearchPlan
from kgrl.trainers.tune.search_space import PBT_SETTINGS
from kgrl.trainers.tune.shared_outputs import fetch_outputs
from kgrl.trainers.tune.trial import TrialProgress

CHECKPOINT_INTERVAL_SECONDS = 60
"""A trial sends a checkpoint at each rung, and between rungs after this time."""
Result = dict[str, Any]


class TrialAssignment(NamedTuple):
    """What a worker needs to start or continue a trial."""

    plan: SearchPlan
    recipe: ResolvedRecipe
    shared_outputs: dict[str, ray.ObjectRef]
    progress: TrialProgress
    policy_state: StageState
    base_models: Sequence[type[BaseModel]]
    """The driver's `BASE_MODELS`, which the user's program may have extended."""


class TrialCheckpoint(NamedTuple):
    """The value of "checkpoint" in a result, which the driver removes before Tune logs the result."""

    progress: TrialProgress
    policy_state: StageState
    new_outputs: dict[str, StageOutput]


class TrialWorker(tune.Trainable):
    """One iteration fits one base model or trains the policy for one epoch."""

    _results: Generator[Result] | None = None

    def __repr__(self) -> str:
        return "kgrl search: runs trials"

    def assign_trial(self, pipeline: Pipeline, assignment: TrialAssignment | KgrlError) -> None:
        """Select the trial of the next iterations. An error is that of its recipe, which the first iteration raises."""
        self._results = _run_trial(pipeline, assignment)

    def step(self) -> Result:
        assert self._results
        return next(self._results)

    def reset_config(self, new_config: dict) -> bool:
        self.cleanup()
        return True

    def cleanup(self) -> None:
        if self._results:
            self._results.close()


def _run_trial(pipeline: Pipeline, assignment: TrialAssignment | KgrlError) -> Generator[Result]:
    if isinstance(assignment, KgrlError):
        raise assignment
    yield from TrialRun(pipeline, assignment).iterate_results()


class TrialRun:
    def __init__(self, pipeline: Pipeline, assignment: TrialAssignment) -> None:
        self.pipeline = pipeline
        self.plan, self.recipe, references, self.progress, self.policy_state, base_models = assignment
        registry.BASE_MODELS[:] = base_models
        self.outputs = fetch_outputs(references)
        self.shared_names = set(self.outputs)
        self.trial_facts = self._limit_facts(pipeline.data.validation_splits.trials)

    def iterate_results(self) -> Iterator[Result]:
        space = self.plan.space
        yield from self._fit_base_models()
        if space.trains_policy:
            yield from self._train_policy()
        elif self.progress.base_model_scores:
            yield self._build_result({}, self._complete_rung([]))
        else:
            raise KgrlError(f"The recipe trains none of the searched base models ({', '.join(space.scored_stages)}).")

    def _fit_base_models(self) -> Iterator[Result]:
        """Fit and score the base models in this process or, with runners, as `train` does in the trial's bundles."""
        space = self.plan.space
        device, _, runner_count, _ = self.plan.resources
        scores = self.progress.base_model_scores
        with ExitStack() as stack:
            reservation = None
            if runner_count >= MIN_POOL_SIZE and set(space.trial_stages) - self.outputs.keys():
                fact_count = len(self.pipeline.data.dataset.train)
                reservation = stack.enter_context(
                    reserve_resources(ResourceRequest(runner_count, device), 1, fact_count)
                )
            for name in dict.fromkeys(space.trial_stages + space.scored_stages):
                context = self._run_stages([name], reservation)
                if name in context.outputs and name not in scores:
                    if name in space.scored_stages:
                        scores[name] = _compute_base_model_mrr(name, context, self.trial_facts)
                    yield self._build_result(self.policy_state, {} if name in self.shared_names else {"fitted": name})

    def _run_stages(self, names: Sequence[str], reservation: Reservation | None = None) -> StageContext:
        budget = Budget(seconds=self.plan.trial_budget.base_model_seconds)
        context = self.pipeline.run_stages(self.recipe, names, budget, outputs=self.outputs, reservation=reservation)
        self.outputs |= context.outputs
        return context

    def _train_policy(self) -> Iterator[Result]:
        space = self.plan.space
        resources = self.plan.resources
        inputs = self._run_stages(POLICY_INPUTS).build_policy_inputs()
        splits = inputs.validation_splits
        inputs = inputs._replace(validation_splits=splits._replace(checkpoints=self._limit_facts(splits.checkpoints)))
        recipe = inputs.recipe
        rung_epochs = [rung * recipe.epochs for rung in space.get_rungs()]
        seconds = self.plan.trial_budget.policy_seconds
        stage = PolicyStage(inputs, resources.device, resources.runner_count, self.plan.get_validation_epochs(recipe))
        with closing(stage):
            stage.load_state_dict(self.policy_state)
            stage.history = self.progress.history
            stage.start()
            checkpoint_timer = Budget(seconds=CHECKPOINT_INTERVAL_SECONDS)
            while stage.remaining_intervals:
                stage.run_interval(Budget(seconds=None if seconds is None else seconds / recipe.epochs))
                metrics = dict(stage.history[-1])
                self.progress.last_segment = None
                if len(stage.history) in rung_epochs:
                    policy = PathPolicy.from_config(recipe, inputs.dimensions, stage.best_policy_state)
                    policy_mrr = float(
                        np.mean(1 / inputs.compute_ranks(policy, to_bidirectional_edges(self.trial_facts)))
                    )
                    metrics |= {"policy_mrr": policy_mrr} | self._complete_rung([policy_mrr])
                    settings = recipe.model_dump(include=set(PBT_SETTINGS))
                    self.progress.last_segment = {"last_epoch": len(stage.history)} | settings
                elif not checkpoint_timer.is_expired:
                    yield self._build_result(None, metrics)
                    continue
                checkpoint_timer = Budget(seconds=CHECKPOINT_INTERVAL_SECONDS)
                yield self._build_result(stage.state_dict(), metrics)

    def _complete_rung(self, policy_mrrs: list[float]) -> Result:
        scores = self.progress.scores
        scores.append(fmean([*policy_mrrs, *self.progress.base_model_scores.values()]))
        return {"rung": len(scores), "score": scores[-1], "done": len(scores) == len(self.plan.space.get_rungs())}

    def _build_result(self, policy_state: StageState | None, metrics: Result | None = None) -> Result:
        """Return Tune's result of an iteration. With `policy_state` it has a checkpoint."""
        self.progress.iteration += 1
        scores = self.progress.base_model_scores
        # The first result determines the columns of Tune's progress.csv.
        result: Result = dict.fromkeys(["score", "policy_mrr", *POLICY_METRIC_DESCRIPTIONS])
        result["training_iteration"] = self.progress.iteration
        result |= {f"{name}_mrr": scores.get(name) for name in self.plan.space.scored_stages} | (metrics or {})
        if policy_state is not None:
            new_outputs = {name: output for name, output in self.outputs.items() if name not in self.shared_names}
            self.shared_names.update(new_outputs)
            result["checkpoint"] = Payload(TrialCheckpoint(copy.deepcopy(self.progress), policy_state, new_outputs))
        return result

    def _limit_facts(self, facts: np.ndarray) -> np.ndarray:
        return facts[: math.ceil(self.plan.trial_budget.validation_fraction * len(facts))]


def _compute_base_model_mrr(name: str, context: StageContext, facts: np.ndarray) -> float:
    """Return the filtered MRR of the base model `name` alone on `facts`, or the meta-learner's on its own relations."""
    recipe = context.recipe
    graph = context.data.graph
    components = context.outputs[name].components
    if name == "meta_learner":
        text_model = FewShotTextModel(
            recipe, context.text_features, components[name], graph.num_entities, context.device
        )
        return evaluate_meta_learner(text_model, graph, context.data.meta_validation_D)
    text_features = context.text_features if "text_features" in context.outputs else None
    mask_N = np.ones(graph.num_entities, bool)
    inference_context = InferenceContext(
        recipe, context.dimensions, components, graph, context.rules, text_features, mask_N, context.device
    )
    model = next(model for model in registry.BASE_MODELS if model.name == name).load(inference_context)
    edges = to_bidirectional_edges(facts)
    edges = edges[graph.is_in_vocabulary(edges[:, 0], edges[:, 1])]
    return compute_filtered_mrr(model, edges, graph, context.data.filter_graph, context.device)
