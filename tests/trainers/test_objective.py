"""CycDE's objectives on real batches, and the learner that applies them."""

import copy
import dataclasses
import pickle
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from devices import needs_cuda
from graphs import LEARNING_SETTINGS, SMOKE_SETTINGS
from pytest import approx
from ray.rllib.core import Columns

import kgrl
from kgrl.errors import KgrlError
from kgrl.evaluation.ranks import compute_policy_ranks
from kgrl.graph.actions import HIT, MOVE, NEGATIVE
from kgrl.graph.csr import STOP, to_bidirectional_edges
from kgrl.graph.queries import QueryBatch
from kgrl.nn.policy import PathPolicy
from kgrl.nn.policy_sampler import PolicySampler
from kgrl.nn.tensor_utils import TensorBatch
from kgrl.ranking.beam_search import BeamSearch
from kgrl.recipe import Recipe
from kgrl.trainers.cycde import training_batch
from kgrl.trainers.cycde.config import CycDEConfig
from kgrl.trainers.cycde.learner import CycDELearner
from kgrl.trainers.cycde.losses import REWARD_EPSILON
from kgrl.trainers.cycde.objective import (
    PolicyEvaluation,
    compute_kl_penalty,
    compute_loss,
    compute_policy_log_prob,
    compute_rewarded_log_weights,
)
from kgrl.trainers.cycde.runner_pool import MAX_PREFETCH_BATCHES
from kgrl.trainers.cycde.schedule import EpochSpec
from kgrl.trainers.cycde.weight_sync import NO_VERSION
from kgrl.trainers.pipeline import Pipeline


@pytest.fixture
def build_algorithm(ray_runtime, synthetic_dataset_directory):
    def build(recipe="default", reward_function=None, **settings):
        pipeline = Pipeline(kgrl.read(synthetic_dataset_directory))
        inputs = pipeline.build_inputs(Recipe.load(recipe).with_overrides(SMOKE_SETTINGS | settings))
        config = CycDEConfig.from_inputs(inputs)
        if reward_function:
            config = config.environment(env_config={"reward_function": reward_function})
        return config.build_algo()

    return build


def build_batch(algorithm, trajectories, phase="rl", replay=None):
    inputs = algorithm.inputs
    reward_function = algorithm.env_runner.env.reward_function
    return training_batch.build_training_batch(
        trajectories, phase, inputs.transition_model, inputs.recipe, reward_function, replay
    )


def compute_batch_loss(algorithm, batch):
    return compute_loss(PolicyEvaluation(algorithm.learner.policy, batch.hops), batch, algorithm.inputs.recipe).item()


def sample_rl_loss(algorithm):
    return compute_batch_loss(algorithm, build_batch(algorithm, algorithm.env_runner.sample(phase="rl")))


def make_constant_reward(hit_reward, miss_reward=0.0):
    return lambda walks: np.where(walks.hit, hit_reward, miss_reward)


def iterate_leaves(value):
    if isinstance(value, TensorBatch):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if type(value) in (list, tuple):
        for item in value:
            yield from iterate_leaves(item)
    else:
        yield value


def test_policy_evaluation_reproduces_behavior_log_probs(build_algorithm):
    algorithm = build_algorithm(max_hops=3, negative_actions=3, rl_loss="reinforce")
    trajectories = algorithm.env_runner.sample(phase="rl")
    batch = build_batch(algorithm, trajectories)
    log_prob_W = compute_policy_log_prob(PolicyEvaluation(algorithm.learner.policy, batch.hops), batch)
    assert log_prob_W.detach().numpy() == approx(trajectories.log_prob.sum(1), abs=1e-4)


def test_rollout_frequencies_match_policy_probabilities_eq_21(build_algorithm):
    trajectories = build_algorithm(questions_per_update=1, walks_per_question=4000).env_runner.sample(phase="rl")
    _, first_indices, counts = np.unique(trajectories.steps, axis=0, return_index=True, return_counts=True)
    assert len(first_indices) > 10
    assert counts / 4000 == approx(np.exp(trajectories.log_prob[first_indices].sum(1)), abs=0.01)


def test_seq2seq_loss_factorizes_into_relation_and_entity_softmax_eq_13_to_17(build_algorithm):
    algorithm = build_algorithm("paper")
    policy = algorithm.learner.policy
    outputs = []
    policy.transformer.register_forward_hook(lambda _module, _inputs, output: outputs.append(output[0][0]))
    trajectory = algorithm.env_runner.sample(phase="seq2seq").select(slice(1))
    loss = compute_batch_loss(algorithm, build_batch(algorithm, trajectory, "seq2seq"))
    expected = sum(
        (policy.relations @ output[:16]).log_softmax(0)[relation]
        + (policy.entities.weight[:-1] @ output[16:]).log_softmax(0)[entity]
        for output, (relation, entity) in zip(outputs, trajectory.steps[0], strict=True)
    )
    assert loss == approx(-expected.item(), rel=1e-5)


