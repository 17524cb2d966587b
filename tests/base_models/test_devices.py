"""Tests of the base models' device code against NumPy references, and of a GPU's answers against the CPU's."""

import numpy as np
import pytest
import torch
from devices import needs_cuda
from graphs import ENTITY_COUNT, fact_sets, make_graph
from hypothesis import given
from hypothesis import strategies as st

import kgrl
from kgrl.base_models.dense import _select_top_k, compute_cosine_features
from kgrl.base_models.protocol import InferenceContext, ProposalRequest
from kgrl.fewshot.adaptation import FewShotTextModel
from kgrl.graph.csr import to_bidirectional_edges
from kgrl.nn.text_encoder import encode_texts
from kgrl.ranking.features import CandidateBatch
from kgrl.ranking.sparse_scores import SparseScores


@pytest.fixture(scope="module")
def model(request):
    return kgrl.load(request.config.rootpath / "tests" / "models" / "variants" / "format-1-pretrained-text")


@pytest.mark.parametrize("k", [1, 4, 20])
def test_top_k_of_device_matches_that_of_cpu(k, monkeypatch):
    score_QN = np.random.default_rng(0).normal(size=(3, 9)).astype(np.float32)
    score_QN[0, :7] = np.nan
    score_QN[1] = -np.inf
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    np.testing.assert_equal(_select_top_k(torch.from_numpy(score_QN), k), SparseScores.top_k(score_QN, k))


@given(fact_sets, st.integers(0, 99))
def test_cosine_features_match_reference(facts, seed):
    rng = np.random.default_rng(seed)
    edges = to_bidirectional_edges(facts)
    source_Q, relation_Q = rng.choice(edges[:, 0], 6), rng.choice(edges[:, 1], 6)
    batch = CandidateBatch(source_Q, relation_Q, *np.nonzero(rng.random((6, ENTITY_COUNT)) < 0.3))
    embedding_NE = torch.from_numpy(rng.normal(size=(ENTITY_COUNT, 3)).astype(np.float32))
    embedding_NE[0] = 0
    cosine_NN = torch.cosine_similarity(embedding_NE[:, None], embedding_NE, dim=2).numpy()
    actual_CF = np.column_stack(list(compute_cosine_features("x", make_graph(facts), embedding_NE, batch).values()))
    for query, entity, actual_F in zip(batch.query_C, batch.entity_C, actual_CF, strict=True):
        is_answer_M = (edges[:, 0] == source_Q[query]) & (edges[:, 1] == relation_Q[query])
        cosines = cosine_NN[entity, edges[is_answer_M, 2]].tolist() or [0]
        assert actual_F == pytest.approx([cosine_NN[entity, source_Q[query]], max(cosines), np.mean(cosines)], abs=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("name", ["gnn", "kge", "text"])
@torch.no_grad()
def test_base_model_loaded_on_device_gives_scores_and_features_of_saved_model(model, name, device):
    generator = model.predictor.candidate_generator
    graph, bundle = generator.graph, model.bundle
    is_candidate_N = generator.models["text"].candidate_mask_N
    arguments = bundle.dimensions, bundle.components, graph, generator.rules, generator.text_features, is_candidate_N
    loaded_model = generator.models[name].load(InferenceContext(model.recipe, *arguments, device))
    assert next(loaded_model.network.parameters()).device.type == device
    source_Q, relation_Q, _ = graph.get_all_edges()[::100].T.astype(np.int64)
    request = ProposalRequest(graph, source_Q, relation_Q, top_k=graph.num_entities)
    actual, expected = (base_model.propose_candidates(request) for base_model in (loaded_model, generator.models[name]))
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    batch = CandidateBatch(source_Q, relation_Q, *expected.scores[:2])
    torch.testing.assert_close(actual.compute_features(batch), expected.compute_features(batch), atol=1e-3, rtol=0)


@needs_cuda
def test_cuda_adaptation_matches_that_of_cpu(model):
    text_features = model.predictor.candidate_generator.text_features
    arguments = model.recipe, text_features, model.bundle.components["meta_learner"], model.graph.num_entities
    support_edges = np.array([(0, 1, 5), (2, 1, 7)])
    text_models = (FewShotTextModel(*arguments, device) for device in ("cuda", "cpu"))
    logits = (text_model.build_scoring_function(support_edges)(np.arange(3)) for text_model in text_models)
    np.testing.assert_allclose(*logits, atol=0.05)


@needs_cuda
def test_cuda_text_encoding_matches_that_of_cpu(tiny_bert):
    states = (encode_texts(str(tiny_bert), ["town: lives in town", "knows"], [4, 5], name) for name in ("cuda", "cpu"))
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)
