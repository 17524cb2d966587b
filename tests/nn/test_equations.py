"""Tests each of CycDE's equations on literal values that can be checked by hand."""

import json
import shutil
from math import e, log, tanh

import numpy as np
import pytest
import torch
from graphs import SMOKE_SETTINGS
from pytest import approx
from torch import tensor

from kgrl.envs.reward import ShapedReward, compute_shaped_reward
from kgrl.errors import KgrlError
from kgrl.graph.actions import Actions
from kgrl.graph.csr import Graph, encode_relation
from kgrl.graph.queries import QueryBatch
from kgrl.nn.action_softmax import compute_action_log_probs
from kgrl.nn.encoder import EntityEncoder, FusionGate, RelationEncoder
from kgrl.nn.kge import ComplEx
from kgrl.nn.policy_sampler import ActionBatch, RuleBatch
from kgrl.nn.sampled_softmax import SampledSoftmax
from kgrl.nn.sparse_embedding import SparseEmbedding
from kgrl.nn.text_encoder import encode_relation_texts, encode_texts
from kgrl.nn.transformer import Transformer
from kgrl.recipe import Recipe
from kgrl.trainers.cycde import losses
from kgrl.trainers.cycde.schedule import build_schedule

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def zero_parameters(module):
    for parameter in module.parameters():
        parameter.zero_()
    return module


def make_embedding(rows):
    embedding = SparseEmbedding(len(rows), len(rows[0]), 0)
    embedding.weight.copy_(tensor(rows))
    return embedding


def make_rule(*relations):
    return RuleBatch.from_sequences(np.array([relations]))


def test_eq_1_to_4_relation_encoder_weights_relations_by_text_attention():
    encoder = zero_parameters(RelationEncoder(embedding_dim=2, text_dim=1))
    encoder.query.weight[0, 0] = log(3)
    encoder.key.weight[0, 0] = 0.5
    raw_RE = tensor([[4.0, 0], [0, 8]])
    text_RT = tensor([[1.0], [2]])
    # After relations 0 and 1 the key is 1, the queries are ln 3 and 2 ln 3, so α = (1/4, 3/4).
    assert encoder.apply_attention(raw_RE, text_RT, make_rule(0, 1)).tolist() == [approx([1, 6])]
    assert encoder.apply_attention(raw_RE, text_RT, make_rule(0)).tolist() == [[4, 0]]


def test_eq_5_text_encoder_returns_mean_of_bert_states(tiny_bert):
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(tiny_bert)("knows", return_tensors="pt")
    expected = AutoModel.from_pretrained(tiny_bert)(**tokens).last_hidden_state[0].mean(0)
    assert torch.allclose(encode_texts(str(tiny_bert), ["inverse of lives in town", "knows"])[1], expected, atol=1e-5)
    text_RT = encode_relation_texts(str(tiny_bert), ["lives_in", "lives in", "lives in"], ["", "", "town"])
    assert text_RT[encode_relation(0)] == approx(text_RT[encode_relation(1)], abs=1e-4)
    assert text_RT[encode_relation(0)] != approx(text_RT[encode_relation(2)], abs=1e-2)
    assert text_RT[encode_relation(0)] != approx(text_RT[encode_relation(0, reverse=True)], abs=1e-2)


def test_encode_texts_rejects_model_without_tokenizer_or_weights(tiny_bert, tmp_path):
    tokenizer_files = shutil.ignore_patterns("token*", "vocab*")
    directory = shutil.copytree(tiny_bert, tmp_path / "no_tokenizer", ignore=tokenizer_files)
    with pytest.raises(KgrlError, match="no tokenizer files"):
        encode_texts(str(directory), ["knows"])
    config_file = shutil.copytree(tiny_bert, tmp_path / "missing_layer") / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"num_hidden_layers": 2}))
    with pytest.raises(KgrlError, match=r"lacks weights, such as encoder\.layer\.1"):
        encode_texts(str(config_file.parent), ["knows"])


