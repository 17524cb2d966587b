"""Builds the tensors that the losses read from a batch of trajectories. Nothing here needs the policy's weights.

Shape suffixes are as in `kgrl.nn`, and K counts the trajectories that are unfinished at one hop.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgrl.envs.reward import FinishedWalks, RewardFunction, compute_rewards
from kgrl.envs.transition import TransitionModel
from kgrl.errors import KgrlError
from kgrl.graph.actions import HIT, MOVE
from kgrl.graph.csr import STOP
from kgrl.graph.queries import SOURCE, TARGET
from kgrl.nn.policy_sampler import HopBatch, PolicySampler
from kgrl.nn.sampled_softmax import SampledSoftmax
from kgrl.nn.tensor_utils import PackedBatch, TensorBatch, to_index_tensor
from kgrl.recipe import ResolvedRecipe
from kgrl.trainers.cycde.losses import REWARD_EPSILON
from kgrl.trainers.cycde.schedule import Phase
from kgrl.trainers.cycde.trajectories import ReplayStep, TrajectoryBatch, replay_trajectories


@dataclass(frozen=True)
class StepBatch(TensorBatch):
    """The steps that the unfinished trajectories took at one hop. `state_K` and `action_K` index its `HopBatch`."""

    trajectory_K: Tensor
    state_K: Tensor
    action_K: Tensor
    relation_K: Tensor
    entity_K: Tensor


@dataclass(frozen=True)
class RewardedActions(TensorBatch):
    """The distinct actions of one hop that the expected reward depends on: hits, then misses, then moves.

    The hits are all the actions that end at the target from a visited state, sampled or not. The misses are the other
    terminal actions that were sampled and have a positive reward. The moves lead to the states of the next hop.
    """

    action_A: Tensor
    state_A: Tensor
    group_sizes: tuple[int, int, int]
    hit_state_log_prob: Tensor
    """For each hit, the behavior policy's log-probability of reaching its state."""
    reward: Tensor
    """With `query_index`: one value for each hit and miss."""
    query_index: Tensor


@dataclass(frozen=True)
class ReplayBatch(TensorBatch):
    """The states in which the KL penalty is computed."""

    hops: list[HopBatch]
    trajectory_count: int
    entity_softmax: SampledSoftmax | None
    """None in the RL phase, whose penalty is over actions."""


@dataclass(frozen=True)
class TrainingBatch(TensorBatch):
    """The input of one optimizer step. Its lists have one element for each hop."""

    phase: Phase
    hops: list[HopBatch]
    steps: list[StepBatch]
    query_count: int
    query_index_W: Tensor
    reward_W: Tensor
    behavior_log_prob_W: Tensor
    entity_softmax: SampledSoftmax | None
    """None in the RL phase."""
    rewarded_actions: list[RewardedActions]
    """Empty unless the loss is the log expected reward."""
    replay: ReplayBatch | None


class ReadyBatch(NamedTuple):
    """What a runner produces for one optimizer step."""

    tensors: TrainingBatch | PackedBatch[TrainingBatch] | None
    """None if no query had a demonstration."""
    hits: TrajectoryBatch
    """The successful trajectories, which the KL penalty of the next phase may replay."""
    metrics: dict[str, float]


def build_training_batch(
    trajectories: TrajectoryBatch,
    phase: Phase,
    transition_model: TransitionModel,
    recipe: ResolvedRecipe,
    reward_function: RewardFunction,
    replay: TrajectoryBatch | None = None,
) -> TrainingBatch:
    """Return the batch for the non-empty `trajectories`, on the CPU. `replay` has the KL penalty's trajectories.

    `reward_function` is the environment's. It gives the rewards of the hits that were not sampled.
    Raises `KgrlError` for a reward that `recipe.rl_loss` cannot use.
    """
    uses_expected_reward = phase == "rl" and recipe.rl_loss == "log_expected_reward"
    if uses_expected_reward:
        _check_non_negative(trajectories.reward)
        trajectories = filter_contributing_trajectories(trajectories, transition_model)
    replay_steps = replay_trajectories(transition_model, trajectories)
    queries = replay_steps[0].frontier.queries
    sampler = PolicySampler(transition_model.graph, recipe)
    entity_softmax = None
    if phase == "seq2seq":
        rng = np.random.default_rng(queries.seed)
        entity_softmax = SampledSoftmax.from_graph(transition_model.graph, recipe.entity_samples, rng)
    rewarded_actions = []
    if uses_expected_reward:
        rewarded_actions = [_find_rewarded_actions(trajectories, step, reward_function) for step in replay_steps]
    replay_batch = None
    if replay is not None:
        replay_hops = _sample_hops(sampler, replay_trajectories(transition_model, replay))
        replay_batch = ReplayBatch(replay_hops, replay.size, entity_softmax)
    return TrainingBatch(
        phase=phase,
        hops=_sample_hops(sampler, replay_steps),
        steps=[_build_step_batch(trajectories, step) for step in replay_steps],
        query_count=len(queries.rows),
        query_index_W=to_index_tensor(replay_steps[0].state_K),
        reward_W=torch.tensor(trajectories.reward, dtype=torch.float32),
        behavior_log_prob_W=torch.from_numpy(trajectories.log_prob.sum(1)),
        entity_softmax=entity_softmax,
        rewarded_actions=rewarded_actions,
        replay=replay_batch,
    )


