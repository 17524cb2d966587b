"""The interface between a training stage and the pipeline that runs, checkpoints and caches it."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kgrl.base_models.protocol import ComponentStates
from kgrl.base_models.registry import reindex_entities
from kgrl.budget import Budget
from kgrl.data.inductive import TRAINING_GRAPH_FILE, summarize_training_graph
from kgrl.envs.evidence_reward import build_path_filter
from kgrl.errors import KgrlError
from kgrl.evaluation.evaluator import EvaluationResult
from kgrl.graph.rules import RuleIndex
from kgrl.nn.policy import ModelDimensions
from kgrl.nn.reindexing import NO_EMBEDDING
from kgrl.nn.tensor_utils import ArrayDict
from kgrl.nn.text_features import TextFeatures
from kgrl.recipe import Recipe, ResolvedRecipe
from kgrl.serialization import ModelBundle
from kgrl.trainers.training_data import TrainingData
from kgrl.trainers.training_inputs import TrainingInputs
from kgrl.trainers.worker_pool import WorkerPool

StageState = dict[str, ArrayDict]
History = list[dict[str, Any]]
"""The metrics of each interval of a stage, as JSON values. "seconds" and "validation_seconds" are its costs."""
INFERENCE_TEXT = "inference_text"
"""The component that replaces "text" on the inference graph."""


class DivergenceError(KgrlError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "Training diverged: the loss or the weights are no longer finite numbers. "
            "Train again with a lower learning_rate or entity_learning_rate."
        )


@dataclass(frozen=True)
class StageOutput:
    components: ComponentStates
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The step counts that the stage ran, as recipe overrides that reproduce it."""
    history: History = field(default_factory=list)
    is_saved: bool = True
    """Whether `components` are part of the model. If not, only later stages read them."""
    held_out: EvaluationResult | None = None
    """The model's evaluation, from the last stage."""


class DurationRange(NamedTuple):
    """The measured range of a stage's time."""

    min_seconds: float
    """What it takes even without a budget."""
    max_seconds: float
    """What it takes to use all of its data."""


class Stage(ABC):
    """A computation in `interval_count` intervals, which can be saved and restored between any two of them."""

    interval_count = 1

    def __init__(self) -> None:
        self.history: History = []

    @property
    def remaining_intervals(self) -> int:
        return max(self.interval_count - len(self.history), 0)

    def get_interval_weights(self) -> list[float]:
        """Return the time that each remaining interval should get, relative to an equal share of the stage's."""
        return [1.0] * self.remaining_intervals

    def start(self) -> None:  # noqa: B027 - optional
        """Start the stage's processes, so that this is not charged to the budget of its next interval."""

    @abstractmethod
    def run_interval(self, budget: Budget) -> None:
        """Run the next interval and append its metrics to `history`. A fixed step count overrides `budget`."""

    def validate_interval(self) -> None:  # noqa: B027 - optional
        """Add validation metrics to the last interval's."""

    @abstractmethod
    def state_dict(self) -> StageState:
        """Return the state that, with `history`, determines the remaining intervals and the output."""

    @abstractmethod
    def load_state_dict(self, state: StageState) -> None: ...

    @abstractmethod
    def get_output(self) -> StageOutput:
        """Return the result of the intervals so far."""

    def close(self) -> None:  # noqa: B027 - optional
        """Release the stage's resources."""


class SingleIntervalStage(Stage):
    """A stage whose state is the components that `compute_components` returns."""

    def __init__(self, context: StageContext) -> None:
        super().__init__()
        self.context = context
        self.components: ComponentStates = {}

    @abstractmethod
    def compute_components(self, budget: Budget) -> tuple[ComponentStates, History]:
        """Return the components, and the metrics of the training loop if there is one."""

    def run_interval(self, budget: Budget) -> None:
        self.components, history = self.compute_components(budget)
        self.history = history or [{}]
        self.history[-1]["seconds"] = budget.elapsed_seconds

    def state_dict(self) -> StageState:
        return self.components

    def load_state_dict(self, state: StageState) -> None:
        self.components = state

    def get_output(self) -> StageOutput:
        return StageOutput(self.components, history=self.history)


