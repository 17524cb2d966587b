"""Placement on multi-node clusters. Their GPUs are only declared, so no test here runs a stage on one."""

import json
import sys
import textwrap

import pytest
from graphs import SMOKE_SETTINGS, format_overrides
from processes import read_model_history, start_command, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("cluster", [0], indirect=True, ids=["head_without_cpus"])]

PROGRAM_TEMPLATE = """
import json, os, sys, ray, kgrl
from kgrl.trainers.reservation import reserve_resources
from kgrl.trainers.resources import ResourceRequest
from kgrl.trainers.session import ray_session

def describe_process(_=None):
    context = ray.get_runtime_context()
    gpus = context.get_assigned_resources().get("GPU", 0)
    return {{"node": context.get_node_id(), "gpus": gpus, "visible": os.environ.get("CUDA_VISIBLE_DEVICES")}}

def describe_actors(actors):
    return ray.get([actor.__ray_call__.remote(describe_process) for actor in actors])

with ray_session(sys.argv[2]):
{body}
print("RESULT", json.dumps(result))
"""


def start_program(directory, cluster, body, **environment):
    """Run `body` in a program that has joined `cluster` itself. It must assign `result`."""
    source = PROGRAM_TEMPLATE.format(body=textwrap.indent(textwrap.dedent(body), "    "))
    return start_command(directory, cluster.address, prefix=[sys.executable, "-c", source], **environment)


def read_result(run):
    return json.loads(run.wait_until_exit().partition("RESULT")[2].splitlines()[0])


def test_reservation_waits_for_gpu_node_and_then_uses_all_nodes(cluster, tmp_path):
    cpu_node = cluster.add_node(num_cpus=1)
    body = """
        with reserve_resources(ResourceRequest(device="cuda"), 2, 10**6) as reservation:
            result = [describe_actors(reservation.learners), describe_actors(reservation.pool_workers)]
            result += [ray.available_resources().get("CPU", 0), reservation.wait_seconds]
    """
    with start_program(tmp_path, cluster, body) as run:
        wait_until(lambda: "Waiting up to" in run.log.read_text() or run.process.poll() is not None)
        gpu_node = cluster.add_node(num_cpus=3, num_gpus=1)
        learners, workers, free_cpus, wait_seconds = read_result(run)
    assert learners == [{"node": gpu_node.node_id, "gpus": 0.5, "visible": "0"}] * 2
    assert {worker["node"] for worker in workers} == {cpu_node.node_id, gpu_node.node_id}
    assert free_cpus == 0
    assert wait_seconds > 3


def test_restart_keeps_cpus_after_loss_of_process_and_moves_after_loss_of_node(cluster, tmp_path):
    first_node = cluster.add_node(num_cpus=1)
    body = """
        import contextlib, time
        from kgrl.trainers.reservation import LearnerLostError

        def restart_after(function):
            reservation.learners[0].__ray_call__.remote(function)
            reservation.submit_task(0, "close", "close")
            with contextlib.suppress(LearnerLostError):
                reservation.wait_for_result()
            reservation.restart()
            return describe_actors(reservation.learners)[0]["node"]

        with reserve_resources(ResourceRequest(device="cpu"), 1, 0) as reservation:
            pending_group = ray.util.placement_group([{"CPU": 1}])
            result = [restart_after(lambda _: os._exit(1)), pending_group.wait(1)]
            ray.util.remove_placement_group(pending_group)
            print("RESTARTED", flush=True)
            result.append(restart_after(lambda _: time.sleep(600)))
    """
    with start_program(tmp_path, cluster, body, KGRL_RESOURCE_TIMEOUT="60") as run:
        wait_until(lambda: "RESTARTED" in run.log.read_text() or run.process.poll() is not None)
        second_node = cluster.add_node(num_cpus=1)
        cluster.remove_node(first_node, allow_graceful=False)
        assert read_result(run) == [first_node.node_id, False, second_node.node_id]


def test_train_times_out_with_message_if_no_node_joins(cluster, synthetic_dataset_directory, tmp_path):
    arguments = "train", synthetic_dataset_directory, "-o", tmp_path / "m", "--address", cluster.address
    options = "--device", "cuda", "--runners", 3, *format_overrides(SMOKE_SETTINGS)
    with start_command(tmp_path, *arguments, *options, KGRL_RESOURCE_TIMEOUT="5") as run:
        output = run.wait_until_exit(1)
    assert "Free in the cluster: 0 CPU and 0 GPU" in output
    assert "Timed out waiting for 4 CPU and part of a GPU" in output
    assert not list(tmp_path.glob("m*"))


def test_train_in_users_trial_runs_on_that_trials_resources(cluster, synthetic_dataset_directory, tmp_path):
    """The trial holds the whole cluster, so a request for a placement group of its own would never be met."""
    node = cluster.add_node(num_cpus=2, num_gpus=2)
    settings = SMOKE_SETTINGS | {"epochs": 2, "cycle_length": 2}
    body = f"""
        from ray import tune

        def run_trial(_):
            with reserve_resources(ResourceRequest(), 1, 0) as reservation:
                [learner] = describe_actors(reservation.learners)
            kgrl.train({str(synthetic_dataset_directory)!r}, {str(tmp_path / "m")!r}, settings={settings!r},
                       device="cpu", runners=1)
            tune.report({{"learner": json.dumps(learner), "trial": json.dumps(describe_process())}})

        other_job = ray.util.placement_group([{{"GPU": 1}}])
        other_job.wait()
        trainable = tune.with_resources(run_trial, tune.PlacementGroupFactory([{{"CPU": 1, "GPU": 0.5}}, {{"CPU": 1}}]))
        [trial] = tune.Tuner(trainable, run_config=tune.RunConfig(storage_path={str(tmp_path)!r}, verbose=0)).fit()
        assert not trial.error, trial.error
        result = [json.loads(trial.metrics[name]) for name in ("learner", "trial")]
    """
    with start_program(tmp_path, cluster, body) as run:
        learner, trial = read_result(run)
    assert (learner["node"], learner["visible"]) == (node.node_id, trial["visible"])
    assert trial["visible"] in ("0", "1")
    assert read_model_history(tmp_path / "m")[-1]["runners"] == 1


def test_worker_pool_shares_gpus_among_workers_of_gpu_nodes(cluster, tmp_path):
    cluster.add_node(num_cpus=1)
    gpu_node = cluster.add_node(num_cpus=2, num_gpus=1)
    body = """
        from kgrl.trainers.worker_pool import open_worker_pool

        with open_worker_pool(device="cuda") as pool:
            result = describe_actors(pool.actors)
    """
    with start_program(tmp_path, cluster, body) as run:
        assert read_result(run) == [{"node": gpu_node.node_id, "gpus": 0.5, "visible": "0"}] * 2


def test_worker_pool_completes_map_after_losing_node_with_three_workers(cluster, tmp_path):
    node = cluster.add_node(num_cpus=3)
    body = f"""
        import pathlib, time
        from kgrl.trainers.worker_pool import open_worker_pool

        def block_in_worker(_, item, driver_id=os.getpid()):
            if os.getpid() != driver_id:
                pathlib.Path({str(tmp_path)!r}, f"started-{{os.getpid()}}").touch()
                time.sleep(600)
            return item

        with open_worker_pool() as pool:
            assert pool.wait_until_ready() == 3
            result = list(pool.map("block", int, block_in_worker, range(20)))
    """
    with start_program(tmp_path, cluster, body) as run:
        wait_until(lambda: len(list(tmp_path.glob("started-*"))) == 3 or run.process.poll() is not None)
        cluster.remove_node(node)
        assert read_result(run) == list(range(20))
