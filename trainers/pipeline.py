"""The list of training stages, and the pipeline that runs them for `train`, `tune` and a standalone `CycDE`."""

import copy
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from kgrl.base_models import registry
from kgrl.base_models.protocol import TrainableBaseModel
from kgrl.budget import UNLIMITED, Budget, Stopwatch
from kgrl.cpu import count_usable_cpus
from kgrl.data import Dataset
from kgrl.envs.evidence_reward import build_path_filter
from kgrl.errors import KgrlError
from kgrl.graph.targets import NO_TARGETS, TargetRelations, resolve_targets
from kgrl.nn.tensor_utils import ArrayDict
from kgrl.recipe import Recipe, ResolvedRecipe
from kgrl.serialization import ModelBundle
from kgrl.trainers import preparation_stages as preparation
from kgrl.trainers import reranker_stage
from kgrl.trainers.auto_config import Hardware, resolve_auto_options
from kgrl.trainers.base_model_validation import validate_base_models
from kgrl.trainers.checkpoint import CheckpointStore
from kgrl.trainers.inductive import adapt_recipe
from kgrl.trainers.policy_stage import PolicyStage, build_policy_output
from kgrl.trainers.reservation import Reservation
from kgrl.trainers.stage import History, StageContext, StageOutput, StageSpec
from kgrl.trainers.stage_graph import find_ancestors
from kgrl.trainers.stage_runner import StageObserver, StageRunner
from kgrl.trainers.supervised_stages import META_LEARNER_SETTINGS, build_base_model_stage, build_meta_learner_stage
from kgrl.trainers.text_revisions import TextRevisions
from kgrl.trainers.training_data import TrainingData
from kgrl.trainers.training_inputs import TrainingInputs
from kgrl.trainers.warm_start import WarmStart

log = logging.getLogger(__name__)

AUTO_CONFIG_FACT_COUNT = 2000
BASE_MODEL_GROUP = "base_models"
POLICY_INPUTS = ("relation_text", "rules", "kge")


def list_stages() -> list[StageSpec]:
    """Return the stages, each after its inputs. Raises a ValueError if a base model's names collide."""
    trainable_models = [model for model in registry.BASE_MODELS if issubclass(model, TrainableBaseModel)]
    stages = [
        # First, so that a text model that cannot be loaded fails before anything is trained or saved.
        StageSpec(
            "relation_text",
            preparation.RelationTextStage,
            settings=["text_model"],
            is_checkpointed=False,
            loads_text_model=True,
        ),
        StageSpec(
            "text_features",
            preparation.TextFeaturesStage,
            inputs=["relation_text"],
            settings=preparation.TEXT_SETTINGS,
            is_enabled=lambda recipe, _: recipe.text,
            loads_text_model=True,
        ),
        StageSpec("rules", preparation.RulesStage, settings=["max_hops", "seed"], is_checkpointed=False),
        StageSpec("statistics", _use_inference_graph(preparation.StatisticsStage), settings=[], is_checkpointed=False),
        *map(_declare_base_model_stage, trainable_models),
        StageSpec(
            "meta_learner",
            build_meta_learner_stage,
            inputs=["text_features"],
            settings=META_LEARNER_SETTINGS,
            is_enabled=lambda recipe, _: recipe.text,
            group=BASE_MODEL_GROUP,
            get_time_fraction=Recipe.get_base_model_time_fraction,
        ),
        StageSpec("policy", PolicyStage.from_context, inputs=POLICY_INPUTS, get_time_fraction=None),
    ]
    predictor_inputs = [spec.name for spec in stages]
    stages += [
        StageSpec(
            "few_shot",
            _use_inference_graph(reranker_stage.FewShotStage),
            inputs=predictor_inputs,
            is_enabled=lambda recipe, data: recipe.text or len(data.final_data.dataset.few_shot) > 0,
            get_time_fraction=lambda recipe: recipe.reranker_time_fraction * reranker_stage.get_few_shot_ratio(recipe),
            measure_required_seconds=_use_inference_graph(reranker_stage.measure_few_shot_seconds),
        ),
        StageSpec(
            "reranker",
            _use_inference_graph(reranker_stage.RerankerStage),
            inputs=predictor_inputs,
            is_checkpointed=False,  # The model is saved next.
            get_time_fraction=lambda recipe: recipe.reranker_time_fraction,
            measure_required_seconds=_use_inference_graph(reranker_stage.measure_reranker_seconds),
        ),
    ]
    validate_base_models(spec.name for spec in stages)
    return stages


def list_base_model_stages() -> list[str]:
    """Return the names of the stages that train a supervised model."""
    return [spec.name for spec in list_stages() if spec.group == BASE_MODEL_GROUP]


def _use_inference_graph[T](function: Callable[[StageContext], T]) -> Callable[[StageContext], T]:
    """Return `function` on the graph that the model answers on, which need not be the one that it trained on."""
    return lambda context: function(context.to_inference_graph())


def _declare_base_model_stage(model: type[TrainableBaseModel]) -> StageSpec:
    return StageSpec(
        model.name,
        partial(build_base_model_stage, model),
        inputs=["relation_text", "rules", "text_features"] if model.uses_text else ["relation_text", "rules"],
        settings=[*model.settings, model.steps_setting] if model.steps_setting else model.settings,
        is_enabled=lambda recipe, _: model.is_trained(recipe),
        group=BASE_MODEL_GROUP,
        get_time_fraction=Recipe.get_base_model_time_fraction,
    )


