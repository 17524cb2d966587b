"""Remote env runners, as real Ray actors."""

import copy
import os
import signal
from unittest.mock import patch

import numpy as np
import pytest
import ray
from devices import needs_cuda
from graphs import CONVERGENCE_SETTINGS, SMOKE_SETTINGS, assert_policy_learned
from processes import wait_until

import kgrl
from kgrl.budget import Budget
from kgrl.graph.csr import to_bidirectional_edges
from kgrl.recipe import Recipe
from kgrl.trainers import CycDEConfig
from kgrl.trainers.cycde.objective import PolicyEvaluation, compute_policy_log_prob
from kgrl.trainers.cycde.runner_pool import MAX_PREFETCH_BATCHES, EnvRunnerPool
from kgrl.trainers.pipeline import Pipeline


@pytest.fixture(scope="module")
def algorithm(ray_runtime, synthetic_dataset_directory):
    """CycDE with one remote runner and an RL phase that is longer than these tests."""
    settings = SMOKE_SETTINGS | {"epochs": 1000, "first_seq2seq_share": 0, "last_seq2seq_share": 0, "epoch_updates": 8}
    settings["rl_loss"] = "reinforce"  # Its batches keep every rollout.
    inputs = Pipeline(kgrl.read(synthetic_dataset_directory)).build_inputs(Recipe.load().with_overrides(settings))

    def record_recreated_runners(algorithm, env_runner_indices, **_):  # Local, so that it is pickled by value.
        algorithm.recreated_indices = env_runner_indices

    config = CycDEConfig.from_inputs(inputs, num_runners=1)
    algorithm = config.callbacks(on_env_runners_recreated=record_recreated_runners).build_algo()
    algorithm.initial_runners = list(algorithm.runner_pool.ready_runners)
    yield algorithm
    algorithm.stop()


def apply_on_runner(algorithm, function):
    return ray.get(algorithm.runner_pool.get_ready_runners(wait=True)[0].actor.apply.remote(function))


def count_remote_batches_in_epoch(algorithm):
    with patch.object(algorithm.env_runner, "sample", wraps=algorithm.env_runner.sample) as local_sample:
        return algorithm.train()["updates"] - local_sample.call_count


def test_env_runner_reads_graph_from_shared_memory(algorithm):
    flags = apply_on_runner(algorithm, lambda runner: [array.flags.writeable for array in runner.inputs.graph])
    assert flags == [False] * 6


def test_build_does_not_wait_for_runners(algorithm):
    assert algorithm.initial_runners == []
    assert algorithm.config.num_env_runners == algorithm.train()["runners"] == 1


def measure_staleness(algorithm, pool, step_count):
    """Train, and return for each batch how many steps before its own the weights that sampled it were current."""
    learner = algorithm.learner
    learner.begin_epoch(algorithm.schedule[0])
    pool.select_batches("rl", None, 0, step_count)
    policies = []
    staleness = []
    for _ in range(step_count):
        policies.append(copy.deepcopy(learner.policy))
        batch = pool.get_batch()
        tensors = batch.tensors.to("cpu")
        for age, policy in enumerate(reversed(policies)):
            log_prob_W = compute_policy_log_prob(PolicyEvaluation(policy, tensors.hops), tensors)
            if log_prob_W.allclose(tensors.behavior_log_prob_W, atol=2e-5, rtol=0):
                staleness.append(age)
                break
        learner.update_policy(batch)
        pool.submit_requests()
    assert len(staleness) == step_count
    return staleness


def test_runner_pool_bounds_weight_staleness(algorithm):
    algorithm.runner_pool.get_ready_runners(wait=True)
    assert max(measure_staleness(algorithm, algorithm.runner_pool, 8)) == 2


@pytest.mark.slow
def test_runner_pool_bounds_weight_staleness_with_many_runners(algorithm):
    """One actor serves as all runners, so that the test needs one process."""
    (handle,) = algorithm.runner_pool.get_ready_runners(wait=True)
    actors = dict.fromkeys(range(1, 101), handle.actor)
    pool = EnvRunnerPool(algorithm.env_runner, actors, None, algorithm.learner.weight_versions)
    assert len(pool.get_ready_runners(wait=True)) == 100
    assert max(measure_staleness(algorithm, pool, 48)) == MAX_PREFETCH_BATCHES - 1


def test_runner_pool_prefetches_across_timed_epochs_until_state_is_loaded(algorithm):
    pool = algorithm.runner_pool
    pool.get_ready_runners(wait=True)
    algorithm.set_budget(Budget(steps=4, seconds=100))
    algorithm.train()
    prefetched_requests = list(pool.requests)
    algorithm.set_budget(Budget(steps=1, seconds=100))
    algorithm.train()
    assert pool.requests[0] == prefetched_requests[1]
    algorithm.load_state_dict(algorithm.state_dict())
    assert not pool.requests
    assert count_remote_batches_in_epoch(algorithm) == 8


def test_runner_pool_validates_current_weights(algorithm):
    algorithm.train()
    edges = to_bidirectional_edges(algorithm.inputs.validation_splits.reranker)
    np.testing.assert_equal(algorithm.runner_pool.compute_ranks(edges), algorithm.env_runner.compute_ranks(edges))


@needs_cuda
def test_policy_learns_on_cuda_from_remote_runners(ray_runtime, synthetic_dataset_directory):
    config = CycDEConfig().environment(env_config={"data": synthetic_dataset_directory}).resources(device="cuda")
    algorithm = config.training(**CONVERGENCE_SETTINGS).env_runners(num_env_runners=2).build_algo()
    untrained_mrr = algorithm.evaluate()["valid_mrr"]
    algorithm.runner_pool.get_ready_runners(wait=True)
    history = [algorithm.train() for _ in algorithm.schedule]
    algorithm.stop()
    assert history[-1]["runners"] == 2
    assert history[-1]["valid_mrr"] > 2 * untrained_mrr


@pytest.mark.slow
def test_runner_pool_continues_and_replaces_killed_runner(algorithm):
    assert count_remote_batches_in_epoch(algorithm) == 8
    os.kill(apply_on_runner(algorithm, lambda _: os.getpid()), signal.SIGKILL)
    assert count_remote_batches_in_epoch(algorithm) == 0
    assert algorithm.history[-1]["updates"] == 8
    wait_until(algorithm.runner_pool.get_ready_runners)
    assert count_remote_batches_in_epoch(algorithm) == 8
    assert algorithm.recreated_indices == [1]
    assert algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.worker_index) == [0, 1]


def test_runner_pool_propagates_runner_exception(algorithm):
    apply_on_runner(algorithm, lambda runner: setattr(runner, "sample", lambda **_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        algorithm.train()
    apply_on_runner(algorithm, lambda runner: delattr(runner, "sample"))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_policy_learns_from_remote_runner(ray_runtime, synthetic_dataset_directory, recipe):
    model = kgrl.train(synthetic_dataset_directory, recipe=recipe, settings=CONVERGENCE_SETTINGS, runners=1)
    assert_policy_learned(model)
    assert model.evaluate()["tail"]["mrr"] > 0.95
