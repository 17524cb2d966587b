"""The supervised training loop: sampler, tensor batch, loss. It runs in intervals, and can be saved between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from kgrl.nn.tensor_utils import ArrayDict, TensorBatch, to_arrays, to_tensors
from kgrl.recipe import NUM_INTERVALS

WARMUP_STEPS = 20
MAX_GRADIENT_NORM = 1.0
WARM_START_LR_FACTOR = 0.3
"""Scales the learning rate after a warm start. The full rate would undo the earlier training."""

OptimizerDict = dict[str, torch.optim.Optimizer]
LRSchedule = Callable[[int, int], float]
"""Maps the zero-based indices of the interval and of the step in the whole run to a learning-rate factor."""


def decay_by_interval(interval: int, step: int) -> float:
    """Return a factor that warms up over `WARMUP_STEPS` steps, and decays linearly over `NUM_INTERVALS` intervals.

    It does not depend on the total number of steps, which is unknown under a time limit.
    """
    return (1 - (interval + 0.5) / NUM_INTERVALS) * min(1, (step + 1) / WARMUP_STEPS)


def seed_by_step[B](sample_batch: Callable[[np.random.Generator], B], seed: int) -> Callable[[int], B]:
    """Return a `get_batch` that depends only on `seed` and the step index, so that a resumed run is reproducible."""
    return lambda step: sample_batch(np.random.default_rng([seed, step + 1]))


class TrainingLoop[B: TensorBatch]:
    """Trains `model` by minimizing `compute_loss(get_batch(step))`, with each batch moved to the model's device."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: OptimizerDict,
        get_batch: Callable[[int], B],
        compute_loss: Callable[[B], Tensor],
        clipped_parameters: Sequence[Tensor] = (),
        lr_schedule: LRSchedule = decay_by_interval,
        steps_per_task: int = 16,
    ) -> None:
        """`get_batch` must be picklable. A worker calls it for `steps_per_task` steps in each of its tasks."""
        self.steps_per_task = steps_per_task
        self.model = model
        self.optimizers = optimizers
        self.get_batch = get_batch
        self.compute_loss = compute_loss
        self.clipped_parameters = clipped_parameters
        self.lr_schedule = lr_schedule
        self.base_lrs = [optimizer.param_groups[0]["lr"] for optimizer in optimizers.values()]
        self.interval_steps: list[int] = []

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def warm_start(self, weights: ArrayDict) -> None:
        self.model.load_state_dict(to_tensors(weights))
        self.base_lrs = [WARM_START_LR_FACTOR * base_lr for base_lr in self.base_lrs]

    def run_interval(self, steps: Iterable[object], batches: Iterator[B] | None = None) -> float | None:
        """Run one optimization step for each item of `steps`. Return the mean loss, or None if there was no step.

        `batches` replaces the calls of `get_batch`, and its items are already on the device.
        """
        total_loss = self.accumulate_loss(steps, batches)
        return total_loss.item() / self.interval_steps[-1] if self.interval_steps[-1] else None

    def run_steps(self, total_steps: int) -> None:
        """Run all intervals, with `total_steps` divided among them."""
        for step_count in split_steps(total_steps):
            self.accumulate_loss(range(step_count))

    def accumulate_loss(self, steps: Iterable[object], batches: Iterator[B] | None = None) -> Tensor:
        """Run an interval as `run_interval` does, and return the sum of its losses without reading it on the host."""
        device = self.device
        first_step = sum(self.interval_steps)
        batches = batches or (self.get_batch(step).to(device) for step in count(first_step))
        total_loss = torch.zeros((), device=device)
        self.interval_steps.append(0)
        for step, _ in enumerate(steps, first_step):
            total_loss += self.run_step(next(batches), self.lr_schedule(len(self.interval_steps) - 1, step))
            self.interval_steps[-1] += 1
        return total_loss

    def run_step(self, batch: B, lr_factor: float) -> Tensor:
        """Update the weights on `batch`, which is on the device, and return its loss."""
        loss = self.compute_loss(batch)
        loss.backward()
        if self.clipped_parameters:
            nn.utils.clip_grad_norm_(self.clipped_parameters, MAX_GRADIENT_NORM)
        for optimizer, base_lr in zip(self.optimizers.values(), self.base_lrs, strict=True):
            optimizer.param_groups[0]["lr"] = base_lr * lr_factor
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def state_dict(self) -> ArrayDict:
        """Return the step counts, and the weights and optimizer states under keys of the form `group/name`."""
        groups = {"model": to_arrays(self.model.state_dict())} | get_optimizer_states(self.optimizers)
        state = {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}
        return state | {"progress/interval_steps": np.array(self.interval_steps, np.int64)}

    def load_state_dict(self, state: ArrayDict) -> None:
        groups: dict[str, ArrayDict] = {}
        for key, array in state.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = array
        self.model.load_state_dict(to_tensors(groups["model"]))
        self.interval_steps = groups["progress"]["interval_steps"].tolist()
        load_optimizer_states(self.optimizers, groups)


def split_steps(steps: int | Sequence[int]) -> list[int]:
    """Return the step count of each interval. `steps` is either their total or the counts themselves."""
    if isinstance(steps, int):
        return np.diff(np.arange(NUM_INTERVALS + 1) * steps // NUM_INTERVALS).tolist()
    return list(steps)


def get_optimizer_states(optimizers: OptimizerDict) -> dict[str, ArrayDict]:
    return {
        f"{name} {index}": to_arrays(parameter_state)
        for name, optimizer in optimizers.items()
        for index, parameter_state in optimizer.state_dict()["state"].items()
    }


def load_optimizer_states(optimizers: OptimizerDict, state: dict[str, ArrayDict]) -> None:
    for name, optimizer in optimizers.items():
        saved_state = {int(key.split()[-1]): to_tensors(state[key]) for key in state if key.startswith(f"{name} ")}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved_state})