@dataclass
class StageContext:
    """What a stage reads: the settings, the data, and the outputs of the stages in its `StageSpec.inputs`.

    The pipeline returns one with the outputs of all stages that ran.
    """

    recipe: ResolvedRecipe
    data: TrainingData
    text_source: str
    """The directory or name from which to load `recipe.text_model`."""
    device: str
    has_time_limit: bool
    after_search: bool
    """Whether a search has used `validation_splits.trials`."""
    outputs: dict[str, StageOutput]
    workers: WorkerPool = field(default_factory=WorkerPool)
    """This stage's share of the run's CPU workers."""
    runner_count: int = 0
    """The number of CPUs that are reserved for the policy's env runners."""
    measured_seconds: dict[str, DurationRange] = field(default_factory=dict)
    """The results of `StageSpec.measure_required_seconds` that several stages share."""

    @property
    def rules(self) -> RuleIndex:
        return RuleIndex(**self.outputs["rules"].components["rules"])

    @cached_property
    def text_features(self) -> TextFeatures:
        return TextFeatures(**self.outputs["text_features"].components["text"])

    @property
    def relation_text_RT(self) -> np.ndarray:
        return self.outputs["relation_text"].components["relation_text"]["text_RT"]

    @property
    def dimensions(self) -> ModelDimensions:
        graph = self.data.graph
        return ModelDimensions(graph.num_entities, graph.num_directed_relations, self.relation_text_RT.shape[1])

    @property
    def step_counts(self) -> dict[str, Any]:
        return {name: value for output in self.outputs.values() for name, value in output.settings.items()}

    def to_inference_graph(self) -> StageContext:
        """Return the context of `data.inference`, in which no entity has a trained embedding, or else this one."""
        if self.data.inference is None:
            return self
        row_N = np.full(self.data.inference.graph.num_entities, NO_EMBEDDING)
        outputs = {}
        for name, output in self.outputs.items():
            components = dict(reindex_entities(output.components, row_N))
            if INFERENCE_TEXT in components:
                components["text"] = components.pop(INFERENCE_TEXT)
            outputs[name] = replace(output, components=components)
        return replace(self, data=self.data.inference, outputs=outputs)

    def build_bundle(self) -> ModelBundle:
        """Return the model, once all stages have run. Its graph has all training facts, including the held-out ones."""
        if self.data.inference:
            bundle = self.to_inference_graph().build_bundle()
            summary = json.dumps(summarize_training_graph(bundle.dataset, self.data.dataset), indent=1)
            return replace(bundle, training_files=bundle.training_files | {TRAINING_GRAPH_FILE: summary.encode()})

        from kgrl.report.plots import plot_learning_curve  # The learners do not need Matplotlib.

        history = self.outputs["policy"].history
        stage_histories = {name: output.history for name, output in self.outputs.items() if name != "policy"}
        training_files = {
            "history.json": json.dumps(history, indent=1).encode(),
            "stages.json": json.dumps(stage_histories, indent=1).encode(),
            "curve.png": plot_learning_curve(history, stage_histories),
        }
        components = self.collect_components()
        components |= {name: state for name, state in self.data.initial_states.items() if name == "marks"}
        held_out = self.outputs["reranker"].held_out
        return ModelBundle(self.data.dataset, self.recipe, self.dimensions, components, held_out, training_files)

    def collect_components(self) -> ComponentStates:
        """Return the model's components that exist so far."""
        saved_outputs = [output for output in self.outputs.values() if output.is_saved]
        return {name: state for output in saved_outputs for name, state in output.components.items()}

    def build_policy_inputs(self) -> TrainingInputs:
        data = self.data
        return TrainingInputs(
            self.recipe,
            data.graph,
            data.edge_masking,
            self.rules,
            self.relation_text_RT,
            self.outputs["kge"].components["kge"] if "kge" in self.outputs else {},
            data.validation_splits,
            data.filter_graph,
            data.initial_states.get("policy"),
            build_path_filter(self.recipe, data.dataset, data.graph),
        )


class StageSpec(NamedTuple):
    """The declaration of a stage."""

    name: str
    build_stage: Callable[[StageContext], Stage]
    inputs: Sequence[str] = ()
    """The earlier stages whose outputs it reads, if they are enabled."""
    settings: Sequence[str] | None = None
    """The recipe keys that determine its output, which are its cache key. None: all of them; it is not cached."""
    is_enabled: Callable[[Recipe, TrainingData], bool] = lambda *_: True
    is_checkpointed: bool = True
    """If not, a resumed run repeats it."""
    group: str | None = None
    """The stages of one group that run on the same learner share one time fraction."""
    loads_text_model: bool = False
    """Whether it reads the files in `StageContext.text_source`, which are then sent to its learner."""
    get_time_fraction: Callable[[Recipe], float] | None = lambda _: 0.0
    """Its fraction of a time limit; 0 if it has no budget. None: the fraction that the other stages leave."""
    measure_required_seconds: Callable[[StageContext], DurationRange] | None = None
    """Measure the time that it needs, so that earlier stages can use the rest. Its inputs may be partly trained."""

    def compute_cache_key(self, recipe: Recipe) -> str:
        """Return a key that is equal for recipes that agree on `settings`, and is valid in a file name."""
        values = [getattr(recipe, setting) for setting in self.settings or ()]
        return f"{self.name}-{hashlib.sha256(repr(values).encode()).hexdigest()[:16]}"
