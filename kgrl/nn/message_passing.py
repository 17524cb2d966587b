"""Relational message passing: a fused CPU kernel, which materializes no vector per edge, and a plain torch form."""

import numpy as np
from torch import Tensor

from kgrl.kernels import kernel
from kgrl.nn.kernel_function import KernelFunction, supports_kernels
from kgrl.nn.simd import LANE_COUNT, accumulate_vector, load_vector, make_zero_vector, sum_lanes


def pass_messages(
    sender_NE: Tensor, relation_RE: Tensor, gate_M: Tensor, edges_M3: Tensor, num_receivers: int
) -> Tensor:
    """Return each receiver's sum of gate × relation ⊙ sender. A row of `edges_M3` is (receiver, relation, sender)."""
    if supports_kernels(sender_NE, relation_RE, gate_M, width_multiple=LANE_COUNT):
        return KernelFunction.apply(_forward, _backward, sender_NE, relation_RE, gate_M, edges_M3, num_receivers)
    return pass_messages_torch(sender_NE, relation_RE, gate_M, edges_M3, num_receivers)


def pass_messages_torch(
    sender_NE: Tensor, relation_RE: Tensor, gate_M: Tensor, edges_M3: Tensor, num_receivers: int
) -> Tensor:
    """Compute `pass_messages` with plain torch operations, on any device and in any precision."""
    receiver_M, relation_M, sender_M = edges_M3.unbind(1)
    message_ME = gate_M[:, None] * sender_NE.index_select(0, sender_M) * relation_RE.index_select(0, relation_M)
    return message_ME.new_zeros(num_receivers, message_ME.shape[1]).index_add_(0, receiver_M, message_ME)


@kernel(nogil=True)
def _forward(
    sender_NE: np.ndarray, relation_RE: np.ndarray, gate_M: np.ndarray, edges_M3: np.ndarray, num_receivers: int
) -> np.ndarray:
    output_NE = np.zeros((num_receivers, sender_NE.shape[1]), np.float32)
    for m in range(len(edges_M3)):
        receiver, relation, sender = edges_M3[m, 0], edges_M3[m, 1], edges_M3[m, 2]
        gate = gate_M[m]
        for e in range(0, sender_NE.shape[1], LANE_COUNT):
            message = gate * load_vector(sender_NE, (sender, e)) * load_vector(relation_RE, (relation, e))
            accumulate_vector(output_NE, (receiver, e), message)
    return output_NE


@kernel(nogil=True)
def _backward(
    sender_NE: np.ndarray,
    relation_RE: np.ndarray,
    gate_M: np.ndarray,
    edges_M3: np.ndarray,
    num_receivers: int,
    output_grad_NE: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sender_grad_NE = np.zeros_like(sender_NE)
    relation_grad_RE = np.zeros_like(relation_RE)
    gate_grad_M = np.empty_like(gate_M)
    for m in range(len(edges_M3)):
        receiver, relation, sender = edges_M3[m, 0], edges_M3[m, 1], edges_M3[m, 2]
        gate = gate_M[m]
        gate_grad = make_zero_vector()
        for e in range(0, sender_NE.shape[1], LANE_COUNT):
            output_grad = load_vector(output_grad_NE, (receiver, e))
            state = load_vector(sender_NE, (sender, e))
            ungated_grad = output_grad * load_vector(relation_RE, (relation, e))
            accumulate_vector(sender_grad_NE, (sender, e), gate * ungated_grad)
            accumulate_vector(relation_grad_RE, (relation, e), gate * output_grad * state)
            gate_grad += ungated_grad * state
        gate_grad_M[m] = sum_lanes(gate_grad)
    return sender_grad_NE, relation_grad_RE, gate_grad_M