def test_encode_relation_texts_names_setting_when_model_fails_to_load(tmp_path):
    for directory in (tmp_path, tmp_path / "nonexistent"):
        with pytest.raises(KgrlError, match="--set text_model=none"):
            encode_relation_texts(str(directory), ["knows"], [""])


def test_eq_6_gru_propagates_hidden_state():
    encoder = zero_parameters(RelationEncoder(embedding_dim=1, text_dim=1))
    encoder.gru.weight_ih[2] = 1  # Both gates are 1/2, and the candidate is tanh(input).
    raw_RE = tensor([[1.0], [3]])
    text_RT = torch.zeros(2, 1)
    hidden_UE = encoder(raw_RE, text_RT, make_rule(0), None)
    assert hidden_UE.item() == approx(tanh(1) / 2)
    assert encoder(raw_RE, text_RT, make_rule(0, 1), hidden_UE).item() == approx(tanh(2) / 2 + tanh(1) / 4)


@pytest.mark.parametrize(("raw_weight", "expected"), [(0, 1.75), (0.2, 1.6), (1, 1)])
def test_eq_7_and_8_entity_encoder_interpolates_embedding_and_gat(raw_weight, expected):
    encoder = zero_parameters(EntityEncoder(1, raw_weight))
    encoder.gat.lin.weight.fill_(1)
    encoder.gat.att_src.fill_(log(3))  # The entity (1) and its neighbor (2) have weights 3 : 9, which gives 1.75.
    assert encoder(tensor([[1.0]]), tensor([[2.0]]), tensor([[0, 1], [0, 0]])).item() == approx(expected)


def test_lazy_gat_equals_eager_gat_and_preserves_state_keys_and_global_rng():
    reference = EntityEncoder(6, 0.2)
    encoder = EntityEncoder(6, 0.2, lazy_gat=True)
    receiver_M = torch.cat([torch.arange(8), torch.randint(7, (15,))])
    inputs = torch.randn(8, 6), torch.randn(15, 6), torch.stack([torch.arange(23), receiver_M])
    for _ in range(2):  # The second pass loads weights after the layer has been created.
        encoder.load_state_dict({name: value.normal_() for name, value in reference.state_dict().items()})
        rng_state = torch.get_rng_state()
        assert torch.equal(encoder(*inputs), reference(*inputs))
        assert torch.equal(torch.get_rng_state(), rng_state)
    assert encoder.state_dict().keys() == reference.state_dict().keys()


def test_eq_9_to_11_fusion_gate_interpolates_pair_and_fusion():
    gate = zero_parameters(FusionGate(1))
    gate.fusion.weight.copy_(tensor([[0.0, 2.5], [4, 0]]))  # (1, 2) fuses to (5, 4).
    gate.gate.weight[0, 0] = log(3)  # β = (3/4, 1/2).
    assert gate(tensor([[1.0]]), tensor([[2.0]])).tolist() == [approx([4, 3])]


def test_eq_12_transformer_on_prefix_tree_matches_causal_attention_on_each_walk():
    torch.manual_seed(0)
    transformer = Transformer(8, num_layers=2, num_heads=2, max_hops=3)
    parents = [tensor([0, 1]), tensor([0, 0, 1]), tensor([2, 1, 1])]
    tokens = [torch.randn(len(parent_S), 8) for parent_S in parents]
    outputs = []
    caches = None
    for token_SD, parent_S in zip(tokens, parents, strict=True):
        output_SD, caches = transformer(token_SD, parent_S, caches)
        outputs.append(output_SD)

    state_HW = [[1, 0, 0], [2, 1, 1], [0, 1, 2]]
    token_WHD = torch.stack([token_SD[state_W] for token_SD, state_W in zip(tokens, state_HW, strict=True)], 1)
    hidden_WHD = token_WHD + transformer.position
    for layer in transformer.layers:
        normalized_WHD = layer.attention_norm(hidden_WHD)
        projections = layer.query, layer.key, layer.value
        heads = (projection(normalized_WHD).view(3, 3, 2, 4).transpose(1, 2) for projection in projections)
        attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden_WHD = hidden_WHD + layer.out(attended.transpose(1, 2).flatten(2))
        hidden_WHD = hidden_WHD + layer.feed_forward(hidden_WHD)
    expected_WHD = transformer.norm(hidden_WHD)
    for hop, state_W in enumerate(state_HW):
        assert torch.allclose(outputs[hop][state_W], expected_WHD[:, hop], atol=1e-5)


