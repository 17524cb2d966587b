"""The stages that run a `TrainingLoop`: one for each supervised base model, and one for the meta-learner."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field

import numpy as np

from kgrl.base_models.protocol import ComponentStates, DefaultSteps, TrainableBaseModel, TrainingContext
from kgrl.budget import Budget, Stopwatch
from kgrl.errors import KgrlError
from kgrl.fewshot import reptile
from kgrl.fewshot.adaptation import FewShotTextModel
from kgrl.fewshot.episodic_training import evaluate_meta_learner
from kgrl.graph.csr import to_bidirectional_edges
from kgrl.nn.tensor_utils import TensorBatch, to_arrays
from kgrl.nn.training_loop import TrainingLoop, split_steps
from kgrl.recipe import NUM_INTERVALS, StepCount
from kgrl.trainers.batch_stream import stream_batches
from kgrl.trainers.interval_weights import compute_interval_weight
from kgrl.trainers.preparation_stages import TEXT_SETTINGS
from kgrl.trainers.stage import Stage, StageContext, StageOutput, StageState

META_LEARNER_SETTINGS = (
    *TEXT_SETTINGS,
    *("text_loss", "trait_memories", "generator", "facts_per_step", "reader_rate", "reptile_rate"),
    *("seed", "reader_updates"),
)
META_LEARNER_STEPS = DefaultSteps(epochs=2, min_steps=100, max_steps=1_000, time_limit_multiplier=2)
META_VALIDATION_RELATION_COUNT = 4
"""The meta-learner's learning curve uses this many directed relations, because each needs its own adaptation."""


@dataclass(kw_only=True, eq=False)
class SupervisedStage(Stage):
    interval_count = NUM_INTERVALS

    context: StageContext
    loop: TrainingLoop
    component_name: str
    """The component that holds the network's weights."""
    display_name: str
    steps_setting: str | None
    default_steps: DefaultSteps
    """Applies if the step count is "auto". Only then can a deadline end an interval early."""
    batch_size: int
    compute_validation_mrr: Callable[[], float | None]
    fixed_components: ComponentStates = field(default_factory=dict)
    is_saved: bool = True

    def __post_init__(self) -> None:
        super().__init__()
        context = self.context
        if weights := context.data.initial_states.get(self.component_name):
            self.loop.warm_start(weights)
        steps: StepCount = getattr(context.recipe, self.steps_setting) if self.steps_setting else "auto"
        self.can_stop_early = steps == "auto"
        if isinstance(steps, str):
            graph = context.data.graph
            steps = self.default_steps.get_step_count(
                graph, self.batch_size, context.has_time_limit, context.device, context.data.edge_masking.edge_mixture
            )
        self.interval_steps = split_steps(steps)
        self._batches: Generator[TensorBatch] | None = None
        self._waiting_seconds = 0.0

    def run_interval(self, budget: Budget) -> None:
        step_count = self.interval_steps[len(self.history)]
        budget = budget.with_steps(step_count) if self.can_stop_early else Budget(step_count)
        self._waiting_seconds = 0.0
        loss = self.loop.run_interval(budget.iterate_steps(), iter(self._wait_for_batch, None))
        seconds = budget.elapsed_seconds
        metrics = {"interval": len(self.history) + 1, "updates": self.loop.interval_steps[-1], "seconds": seconds}
        if loss is not None:
            metrics["loss"] = loss
            metrics["questions_per_second"] = metrics["updates"] * self.batch_size / seconds
            metrics["waiting_share"] = self._waiting_seconds / seconds
        self.history.append(metrics)
        if not self.remaining_intervals:
            self.close()

    def get_interval_weights(self) -> list[float]:
        return [compute_interval_weight(self.history)] * self.remaining_intervals

    def _wait_for_batch(self) -> TensorBatch:
        """Return the next step's batch. One stream serves all intervals, so that it fills during validation."""
        stopwatch = Stopwatch()
        self._batches = self._batches or stream_batches(
            f"{self.component_name} batches", self.loop, self.context.workers
        )
        batch = next(self._batches)
        self._waiting_seconds += stopwatch.elapsed_seconds
        return batch

    def validate_interval(self) -> None:
        stopwatch = Stopwatch()
        if not all(parameter.isfinite().all() for parameter in self.loop.model.parameters()):
            alternative = f", or --set {self.steps_setting}=0" if self.steps_setting else ""
            raise KgrlError(
                f"The {self.display_name} diverged. "
                f"Train again with a lower learning rate or another --seed{alternative}."
            )
        if (mrr := self.compute_validation_mrr()) is not None:
            self.history[-1]["valid_mrr"] = mrr
        self.history[-1]["validation_seconds"] = stopwatch.elapsed_seconds

    def state_dict(self) -> StageState:
        return {"loop": self.loop.state_dict()}

    def load_state_dict(self, state: StageState) -> None:
        self.close()
        self.loop.load_state_dict(state["loop"])

    def get_output(self) -> StageOutput:
        components = {self.component_name: to_arrays(self.loop.model.state_dict())} | self.fixed_components
        settings = {self.steps_setting: tuple(self.loop.interval_steps)} if self.steps_setting else {}
        return StageOutput(components, settings, self.history, self.is_saved)

    def close(self) -> None:
        batches, self._batches = self._batches, None
        if batches:
            batches.close()


