"""Computes the seq2seq loss, the RL loss and the KL penalty of a `TrainingBatch`, with tensor operations only."""

from functools import cached_property

import torch
from torch import Tensor

from kgrl.nn.policy import PathPolicy, PolicyOutput
from kgrl.nn.policy_sampler import HopBatch
from kgrl.nn.sampled_softmax import SampledSoftmax
from kgrl.recipe import ResolvedRecipe
from kgrl.trainers.cycde import losses
from kgrl.trainers.cycde.training_batch import ReplayBatch, TrainingBatch


class PolicyEvaluation:
    """The outputs of `policy` in every state of `hops`."""

    def __init__(self, policy: PathPolicy, hops: list[HopBatch]) -> None:
        self.policy = policy
        self.hops = hops
        self.outputs: list[PolicyOutput] = []
        for hop in hops:
            self.outputs.append(policy(hop, self.outputs[-1] if self.outputs else None))

    @cached_property
    def action_log_probs(self) -> list[Tensor]:
        """The log-probability of every legal action, as one tensor for each hop."""
        return [
            self.policy.compute_action_log_probs(output, hop.actions)
            for hop, output in zip(self.hops, self.outputs, strict=True)
        ]


def compute_loss(evaluation: PolicyEvaluation, batch: TrainingBatch, recipe: ResolvedRecipe) -> Tensor:
    """Return the loss of `batch.phase`, without the KL penalty. `evaluation` is that of `batch.hops`."""
    if batch.phase == "seq2seq":
        return _compute_seq2seq_loss(evaluation, batch, recipe)
    if recipe.rl_loss == "reinforce":
        log_prob_W = compute_policy_log_prob(evaluation, batch)
        return losses.reinforce_loss(log_prob_W, batch.behavior_log_prob_W, batch.reward_W)
    log_weight_W = compute_rewarded_log_weights(evaluation, batch, recipe.walks_per_question)
    reward_W = torch.cat([actions.reward for actions in batch.rewarded_actions])
    query_index_W = torch.cat([actions.query_index for actions in batch.rewarded_actions])
    return losses.log_expected_reward_loss(log_weight_W, reward_W, query_index_W, recipe.questions_per_update)


def compute_policy_log_prob(evaluation: PolicyEvaluation, batch: TrainingBatch) -> Tensor:
    """Return each trajectory's log-probability under the softmax over legal actions (Eq. 20-21)."""
    step_log_probs = [
        log_prob_A.index_select(0, step.action_K)
        for step, log_prob_A in zip(batch.steps, evaluation.action_log_probs, strict=True)
    ]
    return _sum_over_steps(step_log_probs, batch)


def compute_global_log_prob(evaluation: PolicyEvaluation, batch: TrainingBatch) -> Tensor:
    """Return each trajectory's log-probability under the softmaxes over all entities and relations (Eq. 16-17)."""
    entity_softmax = batch.entity_softmax
    assert entity_softmax, "only a seq2seq batch has an entity softmax"
    embedding = evaluation.policy.entities
    step_log_probs = []
    for step, output in zip(batch.steps, evaluation.outputs, strict=True):
        log_prob_SR = output.relation_score_SR.log_softmax(1)
        query_KE = output.entity_query_SE.index_select(0, step.state_K)
        flat_index_K = step.state_K * log_prob_SR.shape[1] + step.relation_K
        relation_log_prob_K = log_prob_SR.flatten().index_select(0, flat_index_K)
        target_KE = embedding(step.entity_K)
        entity_log_prob_K = entity_softmax.compute_log_prob(query_KE, embedding, step.entity_K, target_KE)
        step_log_probs.append(relation_log_prob_K + entity_log_prob_K)
    return _sum_over_steps(step_log_probs, batch)


def compute_rewarded_log_weights(evaluation: PolicyEvaluation, batch: TrainingBatch, rollouts_per_query: int) -> Tensor:
    """Return the log-weight, in the expected reward, of each hit and miss of `batch.rewarded_actions`.

    The last step to the target is marginalized: every action that ends there from a visited state counts,
    sampled or not, weighted by the state's inverse inclusion probability. A sampled miss is weighted by its
    own probability only, which keeps the shaped reward from dominating a rare hit.
    """
    log_weights = []
    prefix_log_prob_S = batch.reward_W.new_zeros(batch.query_count)
    for actions, log_prob_A in zip(batch.rewarded_actions, evaluation.action_log_probs, strict=True):
        log_prob = prefix_log_prob_S.index_select(0, actions.state_A) + log_prob_A.index_select(0, actions.action_A)
        hit_log_prob, miss_log_prob, prefix_log_prob_S = log_prob.split(actions.group_sizes)
        log_inclusion_prob = losses.compute_log_inclusion_prob(actions.hit_state_log_prob, rollouts_per_query)
        log_weights += [hit_log_prob - log_inclusion_prob, miss_log_prob]
    return torch.cat(log_weights)


def compute_kl_penalty(policy: PathPolicy, reference_policy: PathPolicy, replay: ReplayBatch) -> Tensor:
    """Return the KL divergence between `reference_policy` and `policy`, per trajectory of `replay` (Eq. 24-26).

    In RL it is taken over actions. In seq2seq it is the sum of the divergences over entities and over relations.
    """
    with torch.no_grad():
        reference_log_probs = _compute_kl_distributions(reference_policy, replay.hops, replay.entity_softmax)
    log_probs = _compute_kl_distributions(policy, replay.hops, replay.entity_softmax)
    divergences = list(map(losses.kl_divergence, reference_log_probs, log_probs))
    return torch.stack(divergences).sum() / replay.trajectory_count


def _compute_seq2seq_loss(evaluation: PolicyEvaluation, batch: TrainingBatch, recipe: ResolvedRecipe) -> Tensor:
    """Return the weighted sum of the demonstrations' losses under the global softmaxes and the action softmax."""
    nll_loss = losses.mean_nll_loss if recipe.seq2seq_loss == "mean" else losses.marginal_nll_loss
    loss = batch.reward_W.new_zeros(())
    if recipe.global_softmax_weight:
        log_prob_W = compute_global_log_prob(evaluation, batch)
        loss += recipe.global_softmax_weight * nll_loss(log_prob_W, batch.query_index_W, batch.query_count)
    if recipe.edge_softmax_weight:
        log_prob_W = compute_policy_log_prob(evaluation, batch)
        loss += recipe.edge_softmax_weight * nll_loss(log_prob_W, batch.query_index_W, batch.query_count)
    return loss


def _sum_over_steps(step_values: list[Tensor], batch: TrainingBatch) -> Tensor:
    """Sum `step_values`, one tensor for each of `batch.steps`, into one value for each trajectory."""
    trajectory_indices = torch.cat([step.trajectory_K for step in batch.steps])
    return torch.zeros_like(batch.reward_W).index_add(0, trajectory_indices, torch.cat(step_values))


def _compute_kl_distributions(
    policy: PathPolicy, hops: list[HopBatch], entity_softmax: SampledSoftmax | None
) -> list[Tensor]:
    evaluation = PolicyEvaluation(policy, hops)
    if entity_softmax is None:
        return evaluation.action_log_probs
    query_SE = torch.cat([output.entity_query_SE for output in evaluation.outputs])
    entity_logits_SC = entity_softmax.compute_logits(query_SE, policy.entities(entity_softmax.entity_C))
    relation_logits_SR = torch.cat([output.relation_score_SR for output in evaluation.outputs])
    return [entity_logits_SC.log_softmax(1), relation_logits_SR.log_softmax(1)]
