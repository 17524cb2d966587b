"""CycDE through RLlib's and Tune's own interfaces, as a user of those libraries calls it."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import CONVERGENCE_SETTINGS, SMOKE_SETTINGS, assert_policy_learned
from ray import tune
from ray.rllib.algorithms import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import kgrl
from kgrl.budget import Budget
from kgrl.errors import KgrlError
from kgrl.nn.policy import PathPolicy
from kgrl.recipe import Recipe
from kgrl.trainers import CycDE, CycDEConfig
from kgrl.trainers.cycde.algorithm import get_epoch_metrics
from kgrl.trainers.cycde.rl_module import CycDERLModule

RL_ONLY_SETTINGS = {"first_seq2seq_share": 0, "last_seq2seq_share": 0}


@pytest.fixture
def config(ray_runtime, synthetic_dataset_directory):
    config = CycDEConfig().environment("kgrl/KGWalk-v0", env_config={"data": synthetic_dataset_directory})
    return config.training(**SMOKE_SETTINGS).training(cycle_length=2, kl_weight=0.1)


@pytest.fixture
def stop_after_test():
    """A function that returns the given algorithm, and stops it when the test ends."""
    with ExitStack() as stack:

        def register_algorithm(algorithm):
            stack.callback(algorithm.stop)
            return algorithm

        yield register_algorithm


def assert_states_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for group, arrays in expected.items():
        np.testing.assert_equal(actual[group], arrays, err_msg=group)


def list_default_storage():
    return sorted(Path.home().glob("ray_results/*"))


def test_trainers_package_imports_rllib_lazily_and_keeps_environment_variables():
    code = (
        "import os, sys, kgrl.trainers; print('ray' in sys.modules, 'torch' in sys.modules, "
        "os.environ['RAY_USAGE_STATS_REPORT_URL'], os.environ['RAY_ENABLE_AUTO_CONNECT'])"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment["RAY_USAGE_STATS_REPORT_URL"] = "none"
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == ["False", "False", "none", "0"]


def test_config_applies_settings_over_base_recipe():
    config = CycDEConfig().training(kl_weight=0.25).training(recipe="paper").debugging(seed=7)
    expected = Recipe.load("paper").with_overrides({"kl_weight": 0.25, "seed": 7})
    assert config.get_recipe() == expected
    assert CycDEConfig().update_from_dict(config.to_dict()).get_recipe() == expected
    assert CycDEConfig().get_recipe() == Recipe.load()


def test_recipe_keys_shadow_no_rllib_option_except_seed():
    assert [name for name in Recipe.model_fields if hasattr(AlgorithmConfig(), name)] == ["seed"]


@pytest.mark.parametrize(
    ("configure", "message"),
    [
        (lambda config: config.training(kl_wieght=0.1), 'No setting "kl_wieght".*kl_weight'),
        (lambda config: config.training(lr=0.1), 'No setting "lr"'),
        (lambda config: config.training(kl_weight=-1), "kl_weight = -1"),
        (lambda config: CycDEConfig(), "has no data"),
        (lambda config: config.environment("CartPole-v1"), "CartPole-v1"),
        (lambda config: config.environment(env_config={"max_hops": 2}), r"max_hops.*training\(\)"),
        (lambda config: config.environment(env_config={"reward_function": 1}), "must be a function"),
        (lambda config: config.learners(num_learners=1), "num_learners=1"),
        (lambda config: config.evaluation(validation_epochs="some"), "validation_epochs"),
        (lambda config: config.callbacks(on_episode_end=print), "on_episode_end is never called"),
    ],
)
def test_config_refuses_unusable_options(config, configure, message):
    with pytest.raises(KgrlError, match=message):
        configure(config).build_algo()


def test_train_reports_metrics_until_schedule_ends(config):
    storage_before = list_default_storage()
    algorithm = config.training(epochs=2).build_algo()
    first_result = algorithm.train()
    last_result = algorithm.train()
    assert 0 < first_result["valid_mrr"] <= 1
    assert [first_result[name] for name in ("phase", "updates", "done")] == ["seq2seq", 3, False]
    assert [last_result[name] for name in ("phase", "training_iteration", "done")] == ["rl", 2, True]
    assert "seq2seq_loss" not in last_result
    assert json.loads(json.dumps(get_epoch_metrics(last_result))).keys() == algorithm.history[-1].keys() - {"elapsed"}
    with pytest.raises(KgrlError, match="All 2 epochs"):
        algorithm.train()
    assert list_default_storage() == storage_before


def test_budget_limits_only_next_iteration(config):
    algorithm = config.build_algo()
    algorithm.set_budget(Budget(steps=5))
    assert algorithm.train()["updates"] == 5
    algorithm.set_budget(Budget(seconds=0))
    assert algorithm.train()["updates"] == 1
    assert algorithm.train()["updates"] == SMOKE_SETTINGS["epoch_updates"]
    with pytest.raises(KgrlError, match="deadline or at least one step"):
        algorithm.set_budget(Budget())


def test_prepared_inputs_train_identically_and_stay_out_of_config(config):
    expected_algorithm = config.training(cycle_length=4).build_algo()
    prepared_config = CycDEConfig.from_inputs(expected_algorithm.inputs)
    algorithm = prepared_config.build_algo()
    assert algorithm.inputs is expected_algorithm.inputs
    assert algorithm.env_runner.config.env_config == {}
    result = algorithm.train()
    assert result["seq2seq_loss"] == expected_algorithm.train()["seq2seq_loss"]
    assert "valid_mrr" not in result  # The first epoch ends neither a phase nor a cycle.
    with pytest.raises(KgrlError, match="requires env_config"):
        algorithm.build_model()
    with pytest.raises(KgrlError, match="its own recipe"):
        prepared_config.training(max_hops=3).build_algo()


@pytest.mark.parametrize("runner_count", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_checkpoint_continues_identically(config, stop_after_test, tmp_path, monkeypatch, runner_count):
    monkeypatch.chdir(tmp_path)
    algorithm = stop_after_test(config.env_runners(num_env_runners=runner_count).build_algo())
    for _ in range(3):
        algorithm.train()
    path = algorithm.save_to_path("checkpoint")
    expected_results = [algorithm.train() for _ in range(2)]
    expected_state = algorithm.state_dict()
    restored_algorithm = stop_after_test(CycDE.from_checkpoint(path))
    algorithm.restore_from_path("checkpoint")  # Its runner holds later weights, which it must discard.
    for continued_algorithm in (restored_algorithm, algorithm):
        for expected_result in expected_results:
            result = continued_algorithm.train()
            for name in ("training_iteration", "epoch", "kl", "valid_mrr"):
                assert result[name] == expected_result[name]
            assert result["runners"] == runner_count
        assert len(continued_algorithm.history) == 5
        assert_states_equal(continued_algorithm.state_dict(), expected_state)


def test_checkpoint_restores_without_data_files(config, tmp_path, synthetic_dataset_directory):
    link = tmp_path / "data"
    link.symlink_to(synthetic_dataset_directory)
    algorithm = config.environment(env_config={"data": link}).build_algo()
    algorithm.train()
    checkpoint = algorithm.save(str(tmp_path / "checkpoint")).checkpoint
    link.unlink()
    restored_algorithm = CycDE.from_checkpoint(checkpoint)
    assert restored_algorithm.evaluate() == algorithm.evaluate()
    assert restored_algorithm.build_model().evaluate()["tail"] == algorithm.build_model().evaluate()["tail"]


@pytest.mark.slow
def test_tuner_searches_recipe_key_until_schedule_ends(config, stop_after_test, tmp_path):
    storage_before = list_default_storage()
    config.training(epochs=2).env_runners(num_env_runners=1)
    stop_after_test(config.build_algo())  # Its runner must not hold a CPU that the trials wait for.
    results = tune.Tuner(
        CycDE,
        param_space=config.training(kl_weight=tune.grid_search([0.0, 0.1])),
        tune_config=tune.TuneConfig(metric="valid_mrr", mode="max", time_budget_s=200),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    assert not results.errors
    assert [result.metrics["training_iteration"] for result in results] == [2, 2]
    assert {result.config["kl_weight"]: "kl" in result.metrics for result in results} == {0.0: False, 0.1: True}
    best_result = results.get_best_result()
    restored_algorithm = stop_after_test(CycDE.from_checkpoint(best_result.checkpoint))
    assert restored_algorithm.evaluate()["valid_mrr"] == pytest.approx(best_result.metrics["valid_mrr"])
    assert list_default_storage() == storage_before


def test_callbacks_run_with_ready_algorithm(config):
    events = []

    class RecordingCallback(RLlibCallback):
        def on_environment_created(self, *, env, **_):
            events.append(("environment", env.num_envs))

        def on_algorithm_init(self, *, algorithm, **_):
            events.append(("init", algorithm.learner.step_count))

        def on_sample_end(self, *, samples, metrics_logger, **_):
            metrics_logger.log_value("batch_count", 1, reduce="sum")

        def on_evaluate_start(self, **_):
            events.append(("evaluate", None))

        def on_evaluate_end(self, *, evaluation_metrics, **_):
            events.append(("evaluated", evaluation_metrics["valid_mrr"]))

    config.callbacks(RecordingCallback, on_train_result=lambda result, **_: result.update(custom=result["epoch"]))
    result = config.evaluation(evaluation_interval=1).build_algo().train()
    assert events == [("environment", 64 * 8), ("init", 0), ("evaluate", None), ("evaluated", result["valid_mrr"])]
    assert result["evaluation"]["valid_mrr"] == result["valid_mrr"]
    assert result["env_runners"]["batch_count"] == 3
    assert result["custom"] == 1


def test_evaluate_uses_custom_function(config):
    config.evaluation(custom_evaluation_function=lambda algorithm, _: ({"epochs": algorithm.epoch_index}, 0, 0))
    assert config.build_algo().evaluate() == {"epochs": 0}


def test_set_weights_replaces_policy(config):
    algorithm = config.build_algo()
    other_algorithm = config.training(seed=1).build_algo()
    algorithm.set_weights(other_algorithm.get_weights())
    np.testing.assert_equal(algorithm.state_dict()["policy"], other_algorithm.state_dict()["policy"])


def test_build_model_returns_trained_kgrl_model(config, tmp_path):
    algorithm = config.training(**CONVERGENCE_SETTINGS).build_algo()
    with pytest.raises(KgrlError, match="untrained"):
        algorithm.build_model()
    untrained_mrr = algorithm.evaluate()["valid_mrr"]
    while not algorithm.train()["done"]:
        pass
    assert algorithm.evaluate()["valid_mrr"] > 2 * untrained_mrr
    algorithm.build_model().save(tmp_path / "model")
    assert_policy_learned(kgrl.load(tmp_path / "model"))


def test_policy_learns_from_custom_reward(config):
    config.environment(env_config={"reward_function": lambda walks: 1.0 * (walks.hop_count == 1)})
    config.training(epochs=1, epoch_updates=60, learning_rate=0.01, rl_loss="reinforce", **RL_ONLY_SETTINGS)
    algorithm = config.build_algo()
    assert algorithm.env_runner.sample().reward.mean() < 0.4
    algorithm.train()
    assert algorithm.env_runner.sample().reward.mean() > 0.7


def test_default_loss_refuses_negative_reward(config):
    config.environment(env_config={"reward_function": lambda walks: -1.0 * walks.hit})
    with pytest.raises(KgrlError, match="reinforce"):
        config.training(**RL_ONLY_SETTINGS).build_algo().train()


@pytest.mark.parametrize("runner_count", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_custom_policy_module_is_trained_and_sampled(config, stop_after_test, runner_count):
    class ScaledPolicy(PathPolicy):
        def compute_action_log_probs(self, output, *arguments):
            output = output._replace(relation_score_SR=self.scale * output.relation_score_SR)
            return super().compute_action_log_probs(output, *arguments)

    class ScaledModule(CycDERLModule):
        def create_policy(self, recipe, dimensions):
            policy = ScaledPolicy.from_config(recipe, dimensions)
            policy.scale = torch.nn.Parameter(torch.tensor([self.model_config["initial_scale"]]))
            return policy

    def log_scale(env_runner, metrics_logger, **_):
        metrics_logger.log_value(f"scale_{env_runner.worker_index}", env_runner.module.policy.scale.item(), window=1)

    config.rl_module(rl_module_spec=RLModuleSpec(ScaledModule, model_config={"initial_scale": 2.0}))
    config.training(epoch_updates=5, **RL_ONLY_SETTINGS).callbacks(on_sample_end=log_scale)
    config.env_runners(num_env_runners=runner_count)
    algorithm = stop_after_test(config.build_algo())
    sampled_scale = algorithm.train()["env_runners"][f"scale_{runner_count}"]
    assert sampled_scale != 2
    assert sampled_scale == pytest.approx(2, abs=0.1)
    with pytest.raises(KgrlError, match="cannot hold a ScaledPolicy"):
        algorithm.build_model()