def build_base_model_stage(model: type[TrainableBaseModel], context: StageContext) -> SupervisedStage:
    recipe = context.recipe
    data = context.data
    training_context = TrainingContext(
        recipe=recipe,
        graph=data.graph,
        edge_masking=data.edge_masking,
        rules=context.rules,
        valid_facts=data.dataset.valid,
        monitoring_facts=data.validation_splits.checkpoints,
        filter_graph=data.filter_graph,
        text_features=context.text_features if model.uses_text else None,
        device=context.device,
        rejected_edges=to_bidirectional_edges(data.select_rejected_facts(held_out=False)),
    )
    trainer = model.build_trainer(training_context)
    return SupervisedStage(
        context=context,
        loop=trainer.loop,
        component_name=model.component_names[0],
        display_name=model.display_name,
        steps_setting=model.steps_setting,
        default_steps=model.get_default_steps(recipe),
        batch_size=model.get_batch_size(recipe),
        compute_validation_mrr=trainer.compute_validation_mrr,
        fixed_components=trainer.fixed_components,
        is_saved=model.is_enabled(recipe),
    )


def build_meta_learner_stage(context: StageContext) -> SupervisedStage:
    recipe = context.recipe
    graph = context.data.graph
    inner_loop = reptile.InnerLoop(recipe, context.text_features, graph.num_entities)
    loop = reptile.build_meta_learner_trainer(inner_loop, graph, context.data.meta_validation_D, context.device)
    edge_count_D = np.bincount(graph.relation, minlength=graph.num_directed_relations)
    is_eligible_D = context.data.meta_validation_D & (edge_count_D > 1)
    is_selected_D = is_eligible_D & (np.cumsum(is_eligible_D) <= META_VALIDATION_RELATION_COUNT)

    def compute_validation_mrr() -> float | None:
        if not is_selected_D.any():
            return None
        weights = to_arrays(loop.model.state_dict())
        text_model = FewShotTextModel(recipe, context.text_features, weights, graph.num_entities, context.device)
        return evaluate_meta_learner(text_model, graph, is_selected_D)

    return SupervisedStage(
        context=context,
        loop=loop,
        component_name="meta_learner",
        display_name="meta-learner",
        steps_setting="reader_updates",
        default_steps=META_LEARNER_STEPS,
        batch_size=reptile.TASKS_PER_STEP * reptile.INNER_STEPS * recipe.facts_per_step,
        compute_validation_mrr=compute_validation_mrr,
    )
