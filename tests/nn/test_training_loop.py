"""Tests of the supervised loop, and of the KGE, GNN and text-scorer loops that are built on it."""

import pickle
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import pytest
import torch
from devices import needs_cuda
from graphs import make_resolved_recipe
from pytest import approx
from ray import cloudpickle
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kgrl.fewshot.reptile import InnerLoop, build_meta_learner_trainer
from kgrl.graph.relation_prior import RelationPrior
from kgrl.graph.splits import split_dataset
from kgrl.nn.kge import build_kge_trainer
from kgrl.nn.nbfnet import build_gnn_trainer
from kgrl.nn.sparse_embedding import RowAdagrad, SparseEmbedding
from kgrl.nn.tensor_utils import TensorBatch, fork_rng
from kgrl.nn.text_features import TextFeatures
from kgrl.nn.text_scorer import build_text_scorer_trainer
from kgrl.nn.training_loop import TrainingLoop

ENTITY_COUNT = 60
TEXT_DIM = 10
FACTS = np.array([(i, r, (i + r + 1) % ENTITY_COUNT) for i in range(ENTITY_COUNT) for r in range(2)], np.int32)
MODEL_NAMES = ["complex", "conve", "gnn", "text_scorer", "meta_learner", "cnn_meta_learner"]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


@dataclass(frozen=True)
class ScalarBatch(TensorBatch):
    value: Tensor


