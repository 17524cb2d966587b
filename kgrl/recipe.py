"""The settings of a training run. The packaged values are in `tune_configs/recipes`."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from kgrl.errors import KgrlError, format_suggestion

UnitInterval = Annotated[float, Field(ge=0, le=1)]
TimeFraction = Annotated[float, Field(gt=0, lt=1)]
Auto = Literal["auto"]
HoldOut = Literal["facts", "heads", "tails"]
NUM_INTERVALS = 10
"""A supervised base model trains in this many intervals, each at a lower learning rate than the last."""
KGE_BATCH_SIZES = {"complex": 1024, "conve": 512}
CPU_DEFAULTS = {
    "questions_per_update": 256,
    "kge_negatives": 512,
    "kge_penalty_weight": 0.2,
    "gnn_batch_size": 32,
    "frequent_candidates": 0,
}
"""What "auto" means on a CPU, and in a saved model that predates the setting."""
MAX_EVIDENCE_MISS_WEIGHT = 0.01
"""With a higher `miss_weight`, a miss could earn more than the evidence reward of a hit."""
BUDGET_KEYS = (
    "epoch_updates",
    "scorer_updates",
    "surveyor_updates",
    "judge_facts",
    "reader_updates",
    "matcher_updates",
    "lessons",
)
"""The settings that determine the length of a run."""
ARCHITECTURE_KEYS = (
    "width",
    "layers",
    "heads",
    "max_hops",
    "text_model",
    "scorer",
    "scorer_width",
    "surveyor_layers",
    "gnn_hidden_dim",
    "text_encoder",
    "text_width",
    "trait_memories",
    "generator",
)
"""The settings that determine the shapes of the weights."""
_IntervalSteps = Annotated[tuple[NonNegativeInt, ...], Field(min_length=NUM_INTERVALS, max_length=NUM_INTERVALS)]
StepCount = NonNegativeInt | _IntervalSteps | Auto
_RewardExponent = Annotated[float, Field(ge=0, le=4)]
_HopCount = Annotated[int, Field(ge=1, le=8)]
_BeamWidth = Annotated[int, Field(ge=1, le=4096)]
_CandidateCount = Annotated[int, Field(ge=0, le=1024)]
_KGEWidth = Annotated[int, Field(ge=8, le=4096, multiple_of=8)]
_KGEBatchSize = Annotated[int, Field(ge=2, le=2**20)]
_SubgraphSize = Annotated[int, Field(ge=2, le=4096)]
_GNNLayerCount = Annotated[int, Field(ge=1, le=16)]
_GNNBatchSize = Annotated[int, Field(ge=1, le=65_536)]


class ScheduleSegment(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The values that replace a recipe's own in the epochs up to `last_epoch`, which counts from 1."""

    last_epoch: PositiveInt
    cycle_length: PositiveInt
    kl_weight: NonNegativeFloat
    raw_entity_weight: UnitInterval


