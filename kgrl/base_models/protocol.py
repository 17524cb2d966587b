"""The interface through which training, serialization, `add` and the predictor use every base model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch

from kgrl.data.dataset import NO_FACTS
from kgrl.graph.csr import Graph, to_bidirectional_edges
from kgrl.graph.queries import EdgeMasking
from kgrl.graph.rules import RuleIndex
from kgrl.graph.targets import UNIFORM_EDGES, EdgeMixture
from kgrl.nn.policy import ModelDimensions
from kgrl.nn.reindexing import reindex_rows
from kgrl.nn.tensor_utils import ArrayDict
from kgrl.nn.text_features import TextFeatures
from kgrl.nn.training_loop import TrainingLoop
from kgrl.ranking.beam_search import NO_FORCED_TARGETS
from kgrl.ranking.features import BASE_SCORES_TOP_K, CandidateBatch, FeatureColumns
from kgrl.ranking.ranks import compute_filtered_ranks
from kgrl.ranking.sparse_scores import SparseScores
from kgrl.recipe import Recipe, ResolvedRecipe

ComponentStates = dict[str, ArrayDict]
"""A model's arrays by component. Each component is saved as one safetensors file."""
VALIDATION_COST_FRACTION = 0.01
MIN_VALIDATION_QUERIES = 32
MAX_GPU_VALIDATION_QUERIES = 512
"""A GPU's training has many samplers, but the graph work of its validation has one CPU."""
CPU_VALIDATION_BATCH_SIZE, GPU_VALIDATION_BATCH_SIZE = 32, 256


class InferenceContext(NamedTuple):
    """What a base model is loaded from."""

    recipe: ResolvedRecipe
    dimensions: ModelDimensions
    components: ComponentStates
    graph: Graph
    rules: RuleIndex
    text_features: TextFeatures | None
    candidate_mask_N: np.ndarray
    """Which entities of the vocabulary can be answers."""
    device: str = "cpu"


@dataclass(frozen=True)
class TrainingContext:
    """What a base model is trained from."""

    recipe: ResolvedRecipe
    graph: Graph
    """The training facts, without the held-out ones."""
    edge_masking: EdgeMasking
    """Its `edge_mixture` favors the target relations."""
    rules: RuleIndex
    valid_facts: np.ndarray
    """The dataset's validation split. Only its relation frequencies may influence training."""
    monitoring_facts: np.ndarray
    """The held-out facts of the validation curve."""
    filter_graph: Graph
    text_features: TextFeatures | None = None
    """Set for a base model with `uses_text`."""
    device: str = "cpu"
    rejected_edges: np.ndarray = field(default_factory=lambda: NO_FACTS)
    """Known false facts, in both directions. The ranking head is fitted on others."""


class ProposalRequest(NamedTuple):
    """A batch of queries (source, directed relation)."""

    graph: Graph
    """May lack edges of the graph that the base model was loaded with, as in `ask --avoid`."""
    source_Q: np.ndarray
    relation_Q: np.ndarray
    candidate_keys: np.ndarray = NO_FORCED_TARGETS
    """The ascending packed keys of the candidates so far. A base model that scores only some entities adds these."""
    top_k: int = BASE_SCORES_TOP_K
    """The number of scores to return for each query, if the base model scores every entity."""
    has_text_model: bool = False
    """Whether a base model uses text. If so, `graph` includes the entities that have no edges."""


@dataclass(frozen=True)
class Proposal:
    """One base model's result for a `ProposalRequest`."""

    scores: SparseScores
    """Log-probabilities. The entities with the highest become candidates."""
    compute_features: Callable[[CandidateBatch], FeatureColumns] = lambda _: {}
    """Returns the model's `feature_columns` for the union of all base models' candidates."""