def test_eq_15_nll_losses_average_or_marginalize_demonstrations():
    log_prob_W = tensor([0.1, 0.4, 0.2]).log()
    query_W = tensor([0, 0, 1])
    assert losses.mean_nll_loss(log_prob_W, query_W, 2).item() == approx(-log(0.2))
    assert losses.marginal_nll_loss(log_prob_W, query_W, 2).item() == approx(-(log(0.5) + log(0.2)) / 2)


def test_eq_16_sampled_softmax_is_exact_on_small_graph():
    graph = Graph.from_facts(np.array([(0, 0, 1), (1, 0, 2)], np.int32))
    softmax = SampledSoftmax.from_graph(graph, 3, np.random.default_rng(0))
    embedding = make_embedding([[0.0], [log(2)], [log(5)]])
    target_B = tensor([1, 2])
    log_prob_B = softmax.compute_log_prob(torch.ones(2, 1), embedding, target_B, embedding(target_B))
    assert log_prob_B.exp().tolist() == approx([2 / 8, 5 / 8])


@pytest.mark.parametrize("entities", [[0, 2, 3, 5], [2]])
@torch.enable_grad()
def test_sampled_softmax_gradients_match_autograd(entities):
    torch.manual_seed(0)
    query_BE, table_NE = inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 4), (7, 4))]
    softmax = SampledSoftmax(tensor(entities), torch.randn(len(entities)))
    target_B = tensor([2, 1, 6])
    actual = softmax.compute_log_prob(query_BE, table_NE.__getitem__, target_B, table_NE[target_B])
    logit_BN = query_BE @ table_NE.T
    negative_BC = (logit_BN[:, entities] + softmax.log_weight_C).masked_fill(
        softmax.entity_C == target_B[:, None], -1e9
    )
    expected = torch.cat([logit_BN.gather(1, target_B[:, None]), negative_BC], dim=1).log_softmax(1)[:, 0]
    output_grad_B = torch.randn(3)
    actual_grads, expected_grads = (torch.autograd.grad(output, inputs, output_grad_B) for output in (actual, expected))
    torch.testing.assert_close((actual, actual_grads), (expected, expected_grads))


@pytest.mark.parametrize("uniform_fraction", [0, 0.4])
def test_eq_16_sampled_softmax_approximates_exact_softmax_on_graph_with_hubs(uniform_fraction):
    rng = np.random.default_rng(0)
    facts = np.column_stack([np.arange(2000), np.zeros(2000), rng.integers(20, size=2000)]).astype(np.int32)
    embedding = make_embedding(rng.normal(size=(2000, 2)).tolist())
    query_BE = tensor([[0.5, -0.5]])
    target_B = tensor([7])
    graph = Graph.from_facts(facts)
    softmaxes = (SampledSoftmax.from_graph(graph, 500, rng, uniform_fraction) for _ in range(20))
    estimates = [softmax.compute_log_prob(query_BE, embedding, target_B, embedding(target_B)) for softmax in softmaxes]
    expected = (query_BE @ embedding.weight.T).log_softmax(1)[0, 7].item()
    assert torch.cat(estimates).mean().item() == approx(expected, abs=0.05)


def test_eq_19_shaped_reward_rescales_score_between_entity_mean_and_target_mean():
    score_B = tensor([2.0, 9, 0, 2, 2])
    mean_all_B = tensor([1.0, 1, 1, 1, 3])
    mean_true_B = tensor([5.0, 5, 5, 1, 1])
    assert compute_shaped_reward(score_B, mean_all_B, mean_true_B).tolist() == [0.25, 1, 0, 0, 0]