@pytest.mark.parametrize("stale", [False, True])
def test_rewarded_log_weights_estimate_exact_hit_probability(build_algorithm, stale):
    algorithm = build_algorithm(miss_weight=0, walks_per_question=4, questions_per_update=10_000)
    policy = algorithm.learner.policy
    transition_model = algorithm.inputs.transition_model
    trajectories = algorithm.env_runner.sample(phase="rl")
    if stale:
        policy.relations.data *= -0.5
    queries = QueryBatch(trajectories.query[::4].copy(), int(trajectories.seed[0]))
    sampler = PolicySampler(transition_model.graph, algorithm.inputs.recipe)
    exact_hit_probability = 0
    frontier = transition_model.reset(queries)
    hop = None
    policy_output = None
    prefix_log_prob = torch.zeros(10_000)
    for _ in range(transition_model.max_hops):  # Take every action.
        hop = sampler.sample_hop(queries, frontier.states, frontier.actions, hop)
        policy_output = policy(hop, policy_output)
        log_prob = policy.compute_action_log_probs(policy_output, hop.actions)
        log_prob = log_prob + prefix_log_prob[frontier.actions.get_state_indices(np.arange(len(log_prob)))]
        exact_hit_probability += log_prob[frontier.outcome == HIT].exp().sum().item()
        prefix_log_prob = log_prob[frontier.outcome == MOVE]
        frontier, _ = transition_model.step(frontier, np.arange(len(log_prob)))
    batch = build_batch(algorithm, trajectories)
    estimate = compute_rewarded_log_weights(PolicyEvaluation(policy, batch.hops), batch, 4).exp().sum().item()
    assert estimate == approx(exact_hit_probability, rel=0.05)


def test_filter_contributing_trajectories_preserves_loss(build_algorithm, monkeypatch):
    algorithm = build_algorithm(max_hops=3, miss_weight=0)
    trajectories = algorithm.env_runner.sample(phase="rl")
    filtered_batch = build_batch(algorithm, trajectories)
    monkeypatch.setattr(training_batch, "filter_contributing_trajectories", lambda rollouts, _: rollouts)
    full_batch = build_batch(algorithm, trajectories)
    assert len(filtered_batch.reward_W) < 0.8 * len(full_batch.reward_W)
    assert compute_batch_loss(algorithm, filtered_batch) == approx(compute_batch_loss(algorithm, full_batch))


@pytest.mark.parametrize(("rl_loss", "other_reward"), [("log_expected_reward", 0.25), ("reinforce", -1.0)])
def test_rl_loss_depends_on_hit_reward(build_algorithm, rl_loss, other_reward):
    default_loss, unit_loss, other_loss = (
        sample_rl_loss(
            build_algorithm(reward_function=reward_function, rl_loss=rl_loss, miss_weight=0, evidence_weight=0)
        )
        for reward_function in (None, make_constant_reward(1.0), make_constant_reward(other_reward))
    )
    assert unit_loss == default_loss
    assert other_loss != approx(unit_loss, rel=0.01)


def test_training_batch_has_environment_reward_of_sampled_and_unsampled_hits(build_algorithm):
    paid_walks = []

    def pay_by_path(walks):
        paid_walks.append(walks)
        return walks.hit * (1 + walks.steps.sum((1, 2)) + walks.relation)

    algorithm = build_algorithm(reward_function=pay_by_path, max_hops=3, questions_per_update=1000)
    trajectories = algorithm.env_runner.sample(phase="rl")
    paid_walks.clear()
    batch = build_batch(algorithm, trajectories)
    steps_WH2 = np.concatenate([walks.steps for walks in paid_walks])
    query_W4 = np.concatenate([walks.queries.rows[walks.query_index] for walks in paid_walks])
    reward_W = torch.cat([actions.reward for actions in batch.rewarded_actions]).numpy()

    def to_row_set(query_W4, steps_WH2, reward_W):
        return set(map(tuple, np.column_stack([query_W4, steps_WH2.reshape(-1, 6), reward_W]).tolist()))

    sampled = trajectories.select(trajectories.hit)
    assert (sampled.steps[:, -1, 0] == STOP).any()
    assert to_row_set(sampled.query, sampled.steps, sampled.reward) < to_row_set(query_W4, steps_WH2, reward_W)
    assert (steps_WH2[:, -1, 1] == query_W4[:, 2]).all()
    previous_WH = np.column_stack([query_W4[:, 0], steps_WH2[:, :-1, 1]])
    edges = np.column_stack([previous_WH.ravel(), steps_WH2.reshape(-1, 2)])
    is_stop = edges[:, 1] == STOP
    assert algorithm.inputs.graph.has_edges(edges[~is_stop]).all()
    assert (edges[is_stop, 0] == edges[is_stop, 2]).all()


