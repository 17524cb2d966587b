"""Makes a pair of CPU kernels, for an output and for its gradients, one differentiable torch operation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def supports_kernels(*tensors: Tensor, width_multiple: int = 1) -> bool:
    """Return whether `tensors` are float32 on the CPU, and the first one's rows have a multiple of `width_multiple`."""
    is_float32 = all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
    return is_float32 and tensors[0].shape[-1] % width_multiple == 0


class KernelFunction(torch.autograd.Function):
    """Calls `forward(*inputs)`, and `backward(*inputs, output_grad)`, which omits the gradients of the last inputs."""

    @staticmethod
    def forward(ctx: Any, forward: Callable, backward: Callable, *inputs: Tensor | int) -> Tensor:
        ctx.backward_kernel = backward
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
        ctx.integers = [None if isinstance(value, Tensor) else value for value in inputs]
        return torch.from_numpy(forward(*(to_array(value) if isinstance(value, Tensor) else value for value in inputs)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.integers, strict=True)
        inputs = [integer if tensor is None else to_array(tensor) for tensor, integer in pairs]
        input_grads = ctx.backward_kernel(*inputs, to_array(gradients[0]))
        return None, None, *map(torch.from_numpy, input_grads), *[None] * (len(inputs) - len(input_grads))


def to_array(tensor: Tensor) -> np.ndarray:
    """Return a contiguous array, which shares the memory of `tensor` if that is contiguous."""
    return tensor.detach().contiguous().numpy()