class Pipeline:
    """Runs stages on one dataset, and reuses a stage's output for all recipes that agree on the stage's settings."""

    def __init__(
        self,
        dataset: Dataset,
        device: str = "cpu",
        warm_start: WarmStart | None = None,
        hardware: Hardware | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        """`device` is that of the stages that run in this process. `hardware` determines the "auto" sizes.

        The `target_relations` and `hold_out` of `recipe` determine the held-out facts, so later recipes must agree.
        """
        self.hardware = hardware or Hardware(device.partition(":")[0], count_usable_cpus())
        targets = TargetRelations.from_recipe(resolve_targets(recipe, dataset), dataset) if recipe else NO_TARGETS
        self.dataset = dataset
        self.data = TrainingData.from_dataset(dataset, warm_start, targets)
        if recipe:
            build_path_filter(recipe, self.data.dataset, self.data.graph)  # Refuses an unknown type before training.
        if len((split := self.data.final_data.split).supplement):
            log.info(
                f"Only {len(split.held_out)} target facts can be held out, so the reranker is also fitted on up to "
                f"{len(split.supplement):,} facts of other relations."
            )
        self.device = device
        self._text_revisions = TextRevisions()
        self._cache: dict[str, StageOutput] = {}

    def fork(self, device: str) -> Pipeline:
        """Return a pipeline on `device` with the same data and resolved settings, and an empty cache."""
        pipeline = copy.copy(self)
        pipeline.device = device
        pipeline._cache = {}
        return pipeline

    def resolve_recipe(self, recipe: Recipe) -> ResolvedRecipe:
        """Pin the revision of `text_model`, and resolve the settings that depend on the graph."""
        recipe = resolve_targets(adapt_recipe(recipe, self.dataset), self.data.dataset)
        if TargetRelations.from_recipe(recipe, self.data.dataset) != self.data.targets:
            raise KgrlError("target_relations and hold_out select the held-out facts, so a search cannot vary them.")
        pinned_recipe = self._text_revisions.pin_revision(recipe, self.data.initial_states)
        validation_facts = self.data.validation_splits.reranker[:AUTO_CONFIG_FACT_COUNT]
        return resolve_auto_options(
            pinned_recipe, self.data.graph, validation_facts, self.hardware, self.data.edge_masking.edge_mixture
        )

    def run_stages(
        self,
        recipe: Recipe,
        stage_names: Iterable[str] | None = None,
        budget: Budget | None = None,
        *,
        checkpoints: CheckpointStore | None = None,
        observer: StageObserver | None = None,
        reservation: Reservation | None = None,
        outputs: Mapping[str, StageOutput] | None = None,
        after_search: bool = False,
        elapsed_seconds: float = 0,
    ) -> StageContext:
        """Run the stages in `stage_names`, by default all, and their inputs. They share the deadline of `budget`.

        They run side by side on `reservation`, or else in turn in this process. A stage that is disabled, cached or in
        `outputs` is skipped, and one in `checkpoints` continues. The metrics' "elapsed" starts at `elapsed_seconds`.
        """
        stopwatch = Stopwatch()
        budget = budget or UNLIMITED
        for metadata in checkpoints.read_metadata() if checkpoints else []:
            if first_recipe := metadata.get("recipe"):  # The hardware and the text model's branch may have changed.
                self._text_revisions.restore_revision(recipe.text_model, first_recipe["text_model"])
                recipe = recipe.resolve(first_recipe)
        recipe = self.resolve_recipe(recipe)
        text_source = self._text_revisions.get_source(recipe.text_model)
        context = StageContext(recipe, self.data, text_source, self.device, budget.has_deadline, after_search, {})
        enabled_specs = [spec for spec in list_stages() if spec.is_enabled(recipe, self.data)]
        specs = _select_stages(enabled_specs, stage_names)
        for spec in specs:
            if output := (outputs or {}).get(spec.name) or self._cache.get(spec.compute_cache_key(recipe)):
                context.outputs[spec.name] = output
        pending_specs = [spec for spec in specs if spec.name not in context.outputs]
        runner = StageRunner(
            context, enabled_specs, budget, reservation, checkpoints, observer, elapsed_seconds, stopwatch
        )
        runner.run_stages(pending_specs)
        context.outputs = {spec.name: context.outputs[spec.name] for spec in specs}  # Not in the order of completion.
        context.recipe = recipe.with_overrides(context.step_counts)
        for spec in pending_specs:
            if spec.settings is not None:  # Under the requested step count, and under the one that ran.
                self._cache[spec.compute_cache_key(recipe)] = context.outputs[spec.name]
                self._cache[spec.compute_cache_key(context.recipe)] = context.outputs[spec.name]
        return context

    def build_inputs(self, recipe: Recipe) -> TrainingInputs:
        """Run the stages that the policy depends on, and return its inputs."""
        return self.run_stages(recipe, POLICY_INPUTS).build_policy_inputs()

    def build_model(
        self,
        recipe: Recipe,
        policy_state: ArrayDict,
        history: History,
        budget: Budget | None = None,
        after_search: bool = False,
        reservation: Reservation | None = None,
    ) -> ModelBundle:
        """Run all stages but the policy's, whose weights and per-epoch metrics are given."""
        outputs = {"policy": build_policy_output(recipe, policy_state, history)}
        context = self.run_stages(
            recipe, None, budget, outputs=outputs, after_search=after_search, reservation=reservation
        )
        return context.build_bundle()


def _select_stages(specs: Sequence[StageSpec], stage_names: Iterable[str] | None) -> list[StageSpec]:
    """Return those of `specs` that are in `stage_names`, and their ancestors."""
    if stage_names is None:
        return list(specs)
    ancestors = find_ancestors(specs)
    names = set(stage_names)
    names.update(*[ancestors.get(name, ()) for name in names])
    return [spec for spec in specs if spec.name in names]