def test_log_expected_reward_counts_reward_of_negative_actions(build_algorithm):
    def pay_negative_actions(walks):
        return walks.outcome == NEGATIVE

    algorithm = build_algorithm(reward_function=pay_negative_actions, negative_actions=3)
    assert sample_rl_loss(algorithm) < -np.log(REWARD_EPSILON) - 1


@pytest.mark.parametrize(("hit_reward", "miss_reward"), [(-1.0, 0.0), (1.0, -1.0)])
def test_log_expected_reward_rejects_negative_reward(build_algorithm, hit_reward, miss_reward):
    algorithm = build_algorithm(reward_function=make_constant_reward(hit_reward, miss_reward))
    misses = algorithm.env_runner.sample(phase="rl")
    misses = misses.select(~misses.hit)  # A negative hit reward must be found among the unsampled hits too.
    with pytest.raises(KgrlError, match=r'reward of -1.*rl_loss="reinforce"'):
        build_batch(algorithm, misses)


@pytest.mark.parametrize("reward", [np.nan, np.inf])
def test_env_runner_rejects_non_finite_reward(build_algorithm, reward):
    algorithm = build_algorithm(reward_function=make_constant_reward(1.0, reward), rl_loss="reinforce")
    with pytest.raises(KgrlError, match=f"finite rewards, not {reward}"):
        algorithm.env_runner.sample(phase="rl")


@pytest.mark.parametrize(("epochs_before", "phase"), [(2, "rl"), (4, "seq2seq")])
def test_learner_adds_weighted_kl_penalty_eq_25_and_26(build_algorithm, epochs_before, phase):
    algorithm = build_algorithm(kl_weight=0.5)
    learner = algorithm.learner
    recipe = algorithm.inputs.recipe
    for _ in range(epochs_before):
        algorithm.train()
    reference_policy = copy.deepcopy(learner.policy)
    trajectories = algorithm.env_runner.sample(phase=phase)
    replay = learner.kl_reference.replay_buffer.sample_replay(recipe.kl_walks, int(trajectories.seed[0]))
    assert (replay.steps[:, -1, 1] == replay.query[:, 2]).all()
    batch = build_batch(algorithm, trajectories, phase, replay)
    initial_kl = compute_kl_penalty(learner.policy, learner.kl_reference.policy, batch.replay).item()
    assert initial_kl == approx(0, abs=1e-6)

    learner.begin_epoch(algorithm.schedule[epochs_before])
    with torch.no_grad():
        learner.policy.relations.mul_(2)
    kl = compute_kl_penalty(learner.policy, reference_policy, batch.replay).item()
    phase_loss = compute_batch_loss(algorithm, batch)
    assert kl > 0.1
    forward_output = {"evaluation": PolicyEvaluation(learner.policy, batch.hops)}
    total_loss = learner.compute_loss_for_module(batch={Columns.OBS: batch}, fwd_out=forward_output).item()
    assert total_loss == approx(phase_loss + kl / 2)


def test_kl_penalty_applies_in_seq2seq_and_at_start_of_rl(build_algorithm):
    algorithm = build_algorithm(first_seq2seq_share=0.5, last_seq2seq_share=0.5)
    history = [algorithm.train() for _ in range(8)]
    assert [metrics["phase"] for metrics in history] == ["seq2seq", "seq2seq", "rl", "rl"] * 2
    assert [metrics["epoch"] for metrics in history if "kl" in metrics] == [3, 5, 6, 7]


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("phase", ["seq2seq", "rl"])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_learner_step_does_not_synchronize_with_device(build_algorithm, monkeypatch, recipe, phase, device):
    """The meta device rejects a tensor left on the CPU, and raises wherever the host or NumPy would read a value."""
    algorithm = build_algorithm(recipe)
    runner = algorithm.env_runner
    replay_buffer = runner.sample(phase="seq2seq")
    batch = runner.produce_batch(phase, 0, replay_buffer)
    batch = pickle.loads(pickle.dumps(batch._replace(tensors=batch.tensors.pack())))
    leaves = list(iterate_leaves(batch.tensors.to(device)))
    assert {type(leaf) for leaf in leaves} <= {torch.Tensor, int, str, type(None)}
    assert {leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor)} == {device}

    if device == "meta":  # It has no fused AdamW.
        monkeypatch.setattr(
            sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"]
        )
    config = algorithm.config.copy(copy_frozen=False).resources(device=device)
    learner = CycDELearner(config=config, module_spec=algorithm.learner._module_spec)
    learner.build()
    learner.kl_reference.set_reference(learner.policy, replay_buffer)
    learner.begin_epoch(EpochSpec(phase, index_in_phase=0, ends_phase=True, ends_cycle=False, lr_factor=1))
    with ExitStack() as stack:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        for _ in range(2):
            learner.update_policy(batch)
    assert {parameter.grad.device.type for parameter in learner.policy.parameters()} == {device}
    for name in (f"{phase}_loss", "kl", "gradient_norm"):
        assert (learner.metric_sums[name].device.type, learner.metric_counts[name]) == (device, 2)


