"""Samples rollouts from the policy in the vector environment (CycDE Eq. 21)."""

import numpy as np
import torch
from ray.rllib.core import Columns
from torch import Tensor

from kgrl.envs.transition import FINISHED
from kgrl.envs.vector_env import KGWalkVectorEnv
from kgrl.graph.actions import Actions, States
from kgrl.graph.queries import QueryBatch
from kgrl.nn.policy_sampler import PolicySampler
from kgrl.recipe import ResolvedRecipe
from kgrl.trainers.cycde.rl_module import CycDERLModule
from kgrl.trainers.cycde.trajectories import TrajectoryBatch


def sample_rollouts(
    module: CycDERLModule, env: KGWalkVectorEnv, recipe: ResolvedRecipe, queries: QueryBatch, rng: np.random.Generator
) -> TrajectoryBatch:
    """Run one episode of `env` on `queries`, with actions sampled from `module`."""
    sampler = PolicySampler(env.transition_model.graph, recipe)
    device = module.policy.relations.device
    observation, _ = env.reset(options={"questions": queries})
    log_prob_WH = np.zeros((env.num_envs, env.transition_model.max_hops), np.float32)
    hop = None
    policy_output = None
    for hop_index in range(env.transition_model.max_hops):
        action_W = np.zeros(env.num_envs, np.int64)
        walk_K = np.flatnonzero(observation["state"] != FINISHED)
        if len(walk_K):
            actions = Actions(**observation["actions"])
            hop = sampler.sample_hop(queries, States(**observation["states"]), actions, hop)
            module_output = module.forward_exploration({Columns.OBS: hop.to(device), Columns.STATE_IN: policy_output})
            policy_output = module_output[Columns.STATE_OUT]
            log_prob_A = module_output[Columns.ACTION_DIST_INPUTS].cpu()
            state_K = observation["state"][walk_K]
            action_K = _sample_actions(log_prob_A, actions.offsets, state_K, rng)
            action_W[walk_K] = action_K - actions.offsets[state_K]
            log_prob_WH[walk_K, hop_index] = log_prob_A.numpy()[action_K]
        observation, reward_W, _, _, info = env.step(action_W)
    return TrajectoryBatch.from_queries(
        queries, env.query_index_W, info["steps"], reward=reward_W, hit=info["hit"], log_prob=log_prob_WH
    )


def _sample_actions(
    log_prob_A: Tensor, offsets: np.ndarray, state_K: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Sample an action index for each of `state_K`, by inverting its segment of one cumulative sum over all actions."""
    start_K = offsets[state_K]
    end_K = offsets[state_K + 1]
    cdf_A = torch.nn.functional.pad(log_prob_A.exp(), (1, 0)).cumsum(0, dtype=torch.float64).numpy()
    threshold_K = cdf_A[start_K] + _sample_stratified_uniform(state_K, rng) * (cdf_A[end_K] - cdf_A[start_K])
    return (np.searchsorted(cdf_A, threshold_K, side="right") - 1).clip(start_K, end_K - 1)


def _sample_stratified_uniform(state_K: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample from [0, 1) for each walk. The samples of one state are evenly spaced, which reduces duplicate walks."""
    count_S = np.bincount(state_K)
    start_S = count_S.cumsum() - count_S
    sort_order = np.argsort(state_K, kind="stable")
    rank_in_state_K = np.argsort(sort_order) - start_S[state_K]
    offset_S = rng.random(len(count_S))
    return (offset_S[state_K] + rank_in_state_K / count_S[state_K]) % 1
