"""The GNN's operations on single nodes: fused CPU kernels, which read each state once, and plain torch forms."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from kgrl.kernels import kernel
from kgrl.nn.kernel_function import KernelFunction, supports_kernels
from kgrl.nn.simd import (
    LANE_COUNT,
    accumulate_vector,
    load_vector,
    make_zero_vector,
    mask_nonpositive,
    store_vector,
    sum_lanes,
)

LAYER_NORM_EPSILON = 1e-5


def gate_states(state_NE: Tensor, scale_QE: Tensor, attention_E: Tensor, query_N: Tensor) -> Tensor:
    """Return each state, times its query's scale, times an attention weight of 2 × sigmoid(state · attention)."""
    if supports_kernels(state_NE, width_multiple=LANE_COUNT):
        return KernelFunction.apply(_gate_forward, _gate_backward, state_NE, scale_QE, attention_E, query_N)
    return gate_states_torch(state_NE, scale_QE, attention_E, query_N)


def gate_states_torch(state_NE: Tensor, scale_QE: Tensor, attention_E: Tensor, query_N: Tensor) -> Tensor:
    weight_N = 2 * (state_NE @ attention_E).sigmoid()
    return state_NE * scale_QE.index_select(0, query_N) * weight_N[:, None]


def add_normalized(state_NE: Tensor, update_NE: Tensor, weight_E: Tensor, bias_E: Tensor) -> Tensor:
    """Return state + ReLU(LayerNorm(update)), where the layer norm has the parameters `weight_E` and `bias_E`."""
    if supports_kernels(state_NE, width_multiple=LANE_COUNT):
        return KernelFunction.apply(_residual_forward, _residual_backward, state_NE, update_NE, weight_E, bias_E)
    return add_normalized_torch(state_NE, update_NE, weight_E, bias_E)


def add_normalized_torch(state_NE: Tensor, update_NE: Tensor, weight_E: Tensor, bias_E: Tensor) -> Tensor:
    return state_NE + F.layer_norm(update_NE, weight_E.shape, weight_E, bias_E, LAYER_NORM_EPSILON).relu()


def read_out(hidden_ND: Tensor, scale_QD: Tensor, shift_QD: Tensor, weight_D: Tensor, query_N: Tensor) -> Tensor:
    """Return `weight_D` · ReLU(hidden × scale + shift) for each node, with the scale and the shift of its query."""
    if supports_kernels(hidden_ND, width_multiple=LANE_COUNT):
        return KernelFunction.apply(
            _readout_forward, _readout_backward, hidden_ND, scale_QD, shift_QD, weight_D, query_N
        )
    return read_out_torch(hidden_ND, scale_QD, shift_QD, weight_D, query_N)


def read_out_torch(hidden_ND: Tensor, scale_QD: Tensor, shift_QD: Tensor, weight_D: Tensor, query_N: Tensor) -> Tensor:
    return shift_QD.index_select(0, query_N).addcmul(hidden_ND, scale_QD.index_select(0, query_N)).relu() @ weight_D


@kernel(inline="always")
def _compute_attention(state_NE: np.ndarray, node: int, attention_E: np.ndarray) -> np.float32:
    logit = make_zero_vector()
    for e in range(0, len(attention_E), LANE_COUNT):
        logit += load_vector(state_NE, (node, e)) * load_vector(attention_E, e)
    return np.float32(2) / (np.float32(1) + np.exp(-sum_lanes(logit)))


@kernel(nogil=True, error_model="numpy")
def _gate_forward(
    state_NE: np.ndarray, scale_QE: np.ndarray, attention_E: np.ndarray, query_N: np.ndarray
) -> np.ndarray:
    output_NE = np.empty_like(state_NE)
    for node in range(len(state_NE)):
        query = query_N[node]
        weight = _compute_attention(state_NE, node, attention_E)
        for e in range(0, len(attention_E), LANE_COUNT):
            output = load_vector(state_NE, (node, e)) * load_vector(scale_QE, (query, e)) * weight
            store_vector(output_NE, (node, e), output)
    return output_NE


