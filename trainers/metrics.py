"""Publishes the stages' metrics to Ray, which exports them to Prometheus, and to a TensorBoard file."""

import struct
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.util.metrics import Gauge
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import scalar

from kgrl.atomic_io import wrap_write_errors
from kgrl.base_models import registry
from kgrl.base_models.protocol import TrainableBaseModel
from kgrl.trainers.stage import History
from kgrl.trainers.stage_runner import StageEvent

EVENTS_FILE = "events.out.tfevents.kgrl"

POLICY_METRIC_DESCRIPTIONS = {
    "epoch": "Epochs finished",
    "phase": "0 in seq2seq, 1 in RL",
    "seq2seq_loss": "Mean loss on demonstrations, without the KL penalty",
    "rl_loss": "Mean loss on rollouts, without the KL penalty",
    "kl": "KL divergence from the policy at the last phase switch, per replayed trajectory, before weighting",
    "gradient_norm": "Mean gradient norm before clipping, excluding the entity embeddings",
    "reward": "Mean reward of a rollout, including the shaped reward",
    "hit_rate": "Fraction of rollouts that ended at the query's target",
    "entropy": "Entropy of a whole trajectory, in nats, estimated from the rollouts",
    "valid_mrr": "The policy's filtered MRR over tails and heads of the held-out facts that select checkpoints",
    "valid_hits_at_1": "The policy's filtered Hits@1 on the same facts",
    "questions_per_second": "Training queries per second, including sampling and excluding validation",
    "waiting_share": "Fraction of the epoch in which the learner waited for a batch",
    "runners": "Active remote runners",
}
STAGE_METRICS = ("loss", "valid_mrr", "questions_per_second", "waiting_share")
"""The metrics that the other stages may have. Each is published with the stage's name as a prefix."""


def describe_metrics() -> dict[str, str]:
    """Return the description of each metric by name: the policy's, then those of each other stage."""
    descriptions = dict(POLICY_METRIC_DESCRIPTIONS)
    models = {model.name: model.display_name for model in registry.BASE_MODELS if issubclass(model, TrainableBaseModel)}
    for name, display_name in (models | {"meta_learner": "meta-learner"}).items():
        descriptions[f"{name}_loss"] = f"The {display_name}'s mean loss in an interval"
        descriptions[f"{name}_valid_mrr"] = f"The {display_name}'s filtered MRR on held-out facts"
        descriptions[f"{name}_questions_per_second"] = f"The {display_name}'s training queries per second"
        descriptions[f"{name}_waiting_share"] = (
            f"Fraction of an interval in which the {display_name} waited for a batch"
        )
    return descriptions | {
        "meta_learner_valid_mrr": "The adapted meta-learner's MRR on relations that it was not trained on",
        "few_shot_loss": "The few-shot reranker's mean loss in an interval",
        "few_shot_valid_mrr": "The few-shot reranker's MRR, cross-validated by relation",
        "reranker_loss": "The reranker's mean loss in an interval; without `judge`, the plausibility model's",
        "reranker_valid_mrr": "The whole model's filtered MRR on the held-out facts of its report",
    }


def publish_gauges(run_name: str, scalars: Mapping[str, float]) -> None:
    """Set the gauge of each of `scalars`, with the label `run`."""
    for name, value in scalars.items():
        _set_gauge(name, value, run=run_name)


def publish_progress(run_name: str, remaining_by_stage: Mapping[str, float]) -> None:
    """Publish each stage's completed fraction. `remaining_by_stage` has the fraction that has yet to run."""
    for stage, remaining_fraction in remaining_by_stage.items():
        _set_gauge("progress", 1 - remaining_fraction, run=run_name, stage=stage)


def extract_scalars(stage: str, metrics: dict[str, Any]) -> dict[str, float]:
    """Return those `metrics` of one interval of `stage` that are published, by their published names."""
    if stage != "policy":
        return {f"{stage}_{name}": metrics[name] for name in STAGE_METRICS if name in metrics}
    scalars = {name: metrics[name] for name in POLICY_METRIC_DESCRIPTIONS if metrics.get(name) is not None}
    return scalars | {"phase": float(metrics["phase"] == "rl")}


class MetricsLogger:
    """Publishes the metrics of one run of the pipeline. Without a `directory` it writes no TensorBoard file."""

    def __init__(self, directory: Path | None, run_name: str) -> None:
        self.directory = directory
        self.run_name = run_name
        self._published_counts: dict[str, int] = {}
        """The number of intervals of each stage that are published."""
        self._latest_scalars: dict[str, float] = {}
        self._start_time: float | None = None

    def publish_event(self, event: StageEvent) -> None:
        self.publish_histories(event.histories)
        publish_progress(self.run_name, event.remaining_by_stage)

    def publish_histories(self, histories: Mapping[str, History]) -> None:
        """Log the intervals that are new in `histories`, and set every gauge to its latest value."""
        points = []
        for stage, history in histories.items():
            published_count = self._published_counts.get(stage, 0)
            for step, metrics in enumerate(history[published_count:], published_count + 1):
                elapsed_seconds = metrics.get("elapsed") or history[-1].get("elapsed") or 0.0
                scalars = extract_scalars(stage, metrics)
                points += [(name, value, step, elapsed_seconds) for name, value in scalars.items()]
                self._latest_scalars |= scalars
            self._published_counts[stage] = len(history)
        publish_gauges(self.run_name, self._latest_scalars)
        if self.directory and points:
            self._write_points(self.directory / EVENTS_FILE, points)

    def _write_points(self, path: Path, points: list[tuple[str, float, int, float]]) -> None:
        """Append `points` to `path`. The first call replaces the file, so that a resumed run repeats no step."""
        events = []
        mode = "ab"
        if self._start_time is None:
            self._start_time = time.time() - max(elapsed_seconds for *_, elapsed_seconds in points)
            events.append(Event(wall_time=self._start_time, file_version="brain.Event:2"))
            mode = "wb"
        for name, value, step, elapsed_seconds in points:
            summary = scalar(f"kgrl/{name}", value)
            events.append(Event(wall_time=self._start_time + elapsed_seconds, step=step, summary=summary))
        # tensorboardX's writers cannot append, and the thread of `SummaryWriter` would hang on a full disk.
        with wrap_write_errors(path), path.open(mode) as file:
            for content in map(Event.SerializeToString, events):
                for field in (struct.pack("<Q", len(content)), content):  # The TFRecord format.
                    file.write(field + struct.pack("<I", masked_crc32c(field)))


def _set_gauge(name: str, value: float, **labels: str) -> None:
    _get_gauge(ray.get_runtime_context().get_worker_id(), name, tuple(labels)).set(value, labels)


@cache
def _get_gauge(worker_id: str, name: str, label_names: tuple[str, ...]) -> Gauge:
    """A gauge is exported only while it exists, and only to the Ray of the `worker_id` that created it."""
    descriptions = describe_metrics() | {"progress": "Completed fraction of a stage"}
    return Gauge(f"kgrl_{name}", descriptions[name], label_names)