class BaseModel(ABC):
    """The class describes a base model, and an instance is a loaded one. Several threads call an instance at once."""

    name: ClassVar[str]
    """Names its metrics and its two standard features: `{name}`, the log-probability, and `{name}_rank`."""
    display_name: ClassVar[str]
    """Follows "the" in its metrics' descriptions and in the error for diverged training, as in "KGE model"."""
    report_key: ClassVar[str | None] = None
    """Its key under "alone" in the result of `evaluate`, if that is not `name`."""
    component_names: ClassVar[tuple[str, ...]]
    """The components that a saved model must have. The first holds the network's weights."""
    entity_tables: ClassVar[tuple[str, ...]] = ()
    """The keys of the weights that have one row for each entity."""
    feature_columns: ClassVar[tuple[str, ...]] = ()
    """The names of its features, apart from the two standard ones."""
    proposal_order: ClassVar[int] = 1
    """Base models propose in ascending order, and each is given the candidates of the earlier ones."""
    uses_text: ClassVar[bool] = False
    """Whether it reads the entities' text, and so can score an entity that has no edges."""

    @classmethod
    @abstractmethod
    def is_enabled(cls, recipe: Recipe) -> bool:
        """Return whether a model trained with `recipe` includes this base model."""

    @classmethod
    @abstractmethod
    def load(cls, context: InferenceContext) -> Self:
        """Return the base model with the weights in `context.components`, on `context.device`."""

    @abstractmethod
    def propose_candidates(self, request: ProposalRequest) -> Proposal:
        """Score entities as answers to the queries of `request`. It runs without gradients."""

    def with_graph(self, graph: Graph) -> Self:
        """Return the instance for requests on the subgraph `graph`. Override it if the instance stores the graph."""
        return self

    @classmethod
    def reindex_entities(cls, components: ComponentStates, row_N: np.ndarray) -> ComponentStates:
        """Return the changed components, in which entity `i` has the old row `row_N[i]`, or 0 for `NO_EMBEDDING`."""
        weights = components[cls.component_names[0]]
        return {cls.component_names[0]: weights | {key: reindex_rows(weights[key], row_N) for key in cls.entity_tables}}

    @classmethod
    def fit_new_entities(
        cls, recipe: ResolvedRecipe, components: ComponentStates, graph: Graph, new_entities: np.ndarray
    ) -> ComponentStates:
        """Return the components that change when `add` fits the rows of `new_entities` to their edges in `graph`.

        The entity tables are fresh from `reindex_entities`, and may be modified in place.
        """
        return {}

    @classmethod
    def update_cache(
        cls,
        recipe: ResolvedRecipe,
        dimensions: ModelDimensions,
        components: ComponentStates,
        graph: Graph,
        stale_entities: np.ndarray | None = None,
    ) -> ComponentStates:
        """Return those components derived from the weights and `graph` that are missing or stale in `components`.

        With `stale_entities`, the caches were reindexed for `graph`, and only the rows of those entities are stale.
        """
        return {}


@torch.no_grad()
def compute_filtered_mrr(model: BaseModel, edges: np.ndarray, graph: Graph, filter_graph: Graph, device: str) -> float:
    """Return the MRR of `model` alone on the targets of `edges`, which must be in the vocabulary of `graph`."""
    batch_size = CPU_VALIDATION_BATCH_SIZE if device == "cpu" else GPU_VALIDATION_BATCH_SIZE
    ranks = []
    for batch in np.array_split(edges, math.ceil(len(edges) / batch_size)):
        proposal = model.propose_candidates(ProposalRequest(graph, batch[:, 0], batch[:, 1]))
        ranks.append(compute_filtered_ranks(proposal.scores, batch, filter_graph))
    return float(np.mean(1 / np.concatenate(ranks)))


MAX_TARGET_EPOCHS = 20
"""A time limit extends training to at most this many epochs over the target edges. Validation MRR falls after that."""


