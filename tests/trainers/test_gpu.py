"""The CLI on a machine with a GPU, which it should detect automatically."""

import pytest
from devices import needs_cuda
from graphs import CONVERGENCE_SETTINGS, assert_policy_learned, evaluate_policy_mrr, format_overrides
from processes import list_node_actors, read_checkpoint_history, read_model_history, run_command, start_command

import kgrl

pytestmark = [pytest.mark.slow, needs_cuda]

SETTINGS = format_overrides(CONVERGENCE_SETTINGS)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_policy_learns_synthetic_rule_on_gpu(synthetic_dataset_directory, tiny_bert, tmp_path, recipe):
    """It needs a process of its own, because the Ray runtime of the other tests declares no GPU."""
    options = "--recipe", recipe, *format_overrides(CONVERGENCE_SETTINGS | {"text_model": str(tiny_bert)})
    result = run_command("train", synthetic_dataset_directory, "-o", tmp_path / "m", *options)
    assert "Training on cuda" in result.stderr
    model = kgrl.load(tmp_path / "m")
    assert_policy_learned(model)
    assert model.evaluate()["tail"]["mrr"] > 0.95


@pytest.mark.parametrize(("first_device", "second_device"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_train_resumes_killed_run_on_either_device(synthetic_dataset_directory, tmp_path, first_device, second_device):
    output_directory = tmp_path / "m"
    options = "--resume", "--runners", 1, *SETTINGS
    command = "train", synthetic_dataset_directory, "-o", output_directory, *options, "--device"
    with start_command(tmp_path, *command, first_device) as run:
        run.wait_until_epoch(output_directory, 3)
    history = read_checkpoint_history(output_directory)
    result = run_command(*command, second_device)
    assert f"Resuming after epoch {len(history)}" in result.stderr
    assert f"Training on {second_device}" in result.stderr
    assert read_model_history(output_directory)[: len(history)] == history
    assert evaluate_policy_mrr(kgrl.load(output_directory)) > 0.95


def test_train_schedules_learner_on_gpu_node(cluster, synthetic_dataset_directory, tmp_path):
    node = cluster.add_node(num_cpus=1, num_gpus=1)
    output_directory = tmp_path / "m"
    options = "--address", cluster.address, "--runners", 1, *SETTINGS
    with start_command(tmp_path, "train", synthetic_dataset_directory, "-o", output_directory, *options) as run:
        run.wait_until_epoch(output_directory, 1)
        assert list_node_actors(node, "learner")
        assert "Training on cuda" in run.wait_until_exit()
    assert evaluate_policy_mrr(kgrl.load(output_directory)) > 0.95


@pytest.mark.parametrize("time_limit", [[], ["--minutes", 2]], ids=["fixed", "timed"])
def test_tune_selects_effective_learning_rate(synthetic_dataset_directory, tmp_path, time_limit):
    (space_file := tmp_path / "space.toml").write_text("[learning_rate]\nchoices = [1e-9, 0.01]\n")
    settings = format_overrides(
        CONVERGENCE_SETTINGS | {"entity_learning_rate": 1e-9, "epoch_updates": "auto" if time_limit else 20}
    )
    options = "--space", space_file, "--trials", 3, *time_limit, *settings
    result = run_command("tune", synthetic_dataset_directory, "-o", tmp_path / "s", *options)
    assert result.returncode == 0, result.stderr
    best_model = kgrl.load(tmp_path / "s" / "best")
    assert best_model.recipe.learning_rate == 0.01
    assert evaluate_policy_mrr(best_model) > 0.95
