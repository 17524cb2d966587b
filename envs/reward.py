"""Reward functions, which reward each walk once, when it has finished."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from kgrl.envs.evidence_reward import EvidenceReward, Hits
from kgrl.errors import KgrlError
from kgrl.graph.actions import HIT, MISS
from kgrl.graph.csr import STOP, Graph
from kgrl.graph.queries import RELATION, SOURCE, TARGET, QueryBatch
from kgrl.nn.kge import KGEModel, load_kge
from kgrl.nn.tensor_utils import ArrayDict, gather_rows, to_index_tensor
from kgrl.recipe import ResolvedRecipe

MAX_AVERAGED_TARGETS = 4096


class FinishedWalks(NamedTuple):
    """The argument of a reward function. Every property, and every field but `queries`, has one row for each walk."""

    queries: QueryBatch
    query_index: np.ndarray
    """The walk's row in `queries.rows`."""
    steps: np.ndarray
    """The (directed relation, entity) of each of `max_hops` hops, padded with (`STOP`, the last entity)."""
    outcome: np.ndarray
    """`HIT`, `MISS`, or `NEGATIVE` after a negative or out-of-range action (see `kgrl.graph.actions`)."""

    @property
    def hit(self) -> np.ndarray:
        return self.outcome == HIT

    @property
    def source(self) -> np.ndarray:
        return self.queries.rows[self.query_index, SOURCE]

    @property
    def relation(self) -> np.ndarray:
        return self.queries.rows[self.query_index, RELATION]

    @property
    def target(self) -> np.ndarray:
        return self.queries.rows[self.query_index, TARGET]

    @property
    def entity(self) -> np.ndarray:
        """The entity at which the walk ended."""
        return self.steps[:, -1, 1]

    @property
    def hop_count(self) -> np.ndarray:
        """The number of edges that the walk traversed."""
        return np.count_nonzero(self.steps[:, :, 0] != STOP, axis=1)


RewardFunction = Callable[[FinishedWalks], np.ndarray]
"""Returns each walk's reward, which must depend only on the walks that have its query and its length.

The RL loss also passes marginalized target actions: walks whose last action reaches the target but was not sampled.
"""


def compute_rewards(reward_function: RewardFunction, walks: FinishedWalks) -> np.ndarray:
    """Return the float32 rewards of `walks` from `reward_function`, after validating their shape and values."""
    walk_count = len(walks.query_index)
    if not walk_count:
        return np.zeros(0, np.float32)
    reward_W = np.array(reward_function(walks), np.float32)
    if reward_W.shape != (walk_count,):
        raise KgrlError(
            f"reward_function must return one reward for each walk, in shape ({walk_count},), not {reward_W.shape}."
        )
    if not np.isfinite(reward_W).all():
        raise KgrlError(f"reward_function must return finite rewards, not {reward_W[~np.isfinite(reward_W)][0]}.")
    return reward_W


def compute_shaped_reward(score_B: Tensor, mean_all_B: Tensor, mean_true_B: Tensor) -> Tensor:
    """Rescale `score_B` so that `mean_all_B` maps to 0 and `mean_true_B` to 1, and clip to [0, 1] (CycDE Eq. 19).

    Returns 0 where `mean_true_B <= mean_all_B`, because the KGE model is then uninformative.
    """
    range_B = mean_true_B - mean_all_B
    return torch.where(range_B > 0, (score_B - mean_all_B) / range_B, 0).clamp(0, 1)


class ShapedReward:
    """Rewards from KGE scores, which are linear in the target: the mean score is the score of the mean embedding."""

    def __init__(self, graph: Graph, kge: KGEModel, weight: float = 1.0) -> None:
        self.graph = graph
        self.kge = kge
        self.weight = weight
        self.mean_entity_E = kge.entities.weight.detach().mean(0)

    @torch.no_grad()
    def compute_reward(self, queries: QueryBatch, query_index_W: np.ndarray, entity_W: np.ndarray) -> np.ndarray:
        """Return `weight` times the shaped reward of each walk, which ends at `entity_W`."""
        source_Q, relation_Q = queries.rows[:, SOURCE], queries.rows[:, RELATION]
        query_QE = self.kge(to_index_tensor(source_Q), to_index_tensor(relation_Q))
        entity_NE = self.kge.entities.weight
        query_index_T, target_T = self.graph.get_targets(source_Q, relation_Q, MAX_AVERAGED_TARGETS)
        offsets_Q = to_index_tensor(np.searchsorted(query_index_T, np.arange(len(source_Q))), entity_NE)
        mean_target_QE = embedding_bag(to_index_tensor(target_T, entity_NE), entity_NE, offsets_Q, mode="mean")
        reward_W = compute_shaped_reward(
            (gather_rows(query_QE, query_index_W) * gather_rows(entity_NE, entity_W)).sum(1),
            gather_rows(query_QE @ self.mean_entity_E, query_index_W),
            gather_rows((query_QE * mean_target_QE).sum(1), query_index_W),
        )
        return self.weight * reward_W.numpy()


@dataclass(frozen=True)
class DefaultReward:
    """A hit earns `evidence_reward` (default: 1), a miss `shaped_reward` (default: 0), and a negative action 0."""

    shaped_reward: ShapedReward | None = None
    evidence_reward: EvidenceReward | None = None

    def __call__(self, walks: FinishedWalks) -> np.ndarray:
        reward_W = walks.hit.astype(np.float32)
        if self.evidence_reward and len(hits := np.flatnonzero(walks.hit)):
            columns = walks.query_index, walks.source, walks.relation, walks.steps
            reward_W[hits] = self.evidence_reward.compute_reward(Hits(*(column[hits] for column in columns)))
        misses = np.flatnonzero(walks.outcome == MISS)
        if self.shaped_reward and len(misses):
            reward_W[misses] = self.shaped_reward.compute_reward(
                walks.queries, walks.query_index[misses], walks.entity[misses]
            )
        return reward_W


def build_shaped_reward(graph: Graph, recipe: ResolvedRecipe, kge_state: ArrayDict) -> ShapedReward | None:
    """Return the shaped reward of the KGE weights `kge_state`, unless they are empty or `miss_weight` is 0."""
    if not kge_state or not recipe.miss_weight:
        return None
    return ShapedReward(graph, load_kge(recipe.scorer, recipe.scorer_width, kge_state), recipe.miss_weight)
