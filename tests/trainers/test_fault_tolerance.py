"""Fault tolerance, tested by killing real processes."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from graphs import CONVERGENCE_SETTINGS, assert_policy_learned, format_overrides
from processes import (
    list_node_actors,
    read_checkpoint_history,
    read_model_history,
    run_command,
    start_command,
    wait_until,
)

import kgrl
from kgrl.atomic_io import PARTIAL_NAME

pytestmark = pytest.mark.slow

SETTINGS = ["--device", "cpu", *format_overrides(CONVERGENCE_SETTINGS)]
KILL_DURING_WRITE = """
import os, signal, sys
from kgrl import cli
from kgrl import atomic_io

def write_and_kill(path, content):
    path.write_bytes(content[:1000])
    os.kill(os.getpid(), signal.SIGKILL)

atomic_io._write_and_fsync = write_and_kill
del sys.argv[0]
cli.main()"""
"""Runs the command given as its arguments, and kills it after the first 1,000 bytes of its first checkpoint."""


def read_policy_file(output_directory):
    return (output_directory / "policy.safetensors").read_bytes()


@pytest.mark.ci
def test_train_resumed_after_repeated_kills_matches_uninterrupted_run(synthetic_dataset_directory, tmp_path):
    uninterrupted_directory = tmp_path / "uninterrupted"
    output_directory = tmp_path / "m"
    result = run_command("train", synthetic_dataset_directory, "-o", uninterrupted_directory, "--runners", 0, *SETTINGS)
    assert result.returncode == 0
    command = "train", synthetic_dataset_directory, "-o", output_directory, "--runners", 0, "--resume", *SETTINGS

    with start_command(tmp_path, *command) as run:  # Ctrl-C reaches the entire process group.
        run.wait_until_epoch(output_directory, 1)
        assert len(run.list_processes()) > 3
        os.killpg(run.process.pid, signal.SIGINT)
        output = run.wait_until_exit(130)
        assert "--resume" in output
        assert "Traceback" not in output
        wait_until(lambda: not run.list_processes(), 10)

    with start_command(tmp_path, *command) as run:  # In the middle of an epoch.
        run.wait_until_epoch(output_directory, len(read_checkpoint_history(output_directory)) + 2)
        time.sleep(0.1)
        run.process.kill()
        wait_until(lambda: not run.list_processes(), 60)

    history = read_checkpoint_history(output_directory)
    with start_command(tmp_path, *command, prefix=[sys.executable, "-c", KILL_DURING_WRITE]) as run:
        run.wait_until_exit(-signal.SIGKILL)
    assert [path.stat().st_size for path in (tmp_path / "m.run").glob(f"{PARTIAL_NAME}-*")] == [1000]
    assert read_checkpoint_history(output_directory) == history

    assert f"Resuming after epoch {len(history)}" in run_command(*command).stderr
    assert read_policy_file(output_directory) == read_policy_file(uninterrupted_directory)


def test_save_killed_between_renames_preserves_old_model(trained_model_directory, tmp_path):
    output_directory = shutil.copytree(trained_model_directory, tmp_path / "m")
    code = "import kgrl, os; m = kgrl.load('m'); rename = os.rename\n"
    code += "os.rename = lambda *paths: (rename(*paths), os.kill(os.getpid(), 9)); m.save('m', True)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert not output_directory.exists()  # The old model has been renamed, and the new one has not.
    assert kgrl.load(output_directory).evaluate() == kgrl.load(trained_model_directory).evaluate()
    kgrl.load(trained_model_directory).save(output_directory, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


@pytest.mark.ci
def test_train_continues_after_removal_of_runner_node_and_of_learner_node(
    cluster, synthetic_dataset_directory, tmp_path
):
    """The learners need the node with two CPUs, which leaves the other two nodes to the runners."""
    learner_node = cluster.add_node(num_cpus=2)
    runner_node = cluster.add_node(num_cpus=1)
    output_directory = tmp_path / "m"
    options = "--address", cluster.address, "--runners", 2, *SETTINGS, "--set", "epochs=12"
    with start_command(tmp_path, "train", synthetic_dataset_directory, "-o", output_directory, *options) as run:
        run.wait_until_epoch(output_directory, 3)
        assert len(list_node_actors(runner_node, "runner")) == 1
        cluster.remove_node(runner_node, allow_graceful=False)
        run.wait_until_epoch(output_directory, len(read_checkpoint_history(output_directory)) + 2)
        assert len(list_node_actors(learner_node, "learner")) == 2
        cluster.remove_node(learner_node, allow_graceful=False)
        output = run.wait_until_exit()
    assert "Each stage continues from its last interval" in output
    assert "Traceback" not in output
    runner_counts = [metrics["runners"] for metrics in read_model_history(output_directory)]
    assert list(dict.fromkeys(runner_counts[2:])) == [2, 1, 0]
    model = kgrl.load(output_directory)
    assert_policy_learned(model)
    assert model.evaluate()["tail"]["mrr"] > 0.95


@pytest.mark.skipif(subprocess.run("unshare -m true", shell=True).returncode != 0, reason="needs a mount namespace")
@pytest.mark.parametrize(
    ("command", "model_path"), [(["train", "--runners", "1"], "m"), (["tune", "--trials", "2"], "m/best")]
)
def test_cluster_run_needs_no_shared_file_system(
    cluster, synthetic_dataset_directory, tiny_bert, tmp_path, command, model_path
):
    """The driver's data, text model and output are on a file system that only it can see."""
    cluster.add_node(num_cpus=1)
    private_directory = tmp_path / "private"
    private_directory.mkdir()
    script = 'mount -t tmpfs none "$0" && cp -r "$1" "$0/data" && cd "$0" && shift && TMPDIR="$0" "$@" && cp -r m ..'
    data_directory = shutil.copytree(synthetic_dataset_directory, tmp_path / "data")
    shutil.copytree(tiny_bert, data_directory / "bert")
    text_option = "--set", f"text_model={private_directory}/data/bert"
    options = "--address", cluster.address, *command[1:], *SETTINGS, *text_option
    arguments = command[0], private_directory / "data", "-o", private_directory / "m", *options
    prefix = ["unshare", "-m", "sh", "-c", script, private_directory, data_directory]
    with start_command(tmp_path, *arguments, prefix=prefix) as run:
        assert not re.search("Traceback|WARNING|ERROR|Configuration", run.wait_until_exit())
    assert not list(private_directory.iterdir())
    model = kgrl.load(tmp_path / model_path)
    assert_policy_learned(model)
    assert model.evaluate()["tail"]["mrr"] > 0.95
