"""Compares the compiled action softmax and the in-place embedding gradient with plain autograd."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from devices import needs_cuda
from hypothesis import given
from hypothesis import strategies as st

from kgrl.graph.actions import Actions
from kgrl.nn.action_softmax import compute_action_log_probs, compute_action_log_probs_torch
from kgrl.nn.policy_sampler import ActionBatch
from kgrl.nn.sparse_embedding import RowAdagrad, SparseEmbedding


def compute_reference_log_probs(relation_score_SR, query_SE, weight_NE, actions):
    log_probs = []
    for state, query_E in enumerate(query_SE):
        span = slice(actions.offsets[state], actions.offsets[state + 1])
        relation_A = actions.relation[span].astype(int)
        entity_A = actions.entity[span].astype(int)
        log_probs.append((relation_score_SR[state, relation_A] + weight_NE[entity_A] @ query_E).log_softmax(0))
    return torch.cat(log_probs)


@pytest.mark.parametrize("function", [compute_action_log_probs, compute_action_log_probs_torch])
@given(
    action_counts=st.lists(st.integers(1, 30), min_size=1, max_size=6),
    embedding_dim=st.integers(1, 70),
    seed=st.integers(0, 99),
)
def test_action_log_probs_match_reference_values_and_gradients(function, action_counts, embedding_dim, seed):
    assert_matches_reference(function, "cpu", action_counts, embedding_dim, seed)


def assert_matches_reference(function, device, action_counts, embedding_dim, seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    num_actions = sum(action_counts)
    relation_A = rng.integers(5, size=num_actions, dtype=np.int32)
    entity_A = rng.integers(9, size=num_actions, dtype=np.int32)
    actions = Actions(np.cumsum([0, *action_counts]), relation_A, entity_A)
    embedding = SparseEmbedding(10, embedding_dim, 3 * embedding_dim**-0.5).to(device)
    inputs = [torch.randn(len(action_counts), size, device=device, requires_grad=True) for size in (5, embedding_dim)]
    output_grad_A = torch.randn(num_actions, device=device) * (torch.rand(num_actions, device=device) < 0.3)

    expected = compute_reference_log_probs(*inputs, embedding.weight, actions)
    actual = function(*inputs, embedding, ActionBatch.from_actions(actions).to(device))
    expected_grads = torch.autograd.grad(expected, [*inputs, embedding.weight], output_grad_A)
    actual.backward(output_grad_A)
    actual_grads = [*(tensor.grad for tensor in inputs), embedding.gradient]
    assert torch.allclose(actual, expected, atol=1e-4)
    for actual_grad, expected_grad in zip(actual_grads, expected_grads, strict=True):
        assert torch.allclose(actual_grad, expected_grad, atol=1e-3)
    assert embedding.is_row_active[embedding.gradient.any(1)].all()
    assert not embedding.is_row_active[9]


@needs_cuda
@pytest.mark.parametrize("embedding_dim", [1, 32, 70])
def test_action_log_probs_on_cuda_match_reference(embedding_dim):
    assert_matches_reference(compute_action_log_probs, "cuda", [1, 1100, 128, 7, 3000], embedding_dim, 0)


def test_row_adagrad_updates_only_active_rows():
    embedding = SparseEmbedding(3, 2, 0)
    optimizer = RowAdagrad(embedding, lr=0.5)
    for gradient in (3.0, 4.0):
        (gradient * embedding(torch.tensor([1])).sum()).backward()
        optimizer.step()
    assert embedding.weight[:, 0].tolist() == pytest.approx([0, -0.5 * (3 / 3 + 4 / 5), 0])
    assert not embedding.gradient.any()


def test_action_log_probs_do_not_prune_gradient_of_uniform_policy_at_hub():
    num_actions = 200_000
    relation_score_SR = torch.zeros(1, 2, requires_grad=True)
    relation_A = (np.arange(num_actions) % 2).astype(np.int32)
    actions = ActionBatch.from_actions(Actions(np.array([0, num_actions]), relation_A, np.zeros(num_actions, np.int32)))
    compute_action_log_probs(relation_score_SR, torch.zeros(1, 1), SparseEmbedding(1, 1, 0), actions)[0].backward()
    assert relation_score_SR.grad[0].tolist() == pytest.approx([0.5, -0.5], abs=0.01)


def test_action_log_probs_preserve_torch_thread_limit_when_numba_starts():
    """numba sets OpenMP's thread count to `NUMBA_NUM_THREADS` once per process, so this needs a new process.

    On one thread only the backward pass calls a parallel kernel. `numba.threading_layer` raises if none has run.
    """
    code = """
import numba, torch
from kgrl.nn.action_softmax import ActionBatch, SparseEmbedding, compute_action_log_probs
torch.set_num_threads(1)
actions = ActionBatch(torch.tensor([0, 1]), torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32))
relation_score_SR = torch.zeros(1, 1, requires_grad=True)
compute_action_log_probs(relation_score_SR, torch.zeros(1, 1), SparseEmbedding(1, 1, 0), actions).sum().backward()
numba.threading_layer()
print(torch.get_num_threads())"""
    environment = os.environ | {"NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=environment) == "1\n"
