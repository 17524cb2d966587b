"""Searches on a cluster whose head has no CPUs."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from graphs import CONVERGENCE_SETTINGS, SMOKE_SETTINGS, assert_policy_learned, format_overrides
from processes import ManagedProcess, start_command, wait_until

import kgrl

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("cluster", [0], indirect=True)]


def list_process_titles(node):
    with suppress(psutil.Error):
        return [
            " ".join(child.cmdline())
            for child in psutil.Process(node.all_processes["raylet"][0].process.pid).children()
        ]
    return []


def test_tune_times_out_with_message_without_gpu_node(cluster, synthetic_dataset_directory, tmp_path):
    options = "--address", cluster.address, "--device", "cuda", *format_overrides(SMOKE_SETTINGS)
    arguments = "tune", synthetic_dataset_directory, "-o", tmp_path / "s", *options
    with start_command(tmp_path, *arguments, KGRL_RESOURCE_TIMEOUT="5") as run:
        output = run.wait_until_exit(1)
    assert "Waiting up to" in output
    assert "Timed out waiting for 1 CPU and part of a GPU" in output
    assert not (tmp_path / "s").exists()


@pytest.mark.skipif(subprocess.run("unshare -m true", shell=True).returncode != 0, reason="needs a mount namespace")
def test_pbt_resumes_without_shared_storage_on_node_that_joins_later(cluster, synthetic_dataset_directory, tmp_path):
    """The driver's data and output are on a file system that only it can see."""
    private_directory = tmp_path / "private"
    private_directory.mkdir()
    space_file = tmp_path / "space.toml"
    space_file.write_text("[kl_weight]\nlow=0.01\nhigh=0.1")
    options = json.dumps({"space": str(space_file), "settings": CONVERGENCE_SETTINGS})
    script = 'mount -t tmpfs none "$0" && cp -r "$1" "$0/data" && cd "$0" && shift && "$@" && cp -r search ..'
    command = ["unshare", "-m", "sh", "-c", script, private_directory, synthetic_dataset_directory]
    command += [sys.executable, Path(__file__).with_name("cluster_search.py"), cluster.address, options]
    run = ManagedProcess(command, tmp_path / "log", {})
    try:
        wait_until(lambda: "Waiting up to" in run.log.read_text() or run.process.poll() is not None)
        node = cluster.add_node(num_cpus=5, num_gpus=1)
        wait_until(lambda: "ray::trial-01" in "".join(list_process_titles(node)) or run.process.poll() is not None)
        assert run.process.poll() is None, run.log.read_text()
        report = json.loads(run.wait_until_exit().splitlines()[-1])
    finally:
        for process in run.list_processes():
            process.kill()
    assert not list(private_directory.iterdir())
    assert report["statuses"] == ["finished", "finished"]
    assert sorted(result["epoch"] for result in report["results"]) == [5, 5, 6, 6, 7, 7, 8, 8]
    assert all(result["bundles"] == [{"CPU": 1, "GPU": 0.3333}, {"CPU": 1}] for result in report["results"])
    assert report["states"] == ["REMOVED"]
    model = kgrl.load(tmp_path / "search" / "best")
    assert "gnn" in model.bundle.components
    assert_policy_learned(model, min_mrr=0.9)


def test_trial_fits_gnn_with_workers_in_its_placement_group(cluster, synthetic_dataset_directory, tmp_path):
    node = cluster.add_node(num_cpus=3)
    space_file = tmp_path / "space.toml"
    space_file.write_text("[gnn_hidden_dim]\nchoices=[8]")
    settings = format_overrides(SMOKE_SETTINGS | {"surveyor_updates": 200, "scorer_updates": 0})
    options = "--address", cluster.address, "--space", space_file, "--trials", 1, "--runners", 2, *settings
    with start_command(tmp_path, "tune", synthetic_dataset_directory, "-o", tmp_path / "s", *options) as run:

        def is_fitting_in_learner():
            titles = "".join(list_process_titles(node))
            return "ray::trial-01,gnn_hidden_dim=8" in titles and "ray::gnn" in titles

        wait_until(lambda: is_fitting_in_learner() or run.process.poll() is not None)
        assert run.process.poll() is None, run.log.read_text()
        output = run.wait_until_exit()
    assert "1 at a time, with 2 runners each" in output
    assert "tensorboard --logdir" in output
    model = kgrl.load(tmp_path / "s" / "best")
    assert model.recipe.gnn_hidden_dim == 8
    assert model.evaluate()["alone"]["surveyor"]["tail"]["mrr"] > 0.8
