"""The softmax over each state's ragged action set (CycDE Eq. 20), with no padding and no gathered action matrix."""

from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor

from kgrl.kernels import kernel
from kgrl.nn.policy_sampler import ActionBatch
from kgrl.nn.sparse_embedding import SparseEmbedding

GRADIENT_PRUNE_MASS = 1e-3
"""The compiled backward pass skips unlikely actions, whose total probability in a state is below this value."""
ActionArrays = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The fields of `ActionBatch`, for the kernels."""
_FASTMATH_FLAGS = {"reassoc", "contract"}


def compute_action_log_probs(
    relation_score_SR: Tensor, query_SE: Tensor, embedding: SparseEmbedding, actions: ActionBatch
) -> Tensor:
    """Return each action's log-probability. Its logit is `relation score + query · entity embedding`."""
    if query_SE.device.type == "cpu":
        return _ActionLogSoftmax.apply(relation_score_SR, query_SE.contiguous(), embedding.weight, embedding, actions)
    return compute_action_log_probs_torch(relation_score_SR, query_SE, embedding, actions)


def compute_action_log_probs_torch(
    relation_score_SR: Tensor, query_SE: Tensor, embedding: SparseEmbedding, actions: ActionBatch
) -> Tensor:
    """Compute `compute_action_log_probs` with plain torch operations, on any device."""
    state_A = torch.repeat_interleave(actions.offsets.diff(), output_size=len(actions.row_A))
    flat_index_A = state_A * relation_score_SR.shape[1] + actions.relation_A
    relation_score_A = relation_score_SR.flatten().index_select(0, flat_index_A)
    logit_A = relation_score_A + (query_SE.index_select(0, state_A) * embedding(actions.row_A.long())).sum(1)
    return logit_A - segment_logsumexp(logit_A, state_A, len(query_SE)).index_select(0, state_A)


def segment_logsumexp(values_B: Tensor, segment_B: Tensor, num_segments: int) -> Tensor:
    """Return the logsumexp of `values_B` within each segment. No segment may be empty."""
    maxima = values_B.new_full((num_segments,), -torch.inf).scatter_reduce(0, segment_B, values_B.detach(), "amax")
    sums = values_B.new_zeros(num_segments).index_add(0, segment_B, (values_B - maxima[segment_B]).exp())
    return sums.log() + maxima


class _ActionLogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        relation_score_SR: Tensor,
        query_SE: Tensor,
        weight_NE: Tensor,
        embedding: SparseEmbedding,
        actions: ActionBatch,
    ) -> Tensor:
        log_prob_A = torch.empty(len(actions.row_A))
        action_arrays = actions.offsets.numpy(), actions.relation_A.numpy(), actions.row_A.numpy()
        tensors = log_prob_A, relation_score_SR, query_SE, weight_NE
        if torch.get_num_threads() > 1:
            _launch_parallel_kernel(_forward, tensors, action_arrays)
        else:  # Other threads may call this concurrently, and some of numba's threading layers are not thread-safe.
            out, relation_scores, queries, weights = (tensor.detach().numpy() for tensor in tensors)
            _forward_strided(out, relation_scores, queries, weights, action_arrays, 0, 1)
        ctx.save_for_backward(query_SE, log_prob_A)
        ctx.embedding = embedding
        ctx.actions = action_arrays
        ctx.relation_score_shape = relation_score_SR.shape
        return log_prob_A

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        query_SE, log_prob_A = ctx.saved_tensors
        relation_grad_SR = torch.zeros(ctx.relation_score_shape)
        query_grad_SE = torch.zeros_like(query_SE)
        inputs = gradients[0].contiguous(), log_prob_A, query_SE, ctx.embedding.weight
        outputs = relation_grad_SR, query_grad_SE, ctx.embedding.gradient, ctx.embedding.is_row_active
        _launch_parallel_kernel(_backward, (*inputs, *outputs), ctx.actions)
        return relation_grad_SR, query_grad_SE, None, None, None


