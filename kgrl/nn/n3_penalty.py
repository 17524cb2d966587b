"""The N3 penalty of complex embeddings (Lacroix et al. 2018): a fused CPU kernel, and a plain torch form."""

import numpy as np
from torch import Tensor

from kgrl.kernels import kernel
from kgrl.nn.kernel_function import KernelFunction, supports_kernels


def compute_n3(pairs_BE: Tensor) -> Tensor:
    """Return each row's sum of |z|³, over the complex numbers z whose two parts are adjacent in `pairs_BE`."""
    if supports_kernels(pairs_BE):
        return KernelFunction.apply(_forward, _backward, pairs_BE)
    return compute_n3_torch(pairs_BE)


def compute_n3_torch(pairs_BE: Tensor) -> Tensor:
    return pairs_BE.unflatten(1, (-1, 2)).square().sum(2).pow(1.5).sum(1)


@kernel(nogil=True, fastmath={"reassoc", "contract"})
def _forward(pairs_BE: np.ndarray) -> np.ndarray:
    penalty_B = np.empty(len(pairs_BE), np.float32)
    for row in range(len(pairs_BE)):
        penalty = np.float32(0)
        for index in range(pairs_BE.shape[1] // 2):
            real, imaginary = pairs_BE[row, 2 * index], pairs_BE[row, 2 * index + 1]
            square = real * real + imaginary * imaginary
            penalty += square * np.sqrt(square)
        penalty_B[row] = penalty
    return penalty_B


@kernel(nogil=True, fastmath={"reassoc", "contract"})
def _backward(pairs_BE: np.ndarray, grad_B: np.ndarray) -> tuple[np.ndarray]:
    pairs_grad_BE = np.empty_like(pairs_BE)
    for row in range(len(pairs_BE)):
        row_scale = np.float32(3) * grad_B[row]
        for index in range(pairs_BE.shape[1] // 2):
            real, imaginary = pairs_BE[row, 2 * index], pairs_BE[row, 2 * index + 1]
            scale = row_scale * np.sqrt(real * real + imaginary * imaginary)
            pairs_grad_BE[row, 2 * index] = scale * real
            pairs_grad_BE[row, 2 * index + 1] = scale * imaginary
    return (pairs_grad_BE,)
