"""The entry points of `gymnasium.make` and `gymnasium.make_vec`, which build an environment from a user's data."""

from collections.abc import Mapping
from typing import Any, get_args

from kgrl.data import Data, Dataset, read
from kgrl.envs.evidence_reward import EVIDENCE_SETTINGS, EvidenceReward, build_path_filter, has_evidence_terms
from kgrl.envs.reward import DefaultReward, RewardFunction
from kgrl.envs.shared_data import SharedData, Split
from kgrl.envs.transition import TransitionModel
from kgrl.envs.vector_env import KGWalkVectorEnv
from kgrl.envs.walk_env import KGWalkEnv
from kgrl.errors import KgrlError
from kgrl.graph.rules import RuleEvaluator
from kgrl.recipe import Recipe, ResolvedRecipe

KGE_EMBEDDING_DIM = 128
_AUTO_VALUES = {"max_hops": 3, "beam_width": 1, "vicinity_size": 2, "surveyor_layers": 1}
"""Replace "auto" in the recipe. An environment reads only `max_hops`."""


def make_env(data: Data, width: int = 64, **options: Any) -> KGWalkEnv:
    return KGWalkEnv(make_vector_env(data, num_envs=1, walks_per_question=1, **options), width)


def make_vector_env(
    data: Data,
    num_envs: int = 1,
    walks_per_question: int = 1,
    split: Split = "train",
    reward_function: RewardFunction | None = None,
    max_hops: int = 3,
    negative_actions: int = 1,
    miss_weight: float = 1.0,
    scorer: str = "complex",
    scorer_updates: int = 200,
    render_mode: None = None,
    evidence: Mapping[str, Any] | None = None,
) -> KGWalkVectorEnv:
    """Build an environment on the queries of `split`. Only "train" has negative actions. Rendering is not supported.

    Without `reward_function`, a KGE model shapes the reward, unless `miss_weight` or `scorer_updates` is 0.
    `evidence` has values for `EVIDENCE_SETTINGS`. Without it, every hit earns 1.
    """
    if split not in get_args(Split):
        raise KgrlError(f'split must be "train", "valid" or "test", not {split!r}.')
    if reward_function is not None and not callable(reward_function):
        raise KgrlError(f"reward_function must be a function of FinishedWalks, not {reward_function!r}.")
    overrides: dict[str, Any] = {"max_hops": max_hops, "negative_actions": negative_actions, "miss_weight": miss_weight}
    overrides |= {"scorer": scorer, "scorer_updates": scorer_updates, "scorer_width": KGE_EMBEDDING_DIM}
    overrides["evidence_weight"] = 0.0
    if evidence is not None:
        if not isinstance(evidence, Mapping):
            raise KgrlError(f"evidence must be a dict of settings, {{}} for their defaults, or None, not {evidence!r}.")
        if reward_function is not None:
            raise KgrlError("reward_function replaces the evidence reward. Omit either it or evidence.")
        for name in evidence.keys() - EVIDENCE_SETTINGS:
            raise KgrlError(f'evidence has "{name}". It takes {", ".join(EVIDENCE_SETTINGS)}.')
        overrides |= {"evidence_weight": 1.0, **evidence}
    recipe = Recipe.load().with_overrides(overrides).resolve(_AUTO_VALUES)
    if not isinstance(recipe.scorer_updates, int):
        raise KgrlError(f"scorer_updates must be a number of steps, not {scorer_updates!r}.")
    dataset = read(data)
    if dataset.training_dataset and split == "train":
        dataset = dataset.training_dataset
    shared_data = SharedData.from_dataset(dataset)
    negative_count = recipe.negative_actions if split == "train" else 0
    return KGWalkVectorEnv(
        TransitionModel(shared_data.get_graph(split), recipe.max_hops, negative_count),
        shared_data.data_split.edge_masking,
        reward_function or _build_default_reward(recipe, dataset, shared_data, split),
        num_envs,
        walks_per_question,
        shared_data,
        split,
    )


def _build_default_reward(
    recipe: ResolvedRecipe, dataset: Dataset, shared_data: SharedData, split: Split
) -> DefaultReward:
    assert isinstance(recipe.scorer_updates, int)
    evidence_reward = None
    if has_evidence_terms(recipe):
        graph = shared_data.get_graph(split)
        path_filter = build_path_filter(recipe, dataset, graph)
        rule_evaluator = RuleEvaluator(graph, shared_data.data_split.edge_masking)
        evidence_reward = EvidenceReward(recipe, rule_evaluator, shared_data.get_rules(recipe.max_hops), path_filter)
    return DefaultReward(shared_data.get_shaped_reward(recipe, recipe.scorer_updates), evidence_reward)