@kernel(nogil=True, error_model="numpy")
def _gate_backward(
    state_NE: np.ndarray, scale_QE: np.ndarray, attention_E: np.ndarray, query_N: np.ndarray, grad_NE: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    state_grad_NE = np.empty_like(state_NE)
    scale_grad_QE = np.zeros_like(scale_QE)
    attention_grad_E = np.zeros_like(attention_E)
    for node in range(len(state_NE)):
        query = query_N[node]
        weight = _compute_attention(state_NE, node, attention_E)
        weight_grad = make_zero_vector()
        for e in range(0, len(attention_E), LANE_COUNT):
            product = load_vector(grad_NE, (node, e)) * load_vector(state_NE, (node, e))
            weight_grad += product * load_vector(scale_QE, (query, e))
            accumulate_vector(scale_grad_QE, (query, e), product * weight)
        logit_grad = sum_lanes(weight_grad) * weight * (np.float32(1) - weight / np.float32(2))
        for e in range(0, len(attention_E), LANE_COUNT):
            direct_grad = load_vector(grad_NE, (node, e)) * load_vector(scale_QE, (query, e)) * weight
            store_vector(state_grad_NE, (node, e), direct_grad + logit_grad * load_vector(attention_E, e))
            accumulate_vector(attention_grad_E, e, logit_grad * load_vector(state_NE, (node, e)))
    return state_grad_NE, scale_grad_QE, attention_grad_E


@kernel(inline="always")
def _compute_moments(update_NE: np.ndarray, node: int) -> tuple[np.float32, np.float32]:
    """Return the mean of row `node`, and the reciprocal of its standard deviation."""
    inverse_dimension = np.float32(1 / update_NE.shape[1])
    total = squares = make_zero_vector()
    for e in range(0, update_NE.shape[1], LANE_COUNT):
        total += load_vector(update_NE, (node, e))
    mean = sum_lanes(total) * inverse_dimension
    for e in range(0, update_NE.shape[1], LANE_COUNT):
        deviation = load_vector(update_NE, (node, e)) - mean
        squares += deviation * deviation
    return mean, np.float32(1) / np.sqrt(sum_lanes(squares) * inverse_dimension + np.float32(LAYER_NORM_EPSILON))


@kernel(nogil=True, error_model="numpy")
def _residual_forward(
    state_NE: np.ndarray, update_NE: np.ndarray, weight_E: np.ndarray, bias_E: np.ndarray
) -> np.ndarray:
    output_NE = np.empty_like(state_NE)
    for node in range(len(state_NE)):
        mean, inverse_std = _compute_moments(update_NE, node)
        for e in range(0, len(weight_E), LANE_COUNT):
            normalized = (load_vector(update_NE, (node, e)) - mean) * inverse_std
            activation = normalized * load_vector(weight_E, e) + load_vector(bias_E, e)
            output = load_vector(state_NE, (node, e)) + mask_nonpositive(activation, activation)
            store_vector(output_NE, (node, e), output)
    return output_NE


@kernel(nogil=True, error_model="numpy")
def _residual_backward(
    state_NE: np.ndarray, update_NE: np.ndarray, weight_E: np.ndarray, bias_E: np.ndarray, grad_NE: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    update_grad_NE = np.empty_like(update_NE)
    weight_grad_E = np.zeros_like(weight_E)
    bias_grad_E = np.zeros_like(bias_E)
    inverse_dimension = np.float32(1 / len(weight_E))
    for node in range(len(update_NE)):
        mean, inverse_std = _compute_moments(update_NE, node)
        grad_sum = projection_sum = make_zero_vector()
        for e in range(0, len(weight_E), LANE_COUNT):
            weight = load_vector(weight_E, e)
            normalized = (load_vector(update_NE, (node, e)) - mean) * inverse_std
            grad = mask_nonpositive(load_vector(grad_NE, (node, e)), normalized * weight + load_vector(bias_E, e))
            accumulate_vector(weight_grad_E, e, grad * normalized)
            accumulate_vector(bias_grad_E, e, grad)
            normalized_grad = grad * weight
            store_vector(update_grad_NE, (node, e), normalized_grad)
            grad_sum += normalized_grad
            projection_sum += normalized_grad * normalized
        mean_grad = sum_lanes(grad_sum) * inverse_dimension
        mean_projection = sum_lanes(projection_sum) * inverse_dimension
        for e in range(0, len(weight_E), LANE_COUNT):
            normalized = (load_vector(update_NE, (node, e)) - mean) * inverse_std
            centered_grad = load_vector(update_grad_NE, (node, e)) - mean_grad - normalized * mean_projection
            store_vector(update_grad_NE, (node, e), inverse_std * centered_grad)
    return grad_NE.copy(), update_grad_NE, weight_grad_E, bias_grad_E


@kernel(nogil=True)
def _readout_forward(
    hidden_ND: np.ndarray, scale_QD: np.ndarray, shift_QD: np.ndarray, weight_D: np.ndarray, query_N: np.ndarray
) -> np.ndarray:
    output_N = np.empty(len(hidden_ND), np.float32)
    for node in range(len(hidden_ND)):
        query = query_N[node]
        total = make_zero_vector()
        for d in range(0, len(weight_D), LANE_COUNT):
            hidden = load_vector(hidden_ND, (node, d))
            activation = hidden * load_vector(scale_QD, (query, d)) + load_vector(shift_QD, (query, d))
            total += load_vector(weight_D, d) * mask_nonpositive(activation, activation)
        output_N[node] = sum_lanes(total)
    return output_N


@kernel(nogil=True)
def _readout_backward(
    hidden_ND: np.ndarray,
    scale_QD: np.ndarray,
    shift_QD: np.ndarray,
    weight_D: np.ndarray,
    query_N: np.ndarray,
    grad_N: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    hidden_grad_ND = np.empty_like(hidden_ND)
    scale_grad_QD = np.zeros_like(scale_QD)
    shift_grad_QD = np.zeros_like(shift_QD)
    weight_grad_D = np.zeros_like(weight_D)
    for node in range(len(hidden_ND)):
        query = query_N[node]
        grad = grad_N[node]
        for d in range(0, len(weight_D), LANE_COUNT):
            hidden = load_vector(hidden_ND, (node, d))
            scale = load_vector(scale_QD, (query, d))
            activation = hidden * scale + load_vector(shift_QD, (query, d))
            activation_grad = mask_nonpositive(grad * load_vector(weight_D, d), activation)
            store_vector(hidden_grad_ND, (node, d), activation_grad * scale)
            accumulate_vector(scale_grad_QD, (query, d), activation_grad * hidden)
            accumulate_vector(shift_grad_QD, (query, d), activation_grad)
            accumulate_vector(weight_grad_D, d, grad * mask_nonpositive(activation, activation))
    return hidden_grad_ND, scale_grad_QD, shift_grad_QD, weight_grad_D
