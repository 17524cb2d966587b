"""CycDE's losses as pure functions. Shape suffixes are as in `kgrl.nn`."""

import math

import torch
from torch import Tensor

from kgrl.nn.action_softmax import segment_logsumexp

MAX_IMPORTANCE_RATIO = 2.0
REWARD_EPSILON = 1e-4


def mean_nll_loss(log_prob_W: Tensor, _query_index_W: Tensor, _query_count: int) -> Tensor:
    """Return the mean negative log-likelihood of the demonstrations (Eq. 15)."""
    return -log_prob_W.mean()


def marginal_nll_loss(log_prob_W: Tensor, query_index_W: Tensor, query_count: int) -> Tensor:
    """Return the negative log of the total probability of a query's demonstrations, averaged over queries.

    The policy can concentrate on whichever demonstrations it can learn, so a spurious path does little harm.
    """
    return -segment_logsumexp(log_prob_W, query_index_W, query_count).mean()


def reinforce_loss(log_prob_W: Tensor, behavior_log_prob_W: Tensor, reward_W: Tensor) -> Tensor:
    """Return the policy-gradient loss with the batch's mean reward as its baseline (Eq. 22-23).

    The only reward is terminal, so every step of a trajectory has the same return. A trajectory sampled with stale
    weights is weighted by its importance ratio, clipped to `MAX_IMPORTANCE_RATIO`. On policy, the ratio is 1.
    """
    ratio_W = (log_prob_W.detach() - behavior_log_prob_W).exp().clamp(max=MAX_IMPORTANCE_RATIO)
    advantage_W = reward_W - reward_W.mean()
    return -(ratio_W * advantage_W * log_prob_W).mean()


def log_expected_reward_loss(log_prob_W: Tensor, reward_W: Tensor, query_index_W: Tensor, query_count: int) -> Tensor:
    """Return the mean negative log of each query's expected reward, a sum over its distinct trajectories.

    Its gradient is the policy gradient with each reward divided by the query's expected reward, so hard queries
    weigh as much as easy ones. `REWARD_EPSILON` down-weights a query whose expected reward is nearly zero.
    """
    expected_reward_Q = log_prob_W.new_zeros(query_count).index_add(0, query_index_W, log_prob_W.exp() * reward_W)
    return -torch.log(expected_reward_Q + REWARD_EPSILON).mean()


def compute_log_inclusion_prob(behavior_log_prob_S: Tensor, rollouts_per_query: int) -> Tensor:
    """Return the log-probability that at least one of a query's stratified rollouts visits each state.

    Dividing by it turns a sum over visited states into an estimate of the sum over all states (Horvitz-Thompson).
    Without it, the probability of a state counts twice, and RL collapses the policy onto too few answers.
    `behavior_log_prob_S` comes from the weights that sampled, so this also corrects for stale weights.
    """
    return (behavior_log_prob_S + math.log(rollouts_per_query)).clamp(max=0)


def kl_divergence(reference_log_prob: Tensor, log_prob: Tensor) -> Tensor:
    """Return KL(reference ‖ current), summed over all the given distributions (Eq. 24)."""
    return (reference_log_prob.exp() * (reference_log_prob - log_prob)).sum()