class Recipe(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False):
    """The requested settings, some of which may be "auto"."""

    target_relations: tuple[str, ...]
    """The relations that training, the held-out facts and calibration are for, or [] for all. `--target` sets it."""
    hold_out: HoldOut
    """Hold out single "facts", or all target facts of some "heads" or "tails". `--hold-out` sets it."""

    max_hops: _HopCount | Auto
    """Maximum path length, in edges. "auto": 3 to 5, by the distance to the held-out answers."""
    negative_actions: int = Field(ge=0, le=1000)
    """Negative edges sampled for each state in training."""
    beam_width: _BeamWidth | Auto
    """Partial paths that beam search keeps for each query. "auto": 64, or down to 24 where hubs are large."""
    ranking: Literal["sum", "best"]
    """Whether the policy scores an answer by the summed probability of its paths, or by its best path."""

    width: int = Field(ge=2, le=2048, multiple_of=2)
    """Dimension of the policy's entity and relation embeddings. The transformer's is twice this."""
    layers: int = Field(ge=1, le=24)
    """Transformer layers."""
    heads: PositiveInt
    """Attention heads in the transformer."""
    text_model: str = Field(min_length=1)
    """Encodes relation text, and with `text` entity text: a Hugging Face `NAME[@REVISION]`, a directory, or "none"."""
    raw_entity_weight: UnitInterval | Literal["by_degree"]
    """λ, weight of the raw entity embedding against the GAT's. "by_degree": 0 from 3 facts per entity, else 0.5."""
    encoder: bool
    """Encode each step with text attention, the GRU, the GAT and the gate. If false, use its two raw embeddings."""
    gat_neighbours: int = Field(ge=1, le=1000)
    """Maximum number of neighbors that the GAT samples for an entity."""
    missing_vector_rate: float = Field(ge=0, lt=1)
    """Entity dropout: the fraction of entities that each batch treats as unseen."""

    scorer: Literal["complex", "conve"]
    """The knowledge graph embedding (KGE) model, which shapes the reward and gives the reranker features."""
    scorer_width: _KGEWidth | Auto
    """Embedding dimension of the KGE model. "auto": 256, or 1,024 on a GPU, and down to 64 with many entities."""
    scorer_updates: StepCount
    """KGE training steps, in total or for each of ten intervals. "auto": by the time limit, or by graph size."""
    kge_batch_size: _KGEBatchSize | Auto
    """Edges in each KGE training step. "auto": 1,024 for ComplEx, or 4,096 on a GPU, and 512 for ConvE."""
    kge_learning_rate: PositiveFloat
    """Peak learning rate of the KGE model (Adagrad). ConvE's other layers use Adam, at a hundredth of it."""
    kge_negatives: PositiveInt | Auto
    """Sample size of the KGE model's sampled softmax over entities. "auto": 512, or 4,096 on a GPU."""
    kge_penalty_weight: NonNegativeFloat | Auto
    """ComplEx's N3 coefficient, before a division by a power of the mean degree. "auto": 0.2, or 0.35 on a GPU."""
    kge_relation_weight: NonNegativeFloat
    """Weight of ComplEx's auxiliary loss, which predicts an edge's relation from its two entities."""
    miss_weight: UnitInterval
    """Scales the shaped reward of a walk that misses the answer."""

    evidence_weight: _RewardExponent | Auto
    """Multiplies the next four exponents. With 0 every hit earns 1. "auto": 1, or 0 if `miss_weight` is above 0.01."""
    good_path_weight: _RewardExponent
    """Exponent of a hit's reward term that is 1 for a good path, and otherwise 0.05."""
    precision_weight: _RewardExponent
    """Exponent of the term for its rule's whole-graph precision."""
    specificity_weight: _RewardExponent
    """Exponent of the term that penalizes each inner entity whose degree is above the mean."""
    novelty_weight: _RewardExponent
    """Exponent of the term that divides a rule's reward among the walks that reach one answer by it."""
    constraint_weight: _RewardExponent
    """Exponent of the term that is 0.1 for a hit that violates `path_types` or `path_max_degree`."""
    path_types: Annotated[tuple[str, ...], BeforeValidator(lambda types: [types] if isinstance(types, str) else types)]
    """The entity type or types that the policy learns to pass through, as `ask --via` requires, or [] for any."""
    path_max_degree: Annotated[int, Field(ge=2)] | Literal["none"]
    """The largest degree that the policy learns to pass through, as with `ask --max-degree`: 2 or more, or "none"."""

    judge: bool
    """Rerank the candidates of all base models. If false, the policy's ranking is final and there is no GNN."""
    judge_facts: NonNegativeInt | Auto
    """Held-out facts that the reranker is trained on. "auto": its whole split, or what fits the time limit."""
    frequent_candidates: _CandidateCount | Auto
    """A relation's most frequent answers that are always candidates. "auto": 48 with an `inference` file, else 0."""
    completeness: Annotated[float, Field(gt=0, le=1)] | Auto
    """The fraction of all true facts that the graph has, which scales every confidence. "auto" estimates it."""
    vicinity_size: _SubgraphSize | Auto
    """Entities in the GNN's query subgraph. "auto": 32 to 192, fewer on a denser graph, more on a GPU."""
    surveyor_layers: _GNNLayerCount | Auto
    """Message-passing layers of the GNN (NBFNet). "auto": `max_hops`, at least 4, and one more on a GPU."""
    surveyor_updates: StepCount
    """GNN training steps, in the format of `scorer_updates`. 0 disables the GNN."""
    gnn_hidden_dim: int = Field(ge=2, le=1024)
    """Dimension of the GNN's node states. On a CPU, only multiples of 16 use the fast kernels."""
    gnn_batch_size: _GNNBatchSize | Auto
    """Queries in each GNN training step. "auto": 32, or 256 on a GPU."""
    gnn_learning_rate: PositiveFloat
    """Peak learning rate of the GNN (AdamW)."""

    text: bool
    """Also learn from the entities' names and descriptions. `--text` sets it."""
    text_encoder: Literal["pretrained", "words"]
    """Whether the meta-learner builds on `text_model`, or trains the paper's CNN on word embeddings."""
    text_width: int = Field(ge=5, le=1024)
    """Embedding dimension of the meta-learner."""
    text_loss: Literal["softmax", "hinge"]
    """A softmax of products over 192 negatives, or the paper's hinge loss on L1 distances with one negative."""
    trait_memories: int = Field(ge=0, le=4096)
    """Pairs of trait memories for the head and for the tail of a relation. 0 disables traits."""
    generator: bool
    """Train the TCVAE, which generates triples for data augmentation."""
    generated_triples: int = Field(ge=0, le=1024)
    """Generated triples added to each adaptation step."""
    facts_per_step: int = Field(ge=1, le=1024)
    """Facts in each inner-loop step of the meta-learner."""
    adaptation_steps: NonNegativeInt
    """Adaptation steps on a few-shot relation for each support fact, counting at most eight facts."""
    reader_rate: PositiveFloat
    """Learning rate of the meta-learner's inner loop (Adam)."""
    reptile_rate: float = Field(gt=0, le=2)
    """Peak outer step size of Reptile, which moves towards the mean of the weights adapted to eight relations."""
    reader_updates: StepCount
    """Reptile steps of the meta-learner, in the format of `scorer_updates`."""
    matcher_updates: StepCount
    """Steps of the text scorer, which ranks on trained relations, in the format of `scorer_updates`. 0 disables it."""
    lessons: NonNegativeInt | Auto
    """Episodes that the few-shot reranker is trained on. "auto": up to 240, or 1,200 with `text`."""

    demonstrations: PositiveInt
    """Paths retrieved for each fact in the seq2seq phase."""
    seq2seq_loss: Literal["log_sum", "mean"]
    """Maximize the log of the total probability of a fact's demonstrations, or their mean log-probability."""
    global_softmax_weight: NonNegativeFloat
    """Weight of the seq2seq softmaxes over all entities and all relations."""
    edge_softmax_weight: NonNegativeFloat
    """Weight of the seq2seq softmax over a state's actions."""
    entity_samples: PositiveInt
    """Sample size of the sampled softmax over entities. A graph with no more entities uses the full softmax."""
    walks_per_question: PositiveInt
    """Rollouts sampled for each query in the RL phase."""
    rl_loss: Literal["log_expected_reward", "reinforce"]
    """Maximize the log of each query's expected reward, or the mean reward."""
    kl_weight: NonNegativeFloat
    """γ, weight of the KL penalty against the reference policy, which is the policy at the end of the last phase."""
    kl_rl_epochs: NonNegativeInt
    """The KL penalty applies for this many epochs of an RL phase, and for all of a seq2seq phase."""
    kl_walks: PositiveInt
    """Successful trajectories replayed for the KL penalty in each step."""

    epochs: int = Field(ge=1, le=10_000)
    """Epochs in the whole run."""
    cycle_length: PositiveInt
    """Epochs in a cycle: first seq2seq, then RL."""
    pbt_schedule: tuple[ScheduleSegment, ...]
    """Earlier values of `cycle_length`, `kl_weight` and `raw_entity_weight`, as `tune --scheduler pbt` records them."""
    first_seq2seq_share: UnitInterval
    """Fraction of the first cycle that is seq2seq."""
    last_seq2seq_share: UnitInterval
    """Fraction of the last cycle that is seq2seq."""
    epoch_updates: PositiveInt | tuple[PositiveInt, ...] | Auto
    """Policy steps per epoch: one count, or one for each epoch. "auto": by the time limit, or by graph size."""
    questions_per_update: PositiveInt | Auto
    """Batch size of the policy, in queries. "auto": 256, or on a GPU 24 for each CPU, from 256 to 1,024."""
    learning_rate: PositiveFloat
    """Peak learning rate of the policy (AdamW). It warms up, then decays with each epoch."""
    entity_learning_rate: PositiveFloat
    """Peak learning rate of the policy's entity embeddings (Adagrad)."""
    rare_entity_edges: NonNegativeInt
    """The embedding of an entity with a degree below about this learns slowly, so that it cannot memorize its edges."""
    seed: int = Field(ge=0, lt=2**32)
    """Seed of all random number generators."""

    base_model_time_fraction: TimeFraction
    """Initial fraction of `--minutes` for the supervised base models: the KGE model, the GNN and the text models."""
    reward_kge_time_fraction: TimeFraction
    """Replaces `base_model_time_fraction` without `judge` and `text`, when the KGE model only shapes the reward."""
    reranker_time_fraction: TimeFraction
    """Fraction of `--minutes` reserved for the reranker, unless it needs less. The policy gets the remainder."""
    few_shot_time_fraction: TimeFraction
    """Fraction of the time after the policy's training that goes to the few-shot reranker, if there is one."""
    adaptive_time: bool
    """Give more of `--minutes` to a base model, or to a phase of the policy, whose validation MRR rises faster."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if 2 * self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide twice the width ({2 * self.width})")
        if self.hold_out != "facts" and not self.target_relations:
            raise ValueError(f'hold_out = "{self.hold_out}" needs a target relation. Add --target RELATION')
        last_epochs = [segment.last_epoch for segment in self.pbt_schedule] + [self.epochs]
        if last_epochs != sorted(set(last_epochs)):
            raise ValueError(f"pbt_schedule's last_epoch values must increase, and be below epochs ({self.epochs})")
        if isinstance(self.epoch_updates, tuple) and len(self.epoch_updates) != self.epochs:
            raise ValueError(f"epoch_updates lists {len(self.epoch_updates)} epochs, but epochs is {self.epochs}")
        if self.text_encoder == "words" and self.text_width % 5:
            raise ValueError(f'text_width ({self.text_width}) must be a multiple of the 5 attention heads of "words"')
        if not self.global_softmax_weight and not self.edge_softmax_weight:
            raise ValueError("global_softmax_weight and edge_softmax_weight cannot both be 0")
        final_fraction = self.reranker_time_fraction
        if self.text and self.judge:
            final_fraction /= 1 - self.few_shot_time_fraction
        if self.get_base_model_time_fraction() + final_fraction >= 1:
            raise ValueError("the time fractions of the base models and of the rerankers must sum to less than 1")
        return self

    def __eq__(self, other: object) -> bool:
        """Compare the settings only, so that a `ResolvedRecipe` equals the `Recipe` loaded from its TOML file."""
        return isinstance(other, Recipe) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Validate `settings`. Omitted settings come from the recipe `default`."""
        if cls.model_fields.keys() - settings.keys():
            settings = read_config("recipes", "default") | dict(settings)
        for key in settings.keys() - cls.model_fields.keys():
            raise KgrlError(f'No setting "{key}".{format_suggestion(key, list(cls.model_fields))}')
        try:
            return cls(**settings)
        except ValidationError as error:
            location = error.errors()[0]["loc"][:1]
            causes = dict.fromkeys(detail["msg"] for detail in error.errors() if detail["loc"][:1] == location)
            cause = "; or ".join(causes).replace("Input", "it").removeprefix("Value error, ")
            subject = f"setting {location[0]} = {settings[str(location[0])]!r}" if location else "settings"
            raise KgrlError(f"Bad {subject}: {cause}.") from None

    @classmethod
    def load(cls, source: str | Path | Recipe = "default") -> Recipe:
        """Load a packaged recipe by name, or a TOML file. Omitted settings come from `default`."""
        return Recipe.from_settings(
            source.model_dump() if isinstance(source, Recipe) else read_config("recipes", source)
        )

    def with_overrides(self, settings: Mapping[str, Any]) -> Self:
        return self.from_settings(self.model_dump() | dict(settings))

    def resolve(self, values: Mapping[str, Any]) -> ResolvedRecipe:
        """Return the recipe with `values` in place of those of its settings that are "auto" or "by_degree"."""
        overrides = {name: value for name, value in values.items() if getattr(self, name) in ("auto", "by_degree")}
        return ResolvedRecipe.from_settings(self.model_dump() | overrides)

    def for_epoch(self, epoch_index: int) -> Self:
        """Return the settings of the zero-based epoch `epoch_index`, with `pbt_schedule` applied."""
        segments = [segment for segment in self.pbt_schedule if epoch_index < segment.last_epoch]
        overrides = segments[0].model_dump(exclude={"last_epoch"}) if segments else {}
        return self.with_overrides(overrides | {"pbt_schedule": ()})

    def get_base_model_time_fraction(self) -> float:
        return self.base_model_time_fraction if self.judge or self.text else self.reward_kge_time_fraction

    def for_warm_start(self, settings: Mapping[str, Any]) -> Recipe:
        """Return the recipe for a warm start: nonzero `BUDGET_KEYS` are reset to "auto", then `settings` apply."""
        step_counts = {name: "auto" for name in BUDGET_KEYS if getattr(self, name)}
        resets: dict[str, Any] = {"pbt_schedule": ()}
        if not settings.get("target_relations", self.target_relations):
            resets["hold_out"] = "facts"  # The other values need a target relation.
        recipe = Recipe.load(self).with_overrides(step_counts | resets | dict(settings))
        if recipe.text_model == self.text_model.rpartition("@")[0]:  # The same name keeps its pinned revision.
            recipe = recipe.with_overrides({"text_model": self.text_model})
        if changed_keys := [name for name in ARCHITECTURE_KEYS if getattr(recipe, name) != getattr(self, name)]:
            raise KgrlError(f"A warm start cannot change {', '.join(changed_keys)}. Train a new model on the data.")
        return recipe

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump())


