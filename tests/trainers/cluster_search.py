"""The program of test_tuner_cluster.py. It joins the cluster at `sys.argv[1]`, and interrupts and resumes a search."""

import json
import signal
import sys
import threading
from contextlib import suppress

import ray
from ray import tune

import kgrl
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.session import ray_session
from kgrl.trainers.tune import tuner

first_result = threading.Event()
results = []
run_stages = Pipeline.run_stages
plan_resources = tuner.plan_resources


def run_gnn_after_first_result(pipeline, recipe, stage_names=None, *arguments, **options):
    """Fail unless a trial runs while the GNN's stage has its resources."""
    if stage_names == {"gnn"}:
        assert first_result.wait(150)
    return run_stages(pipeline, recipe, stage_names, *arguments, **options)


def plan_gpu_fractions(nodes, device, *arguments, **options):
    """Reserve the declared GPU as for "cuda", but compute on the CPU."""
    return plan_resources(nodes, "cuda", *arguments, **options)._replace(device="cpu")


class Recorder(tune.Callback):
    def __init__(self, interrupt_epoch=None):
        self.interrupt_epoch = interrupt_epoch

    def on_trial_result(self, iteration, trials, trial, result, **_):
        first_result.set()
        if result["epoch"] == self.interrupt_epoch:
            self.interrupt_epoch = None
            signal.raise_signal(signal.SIGINT)
        results.append({"epoch": result["epoch"], "bundles": trial.placement_group_factory.bundles})


Pipeline.run_stages = run_gnn_after_first_result
tuner.plan_resources = plan_gpu_fractions
options = {"trials": 2, "scheduler": "pbt", "device": "cpu", **json.loads(sys.argv[2])}
with ray_session(sys.argv[1]):
    with suppress(KeyboardInterrupt):
        kgrl.tune("data", "search", runners=0, callbacks=[Recorder(interrupt_epoch=5)], **options)
    results.clear()
    tuned = kgrl.tune("data", "search", runners=1, callbacks=[Recorder()], resume=True, **options)
    states = {group["state"] for group in ray.util.placement_group_table().values()}
print(json.dumps({"results": results, "statuses": [trial.status for trial in tuned.trials], "states": list(states)}))