def test_learner_raises_on_divergence(build_algorithm):
    algorithm = build_algorithm(first_seq2seq_share=0)
    algorithm.learner.policy.relations.data[1] = torch.nan
    with pytest.raises(KgrlError, match="diverged"):
        algorithm.train()


def test_loaded_state_trains_with_own_cycle_length_kl_weight_and_raw_entity_weight(build_algorithm):
    donor = build_algorithm(kl_weight=0, raw_entity_weight=0.7)
    for _ in range(4):
        donor.train()
    algorithm = build_algorithm(cycle_length=2, kl_weight=0.5, raw_entity_weight=0.2)
    algorithm.load_state_dict(donor.state_dict())
    np.testing.assert_equal(algorithm.state_dict(), donor.state_dict())
    for policy in (algorithm.learner.policy, algorithm.learner.kl_reference.policy):
        assert policy.entity_encoder.raw_weight == 0.2
    history = [algorithm.train() for _ in range(4)]
    assert [metrics["phase"] for metrics in history] == ["seq2seq", "rl"] * 2
    assert [metrics["epoch"] for metrics in history if metrics["kl"] > 0] == [5, 6, 7, 8]


def test_weight_delta_has_only_changed_rows_and_synchronizes_copy(build_algorithm):
    algorithm = build_algorithm(questions_per_update=1, epoch_updates=1, entity_samples=4, kl_weight=0)
    learner = algorithm.learner
    inputs = algorithm.inputs
    remote_policy = PathPolicy.from_config(inputs.recipe.with_overrides({"seed": 5}), inputs.dimensions)
    full_delta = learner.weight_versions.get_delta(NO_VERSION)
    full_delta.apply_to(remote_policy)
    for _ in range(4):
        algorithm.train()
    delta = learner.weight_versions.get_delta(since_version=0)
    delta.apply_to(remote_policy)
    assert 0 < len(delta.entity_indices) < len(full_delta.entity_indices) / 2
    assert all(map(torch.equal, remote_policy.parameters(), learner.policy.parameters()))


@pytest.mark.parametrize(("recipe", "seq2seq_fraction"), [("default", 0), ("paper", 0.5)])
def test_policy_learns_with_maximum_staleness(build_algorithm, synthetic_dataset_directory, recipe, seq2seq_fraction):
    """REINFORCE runs its seq2seq phase first: from random weights it can converge to a poor policy, even on policy."""
    settings = {"miss_weight": 0, "learning_rate": 0.003, "epoch_updates": 40, "first_seq2seq_share": seq2seq_fraction}
    algorithm = build_algorithm(recipe, **LEARNING_SETTINGS | settings)
    learner = algorithm.learner
    runner = algorithm.env_runner
    lag = MAX_PREFETCH_BATCHES - 1
    inputs = algorithm.inputs
    tail_edges = to_bidirectional_edges(kgrl.read(synthetic_dataset_directory).test)[:50]

    def compute_mrr():
        beam_search = BeamSearch(learner.policy, inputs.graph, inputs.recipe)
        return np.mean(1 / compute_policy_ranks(beam_search, tail_edges, inputs.filter_graph))

    untrained_mrr = compute_mrr()
    while algorithm.schedule[algorithm.epoch_index].phase == "seq2seq":
        algorithm.train()
    learner.begin_epoch(algorithm.schedule[algorithm.epoch_index + 1])
    relations_before = learner.policy.relations.detach().clone()
    batches = [runner.produce_batch("rl", batch_index) for batch_index in range(lag)]
    for batch_index in range(80):
        batches.append(runner.produce_batch("rl", batch_index + lag))
        learner.update_policy(batches[batch_index])
    # The upper bound is about 0.8: a tenth of the facts of each hop are held out of this graph.
    assert compute_mrr() > 0.7
    assert untrained_mrr < 0.35
    # seq2seq alone takes `paper` past the bound, so check that the stale rollouts were applied.
    assert not torch.allclose(learner.policy.relations, relations_before, atol=0.01)