def _launch_parallel_kernel(function: Any, tensors: tuple[Tensor, ...], actions: ActionArrays) -> None:
    """Call the kernel `function` on as many threads as torch uses."""
    thread_limit = torch.get_num_threads()
    num_threads = min(thread_limit, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    numba.set_num_threads(num_threads)
    if torch.get_num_threads() != thread_limit:  # Both use OpenMP, and numba's first call sets it to every core.
        torch.set_num_threads(thread_limit)
    function(*(tensor.detach().numpy() for tensor in tensors), actions, num_threads)


# The inner loops run over slices and index with unsigned integers. That removes numba's check for negative
# indices, which would prevent vectorization.


@kernel(fastmath=_FASTMATH_FLAGS | {"nnan"}, inline="always")
def _approximate_exp(x: np.float32) -> np.float32:
    """Return e^x for x <= 0, to five digits, as (e^(x/64))^64. Unlike the C library's `exp`, it can be vectorized."""
    one = np.float32(1)
    y = max(x, np.float32(-40)) * np.float32(1 / 64)
    power = np.float32(1 / 24) + y * np.float32(1 / 120)
    power = one + y * (one + y * (np.float32(1 / 2) + y * (np.float32(1 / 6) + y * power)))
    for _ in range(6):
        power *= power
    return power


@kernel(parallel=True)
def _forward(
    out_A: np.ndarray,
    relation_score_SR: np.ndarray,
    query_SE: np.ndarray,
    weight_NE: np.ndarray,
    actions: ActionArrays,
    num_threads: int,
) -> None:
    for thread in prange(num_threads):
        _forward_strided(out_A, relation_score_SR, query_SE, weight_NE, actions, np.int64(thread), num_threads)  # type: ignore[arg-type]


@kernel(nogil=True, fastmath=_FASTMATH_FLAGS)
def _forward_strided(
    out_A: np.ndarray,
    relation_score_SR: np.ndarray,
    query_SE: np.ndarray,
    weight_NE: np.ndarray,
    actions: ActionArrays,
    first_state: int,
    stride: int,
) -> None:
    offsets, relation_A, entity_A = actions
    for s in range(first_state, len(query_SE), stride):
        span = slice(offsets[s], offsets[s + 1])
        _log_softmax(out_A[span], relation_score_SR[s], query_SE[s], weight_NE, relation_A[span], entity_A[span])


@kernel(fastmath=_FASTMATH_FLAGS)
def _log_softmax(
    out_A: np.ndarray,
    relation_score_R: np.ndarray,
    query_E: np.ndarray,
    weight_NE: np.ndarray,
    relation_A: np.ndarray,
    entity_A: np.ndarray,
) -> None:
    max_logit = np.float32(-np.inf)
    total = np.float32(0)
    for a in range(len(out_A)):
        row = np.uint32(entity_A[a])
        logit = np.float32(0)
        for e in range(len(query_E)):
            logit += query_E[e] * weight_NE[row, e]
        logit += relation_score_R[np.uint32(relation_A[a])]
        out_A[a] = logit
        max_logit = max(max_logit, logit)
    for a in range(len(out_A)):
        total += _approximate_exp(out_A[a] - max_logit)
    log_normalizer = max_logit + np.log(total)
    for a in range(len(out_A)):
        out_A[a] -= log_normalizer


@kernel(parallel=True, fastmath=_FASTMATH_FLAGS)
def _backward(
    output_grad_A: np.ndarray,
    log_prob_A: np.ndarray,
    query_SE: np.ndarray,
    weight_NE: np.ndarray,
    relation_grad_SR: np.ndarray,
    query_grad_SE: np.ndarray,
    weight_grad_NE: np.ndarray,
    is_row_active_N: np.ndarray,
    actions: ActionArrays,
    num_threads: int,
) -> None:
    """Accumulate the gradients. Threads partition the states, then the embedding rows, so sums are deterministic."""
    offsets, relation_A, entity_A = actions
    logit_grad_A = np.empty_like(log_prob_A)
    for thread in prange(num_threads):
        for s in range(thread, len(query_SE), num_threads):
            span = slice(offsets[s], offsets[s + 1])
            _compute_logit_grads(logit_grad_A[span], output_grad_A[span], log_prob_A[span])
            _accumulate_query_grads(
                relation_grad_SR[s], query_grad_SE[s], logit_grad_A[span], weight_NE, relation_A[span], entity_A[span]
            )
    for thread in prange(num_threads):
        start_row = len(weight_NE) * thread // num_threads
        end_row = len(weight_NE) * (thread + 1) // num_threads
        for s in range(len(query_SE)):
            span = slice(offsets[s], offsets[s + 1])
            _accumulate_embedding_grads(
                weight_grad_NE, is_row_active_N, start_row, end_row, logit_grad_A[span], query_SE[s], entity_A[span]
            )


@kernel(fastmath=_FASTMATH_FLAGS)
def _compute_logit_grads(logit_grad_A: np.ndarray, output_grad_A: np.ndarray, log_prob_A: np.ndarray) -> None:
    total = np.float32(0)
    min_log_prob = np.float32(np.log(GRADIENT_PRUNE_MASS / max(len(logit_grad_A), 100)))
    for a in range(len(logit_grad_A)):
        total += output_grad_A[a]
    for a in range(len(logit_grad_A)):
        logit_grad_A[a] = output_grad_A[a] - (
            total * _approximate_exp(log_prob_A[a]) if log_prob_A[a] > min_log_prob else np.float32(0)
        )


@kernel(fastmath=_FASTMATH_FLAGS)
def _accumulate_query_grads(
    relation_grad_R: np.ndarray,
    query_grad_E: np.ndarray,
    logit_grad_A: np.ndarray,
    weight_NE: np.ndarray,
    relation_A: np.ndarray,
    entity_A: np.ndarray,
) -> None:
    for a in range(len(logit_grad_A)):
        row = np.uint32(entity_A[a])
        logit_grad = logit_grad_A[a]
        if logit_grad != 0:
            relation_grad_R[np.uint32(relation_A[a])] += logit_grad
            for e in range(len(query_grad_E)):
                query_grad_E[e] += logit_grad * weight_NE[row, e]


@kernel(fastmath=_FASTMATH_FLAGS)
def _accumulate_embedding_grads(
    weight_grad_NE: np.ndarray,
    is_row_active_N: np.ndarray,
    start_row: int,
    end_row: int,
    logit_grad_A: np.ndarray,
    query_E: np.ndarray,
    entity_A: np.ndarray,
) -> None:
    for a in range(len(logit_grad_A)):
        row = np.uint32(entity_A[a])
        logit_grad = logit_grad_A[a]
        if start_row <= row < end_row and logit_grad != 0:
            is_row_active_N[row] = True
            for e in range(len(query_E)):
                weight_grad_NE[row, e] += logit_grad * query_E[e]