class RejectHostTensors(TorchDispatchMode):
    """Fails on an operation that takes a CPU tensor, other than a scalar: a GPU would wait for its copy."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.dim()]
        assert all(tensor.is_meta or tensor.dtype == torch.uint8 for tensor in tensors), function  # uint8: RNG state.
        return function(*args, **kwargs or {})


def build_linear_loop(device="cpu"):
    """Return a loop with the loss `weight + step`. The weight starts at 0 and decreases by the learning rate."""
    model = nn.ParameterList([torch.zeros((), device=device)])
    optimizers = {"all": torch.optim.SGD(model.parameters(), lr=1)}
    return TrainingLoop(
        model,
        optimizers,
        get_batch=lambda step: ScalarBatch(torch.tensor([float(step)])),
        compute_loss=lambda batch: (model[0] + batch.value).sum(),
    )


def build_model_loop(name, device="cpu", **settings):
    defaults = {"kge_batch_size": 64, "kge_negatives": 30, "text_width": TEXT_DIM, "facts_per_step": 4}
    recipe = make_resolved_recipe(**defaults | settings)
    graph, edge_masking, *_ = split_dataset(FACTS[2:], FACTS[:2])
    relation_count = graph.num_directed_relations
    if name == "gnn":
        offsets = np.zeros(relation_count + 1, np.int64)
        prior = RelationPrior(np.ones(relation_count, np.float32), offsets, np.zeros(0, np.int32), np.zeros(0, "f"))
        return build_gnn_trainer(recipe, graph, edge_masking, prior, FACTS[:2], device)
    if name in ("complex", "conve"):
        return build_kge_trainer(recipe.with_overrides({"scorer": name}), graph, device)
    states = np.random.default_rng(0).normal(0, TEXT_DIM**-0.5, (ENTITY_COUNT + 2, 4, TEXT_DIM)).astype(np.float16)
    if name == "cnn_meta_learner":
        states = np.random.default_rng(0).integers(30, size=(ENTITY_COUNT + 2, 8))
        recipe = recipe.with_overrides({"text_loss": "hinge"})
    text_features = TextFeatures(states[:-2], states[-2:], np.arange(30), np.zeros((0, 3), int))
    if name == "text_scorer":
        return build_text_scorer_trainer(text_features, graph, 0, device)
    inner_loop = InnerLoop(recipe, text_features, ENTITY_COUNT)
    return build_meta_learner_trainer(inner_loop, graph, np.zeros(relation_count, bool), device)


def test_run_interval_returns_mean_loss_and_follows_schedule():
    loop = build_linear_loop()
    assert loop.run_interval(range(2)) == approx((0 + 1 - 0.95 / 20) / 2)
    assert loop.run_interval([]) is None
    assert loop.run_interval(range(1)) == approx(2 - 0.95 * 3 / 20)
    assert loop.model[0].item() == approx(-(0.95 * 3 + 0.75 * 3) / 20)
    assert loop.interval_steps == [2, 0, 1]


def test_loop_moves_batches_and_reads_no_loss_on_host():
    """Reading a tensor on the meta device raises, and so does combining it with a CPU vector."""
    assert build_linear_loop("meta").accumulate_loss(range(3)).is_meta


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_step_reads_no_tensor_on_host(name, monkeypatch):
    """The meta device has no data, so NumPy, `item` and data-dependent shapes all raise."""
    optimizer_module = import_module("torch.optim.optimizer")
    monkeypatch.setattr(optimizer_module, "_get_fused_kernels_supported_devices", lambda: ["meta"])
    monkeypatch.setattr("kgrl.fewshot.reptile.TASKS_PER_STEP", 1)
    loop = build_model_loop(name, "meta", kge_relation_weight=1)
    batch = loop.get_batch(0).pack().to("meta")
    with RejectHostTensors():
        assert loop.accumulate_loss(range(1), iter([batch])).is_meta


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_get_batch_gives_same_batch_after_pickling_for_worker(name):
    get_batch = build_model_loop(name).get_batch
    expected = get_batch(3).pack().buffer
    assert np.array_equal(cloudpickle.loads(cloudpickle.dumps(get_batch))(3).pack().buffer, expected)
    assert not np.array_equal(get_batch(4).pack().buffer, expected)


@needs_cuda
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_cuda_step_does_not_synchronize(name):
    loop = build_model_loop(name, "cuda", kge_relation_weight=1)
    loop.run_interval(range(1))
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = loop.accumulate_loss(range(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("device", DEVICES)
def test_row_adagrad_dense_step_matches_sparse_step(device, monkeypatch):
    def train_embedding(device):
        with fork_rng(0):
            embedding = SparseEmbedding(6, 3, std=1).to(device)
        optimizer = RowAdagrad(embedding, lr=0.5)
        optimizer.lr_scale[1] = 0.1
        for rows in ([1, 1, 4], [4, 0], [1]):
            embedding(torch.tensor(rows, device=device)).square().sum().backward()
            optimizer.step()
        return embedding.weight.cpu()

    expected = train_embedding("cpu")
    monkeypatch.setattr(nn.Parameter, "is_cpu", False)
    torch.testing.assert_close(train_embedding(device), expected)


def test_complex_relation_loss_is_cross_entropy_of_fact_scores():
    loop = build_model_loop("complex")
    kge, batch = loop.model, loop.get_batch(0)
    nn.init.normal_(kge.entities.weight)
    _, target_BE, loss = kge.embed_edges(batch, penalty_weight=0, relation_weight=2)
    relation_RB = torch.arange(len(kge.relations))[:, None].expand(-1, len(target_BE))
    logit_BR = torch.stack([(kge(batch.source_B, relation_B) * target_BE).sum(1) for relation_B in relation_RB], 1)
    torch.testing.assert_close(loss, 2 * nn.functional.cross_entropy(logit_BR, batch.relation_B, reduction="sum"))


def test_tensor_batch_moves_nested_tensors_and_keeps_other_fields():
    moved = ScalarBatch([(ScalarBatch(torch.ones(1)), 7), None]).to("meta")
    (nested, number), missing = moved.value
    assert (nested.value.is_meta, number, missing) == (True, 7, None)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_tensor_batch_packs_cpu_tensors_and_keeps_tensors_on_device(device):
    batch = ScalarBatch([torch.ones(1), torch.ones(2)]).to(device)
    first, second = batch.value
    assert first.untyped_storage() is second.untyped_storage()
    assert batch.to(device).value[0] is first
    assert ScalarBatch([first, torch.ones(1)]).to(device).value[1].device.type == device


def test_text_features_are_pickled_without_device_tensors():
    features = TextFeatures(np.full((3, 8), 1), np.full((2, 8), 2), np.arange(30), np.zeros((0, 3), int))
    expected = pickle.dumps(features)
    features.get_inputs(torch.device("meta"))
    assert pickle.dumps(features) == expected
    np.testing.assert_equal(pickle.loads(expected).arrays, features.arrays)


@pytest.mark.parametrize("device", DEVICES)
def test_packed_batch_survives_pickling_as_one_buffer(device):
    tensors = [torch.rand(3, 2).T, torch.tensor([True, False, True]), torch.zeros(0, 3).int(), torch.tensor(7)]
    buffers = []
    payload = pickle.dumps(ScalarBatch([ScalarBatch(tensors), "text"]).pack(), 5, buffer_callback=buffers.append)
    (buffer,) = buffers
    nested, text = pickle.loads(payload, buffers=[bytes(buffer)]).to(device).value
    assert text == "text"
    torch.testing.assert_close(nested.value, [tensor.to(device) for tensor in tensors], rtol=0, atol=0)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_resumed_loop_equals_uninterrupted_loop(name):
    original = build_model_loop(name)
    original.run_interval(range(2))
    resumed = build_model_loop(name)
    resumed.load_state_dict(original.state_dict())
    assert resumed.run_interval(range(2)) == original.run_interval(range(2))
    np.testing.assert_equal(resumed.state_dict(), original.state_dict())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODEL_NAMES[:-1])
def test_interval_loss_falls_below_that_of_untrained_control(name, device):
    trained = build_model_loop(name, device)
    control = build_model_loop(name, device)
    control.lr_schedule = lambda interval, step: 0
    step_count = 15 if name == "meta_learner" else 50
    for loop in (trained, control):
        loop.run_interval(range(step_count))
    assert trained.run_interval(range(3)) < 0.9 * control.run_interval(range(3))


def test_gnn_trainer_follows_settings():
    loop = build_model_loop("gnn", gnn_hidden_dim=6, gnn_batch_size=5, gnn_learning_rate=0.2)
    assert loop.model.source_embedding.shape[1] == 6
    assert len(loop.get_batch(0).target_node_Q) == 5
    assert loop.base_lrs == [0.2]
    assert np.isfinite(loop.run_interval(range(1)))


@pytest.mark.parametrize(("name", "expected_lrs"), [("complex", [0.2, 0.2]), ("conve", [0.002, 0.2])])
def test_kge_trainer_follows_settings(name, expected_lrs):
    loop = build_model_loop(name, kge_batch_size=7, kge_negatives=4, kge_learning_rate=0.2)
    batch = loop.get_batch(0)
    assert len(batch.source_B) == 7
    assert 1 < len(batch.softmax.entity_C) <= 4
    assert loop.base_lrs == approx(expected_lrs)
