"""An embedding table and its optimizer, whose cost per step depends on the batch and not on the entity count."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kgrl.kernels import kernel
from kgrl.nn.kernel_function import supports_kernels, to_array

ADAGRAD_EPSILON = 1e-10


class SparseEmbedding(nn.Module):
    """An embedding table that accumulates gradients in place, and flags the rows that have one in `is_row_active`.

    Autograd would allocate a table-sized gradient for every lookup. `RowAdagrad` consumes and clears the gradients.
    """

    is_row_active: Tensor

    def __init__(self, num_embeddings: int, embedding_dim: int, std: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(num_embeddings, embedding_dim) * std)
        self.register_buffer("is_row_active", torch.zeros(num_embeddings, dtype=torch.bool), persistent=False)

    def reallocate(self, num_embeddings: int) -> None:
        """Replace the table by an uninitialized one of `num_embeddings` rows."""
        self.weight = nn.Parameter(self.weight.new_empty(num_embeddings, self.weight.shape[1]))
        self.is_row_active = self.is_row_active.new_zeros(num_embeddings)

    def forward(self, row_B: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.weight.index_select(0, row_B)
        return _SparseLookup.apply(self.weight, row_B, self)

    @property
    def gradient(self) -> Tensor:
        if self.weight.grad is None:
            self.weight.grad = torch.zeros_like(self.weight)
        return self.weight.grad


class _SparseLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, row_B: Tensor, embedding: SparseEmbedding) -> Tensor:
        ctx.row_B = row_B
        ctx.embedding = embedding
        return weight.index_select(0, row_B)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        embedding = ctx.embedding
        row_B = ctx.row_B.long()
        if supports_kernels(embedding.weight):
            _add_rows(to_array(embedding.gradient), to_array(row_B), to_array(gradients[0]))
        else:
            embedding.gradient.index_add_(0, row_B, gradients[0].contiguous())
        embedding.is_row_active.index_fill_(0, row_B, True)
        return None, None, None


class RowAdagrad(torch.optim.Optimizer):
    """Adagrad with one accumulator per row, which changes only the active rows."""

    def __init__(self, embedding: SparseEmbedding, lr: float) -> None:
        super().__init__([embedding.weight], {"lr": lr})
        self.embedding = embedding
        self.state[embedding.weight]["squares"] = embedding.weight.new_zeros(len(embedding.weight))
        self.lr_scale = embedding.weight.new_ones(len(embedding.weight))
        """A learning-rate multiplier for each row."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        embedding = self.embedding
        gradient_NE = embedding.gradient
        squares_N = self.state[embedding.weight]["squares"]
        learning_rate = float(self.param_groups[0]["lr"])
        if supports_kernels(embedding.weight):
            tensors = embedding.weight, gradient_NE, squares_N, self.lr_scale, embedding.is_row_active.nonzero()[:, 0]
            _update_rows(learning_rate, *map(to_array, tensors))
        else:  # Listing the active rows would synchronize with the host. The other rows have zero gradients.
            squares_N += torch.linalg.vector_norm(gradient_NE, dim=1).square() / gradient_NE.shape[1]
            step_size_N = learning_rate * self.lr_scale * (squares_N + ADAGRAD_EPSILON).rsqrt()
            embedding.weight.addcmul_(gradient_NE, step_size_N[:, None], value=-1)
            gradient_NE.zero_()
        embedding.is_row_active.zero_()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Do nothing: `step` has cleared the active rows, and the gradient buffer is reused."""


@kernel(nogil=True)
def _add_rows(table_NE: np.ndarray, row_B: np.ndarray, values_BE: np.ndarray) -> None:
    for index, row in enumerate(row_B):
        for e in range(table_NE.shape[1]):
            table_NE[row, e] += values_BE[index, e]


@kernel(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def _update_rows(
    learning_rate: float,
    weight_NE: np.ndarray,
    gradient_NE: np.ndarray,
    squares_N: np.ndarray,
    lr_scale_N: np.ndarray,
    row_B: np.ndarray,
) -> None:
    """Take the step of `RowAdagrad` on the rows `row_B`, and clear their gradients."""
    width = weight_NE.shape[1]
    for row in row_B:
        total = np.float32(0)
        for e in range(width):
            total += gradient_NE[row, e] * gradient_NE[row, e]
        squares_N[row] += total / width
        step_size = np.float32(learning_rate * lr_scale_N[row] / np.sqrt(squares_N[row] + ADAGRAD_EPSILON))
        for e in range(width):
            weight_NE[row, e] -= step_size * gradient_NE[row, e]
            gradient_NE[row, e] = 0
