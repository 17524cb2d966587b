"""Conversions between tensors on any device and NumPy arrays, which hold the graph and all serialized state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

ArrayDict = dict[str, np.ndarray]
BUFFER_ALIGNMENT = 64


@dataclass(frozen=True)
class TensorBatch:
    """The base class of the records that samplers produce and networks consume. It may nest batches and sequences."""

    def to(self, device: torch.device | str) -> Self:
        """Return a copy with every tensor on `device`. A batch on the CPU reaches a GPU in one non-blocking copy."""
        if torch.device(device).type != "cpu":
            tensors: list[Tensor] = []
            _map_leaves(self, Tensor, tensors.append)
            if all(tensor.is_cpu for tensor in tensors):
                return self.pack().to(device)
        return _map_leaves(self, Tensor, lambda tensor: tensor.to(device))

    def pack(self) -> PackedBatch[Self]:
        """Return this batch, which must be on the CPU, as one buffer. Ray's object store shares it without a copy."""
        chunks = [np.zeros(0, np.uint8)]
        byte_count = 0

        def append_tensor(tensor: Tensor) -> _TensorSlot:
            nonlocal byte_count
            slot = _TensorSlot(slice(byte_count, byte_count + tensor.nbytes), tensor.dtype, tuple(tensor.shape))
            padding = np.zeros(-tensor.nbytes % BUFFER_ALIGNMENT, np.uint8)
            chunks.extend([tensor.numpy().ravel().view(np.uint8), padding])
            byte_count += tensor.nbytes + len(padding)
            return slot

        layout = _map_leaves(self, Tensor, append_tensor)
        return PackedBatch(layout, np.concatenate(chunks))


@dataclass(frozen=True)
class _TensorSlot:
    byte_range: slice
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class PackedBatch[B: TensorBatch]:
    layout: B
    """The batch, with a `_TensorSlot` in place of each tensor."""
    buffer: np.ndarray

    def to(self, device: torch.device | str) -> B:
        """Return the batch, whose tensors are views of one new buffer on `device`. This does not wait for a GPU."""
        host_buffer = torch.empty(len(self.buffer), dtype=torch.uint8, pin_memory=torch.device(device).type == "cuda")
        np.copyto(host_buffer.numpy(), self.buffer)
        buffer = host_buffer.to(device, non_blocking=True)
        return _map_leaves(
            self.layout, _TensorSlot, lambda slot: buffer[slot.byte_range].view(slot.dtype).view(slot.shape).data
        )


def _map_leaves(value: Any, leaf_type: type, function: Callable[[Any], Any]) -> Any:
    """Return a copy of `value` in which `function` has replaced each nested instance of `leaf_type`."""
    if isinstance(value, leaf_type):
        return function(value)
    if isinstance(value, TensorBatch):
        return type(value)(**{name: _map_leaves(item, leaf_type, function) for name, item in vars(value).items()})
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(item, leaf_type, function) for item in value)
    return value


def to_index_tensor(array: np.ndarray, reference_tensor: Tensor | None = None) -> Tensor:
    """Return an int64 copy of `array`, on the device of `reference_tensor` or else on the CPU."""
    tensor = torch.from_numpy(array.astype(np.int64))
    return tensor if reference_tensor is None else tensor.to(reference_tensor.device)


def gather_rows(values: Tensor, rows: np.ndarray) -> Tensor:
    """Return `values[rows]`, with a gradient that is summed in a fixed order."""
    return values.index_select(0, to_index_tensor(rows, values))


def to_arrays(tensors: dict[str, Tensor]) -> ArrayDict:
    return {name: tensor.detach().to("cpu", copy=True).numpy() for name, tensor in tensors.items()}


def to_tensors(arrays: ArrayDict) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}


def load_weights[M: nn.Module](module: M, weights: ArrayDict | None) -> M:
    """Load `weights` into `module` unless they are None or empty, and return `module`."""
    if weights:
        module.load_state_dict(
            {name: torch.from_numpy(np.require(array, requirements="W")) for name, array in weights.items()}
        )
    return module


@contextmanager
def fork_rng(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator with `seed`, and restore its state on exit.

    The generator is process-wide, so only one thread at a time may use it. Dropout on a GPU is not covered.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