class DefaultSteps(NamedTuple):
    """The default step count of a network, in terms of epochs over the graph's edges."""

    epochs: float
    min_steps: int
    max_steps: int
    time_limit_multiplier: int
    """Under a time limit, the network trains for up to this many times as many steps. More would overfit."""
    gpu_multiplier: int = 1
    """A GPU trains for this many times as many epochs."""
    counts_target_edges: bool = False
    """Whether an epoch covers the target relations only, as for a network that trains on `sample_queries`."""

    def get_step_count(
        self,
        graph: Graph,
        batch_size: int,
        has_time_limit: bool,
        device: str = "cpu",
        target_edges: EdgeMixture = UNIFORM_EDGES,
    ) -> int:
        edge_count = target_edges.count_epoch_edges(graph) if self.counts_target_edges else graph.num_edges
        multiplier = 1 if device == "cpu" else self.gpu_multiplier
        step_count = max(math.ceil(multiplier * self.epochs * edge_count / batch_size), self.min_steps)
        if not has_time_limit:
            return min(step_count, multiplier * self.max_steps)
        extended_count = step_count * self.time_limit_multiplier
        if self.counts_target_edges and target_edges.pools:
            return min(extended_count, max(step_count, MAX_TARGET_EPOCHS * edge_count // batch_size))
        return extended_count


class TrainableBaseModel(BaseModel):
    """A base model that the pipeline trains with a `TrainingLoop`, before the policy."""

    settings: ClassVar[tuple[str, ...]] = ("max_hops", "seed")
    """The settings that training depends on, except `steps_setting`. Trials that agree on them share the weights.

    The default lists those that `TrainingContext.rules` depends on.
    """
    steps_setting: ClassVar[str | None] = None
    """The setting that holds its step count. Without one, the step count is always "auto"."""
    default_steps: ClassVar[DefaultSteps]
    """Determines the step count when the requested one is "auto"."""

    @classmethod
    @abstractmethod
    def get_batch_size(cls, recipe: ResolvedRecipe) -> int:
        """Return the number of edges in one training step."""

    @classmethod
    @abstractmethod
    def build_trainer(cls, context: TrainingContext) -> BaseModelTrainer:
        """Return the trainer of a new network, initialized from `context.recipe.seed`."""

    @classmethod
    def is_enabled(cls, recipe: Recipe) -> bool:
        """Return whether `recipe` has a reranker (`judge`) and does not set the step count to 0."""
        return recipe.judge and (cls.steps_setting is None or getattr(recipe, cls.steps_setting) != 0)

    @classmethod
    def is_trained(cls, recipe: Recipe) -> bool:
        """Return whether a run with `recipe` trains this base model, even if the saved model does not include it."""
        return cls.is_enabled(recipe)

    @classmethod
    def get_default_steps(cls, recipe: ResolvedRecipe) -> DefaultSteps:
        return cls.default_steps

    @classmethod
    def estimate_queries_per_step(cls, recipe: ResolvedRecipe, graph: Graph) -> float:
        """Return the number of queries for which `propose_candidates` costs as much as one training step."""
        return 2 * cls.get_batch_size(recipe)


@dataclass(frozen=True)
class BaseModelTrainer:
    model: TrainableBaseModel
    """An instance that scores with `loop.model` itself, on `context.device`."""
    loop: TrainingLoop
    context: TrainingContext
    fixed_components: ComponentStates = field(default_factory=dict)
    """The components after the first in `model.component_names`."""

    def compute_validation_mrr(self) -> float | None:
        """Return the filtered MRR of the base model alone, or None without facts. It draws no random numbers."""
        edges = self._select_validation_edges()
        if not len(edges):
            return None
        context = self.context
        self.loop.model.eval()
        try:
            return compute_filtered_mrr(self.model, edges, context.graph, context.filter_graph, context.device)
        finally:
            self.loop.model.train()

    def _select_validation_edges(self) -> np.ndarray:
        """Return queries that cost `VALIDATION_COST_FRACTION` of the first interval, the same after each interval."""
        graph = self.context.graph
        queries_per_step = self.model.estimate_queries_per_step(self.context.recipe, graph)
        query_count = int(VALIDATION_COST_FRACTION * queries_per_step * sum(self.loop.interval_steps[:1]))
        if self.context.device != "cpu":
            query_count = min(query_count, MAX_GPU_VALIDATION_QUERIES)
        edges = to_bidirectional_edges(self.context.monitoring_facts[: max(query_count, MIN_VALIDATION_QUERIES) // 2])
        return edges[graph.is_in_vocabulary(edges[:, 0], edges[:, 1])]
