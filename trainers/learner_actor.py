"""The Ray actor in which stages run, and the idle ones that later runs reuse. Importing this does not import torch."""

import gc
import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from logging.handlers import BufferingHandler
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kgrl.cpu import GC_THRESHOLD
from kgrl.trainers.transfer import Payload

MAX_IDLE_LEARNERS = 2
RESET_TIMEOUT_SECONDS = 2
"""A learner that is still busy after this time is killed instead of being kept."""

_idle_learners: dict[tuple[str, str], list[Any]] = {}
"""By job and node. They hold no Ray resources, and end with this process's connection to Ray."""


class Learner:
    """Calls the methods of a `StageHost`, and returns what they log with their results."""

    def __init__(self) -> None:
        gc.set_threshold(GC_THRESHOLD)
        self.log_buffer = BufferingHandler(sys.maxsize)
        logging.getLogger("kgrl").addHandler(self.log_buffer)
        logging.getLogger("kgrl").setLevel(logging.INFO)
        self.host = import_module("kgrl.trainers.stage_host").StageHost()

    def __repr__(self) -> str:
        return "kgrl learner: training stages"

    def call_method(self, method: str, *arguments: Any) -> Payload:
        self.log_buffer.flush()
        result = getattr(self.host, method)(*arguments)
        return Payload(
            (result, [(record.name, record.levelno, record.getMessage()) for record in self.log_buffer.buffer])
        )


def start_learner(options: dict[str, Any]) -> Any:
    return ray.remote(Learner).options(**options).remote()


def take_local_learner() -> Any:
    """Return an idle learner on this node, or start one. It is in no placement group, since that would end it."""
    try:
        return _get_idle_learners().pop(0)
    except IndexError:
        strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        return start_learner({"num_cpus": 0, "scheduling_strategy": strategy})


def return_local_learners(learners: Sequence[Any]) -> None:
    """Keep `learners` for the next run, which saves it the imports of torch and RLlib, or else kill them."""
    resets = [learner.call_method.options(name="release memory").remote("close") for learner in learners]
    idle_learners = _get_idle_learners()
    for learner, reset in zip(learners, resets, strict=True):
        try:
            ray.get(reset, timeout=RESET_TIMEOUT_SECONDS)
        except ray.exceptions.RayError:
            ray.kill(learner)
        else:
            idle_learners.append(learner)
    del idle_learners[MAX_IDLE_LEARNERS:]  # Ray ends an actor that has no handle.


def _get_idle_learners() -> list[Any]:
    context = ray.get_runtime_context()
    return _idle_learners.setdefault((context.get_job_id(), context.get_node_id()), [])