def test_eq_19_shaped_reward_averages_over_all_entities_and_known_targets():
    graph = Graph.from_facts(np.array([(0, 0, 1), (0, 0, 2)], np.int32), num_entities=5)
    kge = zero_parameters(ComplEx(graph.num_entities, graph.num_directed_relations, 2))
    kge.entities.weight[:, 0] = tensor([1.0, 4, 8, 3, -6])
    kge.relations[:, 0] = 1
    queries = QueryBatch(np.array([[0, encode_relation(0), 1, -1]], np.int32))
    rewards = ShapedReward(graph, kge, weight=0.1).compute_reward(queries, np.array([0, 0]), np.array([3, 4]))
    # Scores are the first column. All entities average 2 and the targets 6, so entity 3 gets (3 - 2) / (6 - 2).
    assert rewards == approx([0.025, 0])


def test_complex_query_is_complex_product():
    kge = zero_parameters(ComplEx(2, 3, 2))
    kge.entities.weight[0] = tensor([1.0, 2])
    kge.relations[1] = tensor([3.0, 4])
    assert kge(tensor([0]), tensor([1])).tolist() == [[-5, 10]]


def test_eq_20_action_softmax_normalizes_per_state():
    actions = Actions(np.array([0, 2, 3]), np.array([0, 1, 1], np.int32), np.array([0, 1, 0], np.int32))
    relation_score_SR = tensor([[0.0, log(2)], [0, 9]])
    embedding = make_embedding([[0.0], [log(1.5)]])
    action_batch = ActionBatch.from_actions(actions)
    probability_A = compute_action_log_probs(relation_score_SR, torch.ones(2, 1), embedding, action_batch).exp()
    assert probability_A.tolist() == approx([0.25, 0.75, 1], abs=1e-5)


def test_eq_22_and_23_reinforce_loss_uses_batch_mean_baseline():
    log_prob_W = tensor([-1.0, -3])
    reward_W = tensor([1.0, 0])
    assert losses.reinforce_loss(log_prob_W, log_prob_W, reward_W).item() == approx(-(0.5 * -1 + -0.5 * -3) / 2)
    # Off-policy: the first walk's importance ratio is 1/e, and the second's ratio of e² is clipped to 2.
    assert losses.reinforce_loss(log_prob_W, tensor([0.0, -5]), reward_W).item() == approx(-(-0.5 / e + 2 * 1.5) / 2)


def test_log_expected_reward_loss_weights_queries_equally():
    loss = losses.log_expected_reward_loss(tensor([0.5, 0.2, 0.01]).log(), tensor([1, 0.5, 1]), tensor([0, 0, 1]), 3)
    assert loss.item() == approx(-(log(0.6001) + log(0.0101) + log(0.0001)) / 3)
    assert losses.compute_log_inclusion_prob(tensor([0.5, 0.01]).log(), 8).exp().tolist() == approx([1, 0.08])


def test_eq_24_kl_divergence_takes_expectation_under_reference_distribution():
    reference_log_prob = tensor([0.5, 0.5]).log()
    log_prob = tensor([0.25, 0.75]).log()
    assert losses.kl_divergence(reference_log_prob, log_prob).item() == approx(0.5 * log(2) + 0.5 * log(2 / 3))


def test_schedule_runs_seq2seq_then_rl_with_decreasing_seq2seq_fraction():
    def format_phases(**settings):
        schedule = build_schedule(Recipe.load().with_overrides(SMOKE_SETTINGS | settings))
        return "".join(epoch.phase[0] for epoch in schedule)

    assert format_phases(epochs=12, first_seq2seq_share=0.75, last_seq2seq_share=0.25) == "sssr" + "ssrr" + "srrr"
    assert format_phases(epochs=4, cycle_length=2, first_seq2seq_share=0.9, last_seq2seq_share=0.1) == "sr" + "sr"
    assert format_phases(first_seq2seq_share=0, last_seq2seq_share=0) == "r" * 8