class ResolvedRecipe(Recipe, frozen=True):
    """The settings that models read. Only `completeness` and the `BUDGET_KEYS` of pending stages can be "auto"."""

    max_hops: _HopCount
    beam_width: _BeamWidth
    raw_entity_weight: UnitInterval
    scorer_width: _KGEWidth
    kge_batch_size: _KGEBatchSize
    vicinity_size: _SubgraphSize
    surveyor_layers: _GNNLayerCount
    questions_per_update: PositiveInt
    kge_negatives: PositiveInt
    kge_penalty_weight: NonNegativeFloat
    gnn_batch_size: _GNNBatchSize
    frequent_candidates: _CandidateCount
    evidence_weight: _RewardExponent

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        defaults = CPU_DEFAULTS | {"kge_batch_size": KGE_BATCH_SIZES.get(str(settings.get("scorer")))}
        miss_weight = settings.get("miss_weight")
        has_small_miss_reward = isinstance(miss_weight, int | float) and miss_weight <= MAX_EVIDENCE_MISS_WEIGHT
        # A recipe that lists the steps of each interval replays a run, which had no evidence reward if it omits that.
        is_replay = isinstance(settings.get("scorer_updates"), list | tuple)
        defaults["evidence_weight"] = 1.0 if has_small_miss_reward and not is_replay else 0.0
        return settings | {name: value for name, value in defaults.items() if settings.get(name) == "auto"}


def read_config(kind: Literal["recipes", "spaces"], source: str | Path) -> dict[str, Any]:
    """Parse the TOML file `source`, which is a path or the name of a packaged file of this `kind`."""
    packaged = {file.name.removesuffix(".toml"): file for file in (files("kgrl.tune_configs") / kind).iterdir()}
    file = packaged.get(source, Path(source)) if isinstance(source, str) else source
    if not file.is_file():
        raise KgrlError(
            f'No {kind[:-1]} "{source}".{format_suggestion(str(source), list(packaged))} '
            f"Give a TOML file or one of: {', '.join(sorted(packaged))}."
        )
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise KgrlError(f"{source} is not valid TOML: {error}") from error