def filter_contributing_trajectories(rollouts: TrajectoryBatch, transition_model: TransitionModel) -> TrajectoryBatch:
    """Return the `rollouts` that can contribute to the log-expected-reward loss. On a dense graph most cannot.

    Those are the rollouts that visited the target or were adjacent to it before the last hop, and the misses whose
    expected reward is not negligible beside `REWARD_EPSILON`.
    """
    target_W = rollouts.query[:, TARGET]
    visited_WH = np.column_stack([rollouts.query[:, SOURCE], rollouts.steps[:, :-1, 1]])
    keep_W = (visited_WH == target_W[:, None]).any(1)
    keep_W |= rollouts.reward * np.exp(rollouts.log_prob.sum(1)) > REWARD_EPSILON / 10
    adjacent_indices, _ = transition_model.graph.find_edges_between(visited_WH[:, -1], target_W)
    keep_W[adjacent_indices] = True
    keep_W[0] = True  # The batch must not be empty.
    return rollouts.select(keep_W)


def _check_non_negative(reward_W: np.ndarray) -> None:
    if (reward_W < 0).any():
        raise KgrlError(
            f'The environment paid a reward of {reward_W.min():g}. rl_loss="log_expected_reward" takes the logarithm '
            'of the expected reward, so it needs rewards of at least 0. Change the reward, or set rl_loss="reinforce".'
        )


def _sample_hops(sampler: PolicySampler, replay_steps: list[ReplayStep]) -> list[HopBatch]:
    hops: list[HopBatch] = []
    for frontier, *_ in replay_steps:
        hops.append(sampler.sample_hop(frontier.queries, frontier.states, frontier.actions, hops[-1] if hops else None))
    return hops


def _build_step_batch(trajectories: TrajectoryBatch, step: ReplayStep) -> StepBatch:
    relation_K, entity_K = trajectories.steps[step.trajectory_K, step.frontier.hop].T
    return StepBatch(*map(to_index_tensor, (step.trajectory_K, step.state_K, step.action_K, relation_K, entity_K)))


def _find_rewarded_actions(
    trajectories: TrajectoryBatch, step: ReplayStep, reward_function: RewardFunction
) -> RewardedActions:
    frontier = step.frontier
    sampled_actions, first_indices = np.unique(step.action_K, return_index=True)
    sampled_outcomes = frontier.outcome[sampled_actions]
    sampled_rewards = trajectories.reward[step.trajectory_K[first_indices]]
    is_move = sampled_outcomes == MOVE
    is_rewarded_miss = ~is_move & (sampled_outcomes != HIT) & (sampled_rewards > 0)
    hits = np.flatnonzero(frontier.outcome == HIT)
    misses = sampled_actions[is_rewarded_miss]
    moves = sampled_actions[is_move]
    action_A = np.concatenate([hits, misses, moves])
    state_A = frontier.actions.get_state_indices(action_A)
    query_index = frontier.states.question[state_A[: len(hits) + len(misses)]]

    # A hit extends the prefix of any trajectory that visited its state.
    trajectory_S = np.empty(len(frontier.states.entity), np.int64)
    trajectory_S[step.state_K] = step.trajectory_K
    prefix_trajectories = trajectory_S[state_A[: len(hits)]]
    hit_steps = trajectories.steps[prefix_trajectories]
    hit_steps[:, frontier.hop, 0] = frontier.actions.relation[hits]
    hit_steps[:, frontier.hop + 1 :, 0] = STOP
    hit_steps[:, frontier.hop :, 1] = frontier.actions.entity[hits, None]
    hit_walks = FinishedWalks(frontier.queries, query_index[: len(hits)], hit_steps, np.full(len(hits), HIT))
    hit_rewards = compute_rewards(reward_function, hit_walks)
    _check_non_negative(hit_rewards)

    return RewardedActions(
        action_A=to_index_tensor(action_A),
        state_A=to_index_tensor(state_A),
        group_sizes=(len(hits), len(misses), len(moves)),
        hit_state_log_prob=torch.from_numpy(trajectories.log_prob[prefix_trajectories, : frontier.hop].sum(1)),
        reward=torch.from_numpy(np.concatenate([hit_rewards, sampled_rewards[is_rewarded_miss]], dtype=np.float32)),
        query_index=to_index_tensor(query_index),
    )
