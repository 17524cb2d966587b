"""Tests of query subgraphs, the GNN, and the kernels that the base models use."""

import numpy as np
import pytest
import torch
from devices import needs_cuda
from graphs import ENTITY_COUNT, RELATION_COUNT, fact_sets, make_graph, make_resolved_recipe, masked_queries
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from kgrl.graph.answer_rules import MAX_ANSWER_EDGES, MAX_ANSWERS, score_answer_rules
from kgrl.graph.constant_rules import PSEUDOCOUNT, score_constant_rules
from kgrl.graph.csr import Graph, RelationIndex, encode_relation, invert_relation, to_bidirectional_edges
from kgrl.graph.queries import QueryBatch
from kgrl.graph.relation_prior import RelationPrior
from kgrl.graph.rules import RuleIndex
from kgrl.graph.splits import split_dataset
from kgrl.graph.subgraph import SubgraphBatch
from kgrl.nn import node_updates
from kgrl.nn.message_passing import pass_messages, pass_messages_torch
from kgrl.nn.n3_penalty import compute_n3, compute_n3_torch
from kgrl.nn.nbfnet import SubgraphNBFNet, build_gnn_trainer
from kgrl.nn.nbfnet_sampler import GNNInput
from kgrl.nn.negative_sampler import NegativeSampler

DIRECTED_RELATION_COUNT = 2 * RELATION_COUNT + 1
NO_EXTRA_CANDIDATES = np.zeros(0, int), np.zeros(0, int)
ALL_EXTRA_CANDIDATES = np.zeros(ENTITY_COUNT, int), np.arange(ENTITY_COUNT)


def make_uniform_prior(num_relations=DIRECTED_RELATION_COUNT):
    offsets = np.zeros(num_relations + 1, np.int64)
    return RelationPrior(np.ones(num_relations, np.float32), offsets, np.zeros(0, np.int32), np.zeros(0, np.float32))


def make_query_rows(source, relation):
    return QueryBatch.without_targets(np.atleast_1d(source), np.atleast_1d(relation)).rows


def make_chain_facts(chain_count=300):
    """Return facts where the path 1, 1, 2 implies relation 0. Relation 3 is noise, with three times as many edges."""
    rng = np.random.default_rng(0)
    facts = set()
    for a, b, c, d in np.arange(4 * chain_count).reshape(-1, 4).tolist():
        facts |= {(a, 1, b), (b, 1, c), (c, 2, d), (a, 0, d)}
    facts |= {(head, 3, tail) for head, tail in rng.integers(4 * chain_count, size=(12 * chain_count, 2)).tolist()}
    return np.array(sorted(facts), np.int32)


@given(masked_queries(), st.integers(1, ENTITY_COUNT))
def test_subgraph_with_masking_equals_subgraph_without_masked_facts(example, max_nodes):
    graph, queries, visible_facts = example
    prior = make_uniform_prior()
    actual = SubgraphBatch.build(graph, prior, queries.rows, max_nodes, *ALL_EXTRA_CANDIDATES)
    unmasked_rows = make_query_rows(*queries.rows[0, :2])
    expected = SubgraphBatch.build(make_graph(visible_facts), prior, unmasked_rows, max_nodes, *ALL_EXTRA_CANDIDATES)
    assert sorted(actual.edges_M3.tolist()) == sorted(expected.edges_M3.tolist())  # Their order follows the degrees.
    np.testing.assert_equal(actual._replace(edges_M3=None), expected._replace(edges_M3=None))


@given(fact_sets, st.integers(1, ENTITY_COUNT))
def test_subgraph_batch_has_all_incoming_edges_and_relation_counts_per_query(facts, max_nodes):
    edges = to_bidirectional_edges(facts).tolist()
    rows = make_query_rows(*to_bidirectional_edges(facts)[:3, :2].T)
    query_G = np.repeat(np.arange(len(rows)), ENTITY_COUNT)
    candidate_G = np.tile(np.arange(ENTITY_COUNT), len(rows))
    subgraphs = SubgraphBatch.build(make_graph(facts), make_uniform_prior(), rows, max_nodes, query_G, candidate_G)
    entity_N = subgraphs.entity_N.tolist()
    query_N = subgraphs.query_index_N
    for query, source in enumerate(rows[:, 0]):
        nodes = np.flatnonzero(query_N == query)
        subgraph_entities = {entity_N[node] for node in nodes if subgraphs.weight_N[node]}
        assert entity_N[nodes[0]] == source
        assert sorted(subgraphs.entity_N[nodes]) == list(range(ENTITY_COUNT))
        assert len(subgraph_entities) <= max_nodes
        actual_edges = [
            [entity_N[receiver], relation, entity_N[sender]]
            for receiver, relation, sender in subgraphs.edges_M3.tolist()
            if query_N[receiver] == query_N[sender] == query
        ]
        assert sorted(actual_edges) == sorted(edge for edge in edges if edge[2] in subgraph_entities)
        actual_counts = {
            (entity_N[node], relation): count
            for profile, relation, count in subgraphs.relation_counts_P3.tolist()
            for node in nodes[subgraphs.profile_N[nodes] == profile]
        }
        assert actual_counts == {(s, r): sum(edge[:2] == [s, r] for edge in edges) for s, r, _ in edges}


@given(masked_queries(), st.integers(1, ENTITY_COUNT))
@torch.no_grad()
def test_gnn_scores_are_independent_of_other_queries_that_mask_edges(example, max_nodes):
    graph, queries, _ = example
    source, relation = queries.rows[0, :2]
    rows = np.concatenate([make_query_rows(source, relation), queries.rows] * 2)
    rows = np.concatenate([rows, make_query_rows(source, invert_relation(relation))])
    torch.manual_seed(0)
    gnn = SubgraphNBFNet(DIRECTED_RELATION_COUNT, num_layers=1, hidden_dim=4)
    for parameter in gnn.parameters():  # The query's scales start at 0, which would hide a wrong index.
        parameter.normal_(std=0.3)

    def compute_logits(rows):
        extras = np.divmod(np.arange(len(rows) * ENTITY_COUNT), ENTITY_COUNT)
        subgraphs = SubgraphBatch.build(graph, make_uniform_prior(), rows, max_nodes, *extras)
        return gnn(GNNInput.from_subgraphs(rows[:, 1], subgraphs))

    torch.testing.assert_close(compute_logits(rows), torch.cat([compute_logits(row[None]) for row in rows]))


def test_subgraph_samples_hub_and_keeps_its_edges_to_subgraph_nodes():
    graph = Graph.from_facts(np.array([(0, 0, i) for i in range(1, 100_001)], np.int32))
    subgraphs = SubgraphBatch.build(graph, make_uniform_prior(3), make_query_rows(77_777, 2), 8, *NO_EXTRA_CANDIDATES)
    assert subgraphs.entity_N[:2].tolist() == [77_777, 0]
    assert len(subgraphs.edges_M3) == 2 * 7
    assert [1, 1, 100_000] in subgraphs.relation_counts_P3.tolist()


def test_gnn_learns_three_hop_rule_reachable_only_with_relation_prior():
    facts = make_chain_facts()
    rng = np.random.default_rng(0)
    is_held_out_F = (facts[:, 1] == 0) & (facts[:, 0] < 200)
    valid_facts = facts[is_held_out_F]
    graph, edge_masking, *_ = split_dataset(facts[~is_held_out_F], valid_facts)
    rules = RuleIndex.mine_rules(graph, edge_masking, 3, rng)
    prior = RelationPrior.from_demonstrations(graph, edge_masking, rules, 3, rng)
    rows = make_query_rows(valid_facts[:, 0], np.full(50, encode_relation(0)))
    target_Q = valid_facts[:, 2]

    def count_reached_targets(subgraphs):
        return (subgraphs.entity_N == target_Q[subgraphs.query_index_N]).sum()

    subgraphs = SubgraphBatch.build(graph, prior, rows, 16, *NO_EXTRA_CANDIDATES)
    uniform_subgraphs = SubgraphBatch.build(graph, make_uniform_prior(9), rows, 16, *NO_EXTRA_CANDIDATES)
    assert count_reached_targets(subgraphs) >= 35
    assert count_reached_targets(uniform_subgraphs) <= 15

    def count_correct_predictions(gnn):
        with torch.no_grad():
            logits = np.split(gnn(GNNInput.from_subgraphs(rows[:, 1], subgraphs)).numpy(), subgraphs.offsets[1:-1])
        top_node_Q = subgraphs.offsets[:-1] + list(map(np.argmax, logits))
        return (subgraphs.entity_N[top_node_Q] == target_Q).sum()

    recipe = make_resolved_recipe(surveyor_layers=3, vicinity_size=16, seed=0)
    trainer = build_gnn_trainer(recipe, graph, edge_masking, prior, valid_facts)
    assert count_correct_predictions(trainer.model) < 20
    trainer.run_steps(150)
    assert count_correct_predictions(trainer.model) >= count_reached_targets(subgraphs) - 2


@settings(max_examples=25)
@given(fact_sets)
@torch.no_grad()
def test_gnn_scores_are_independent_of_other_extra_candidates(facts):
    torch.manual_seed(0)
    graph = make_graph(facts)
    rows = make_query_rows(facts[0, 0], 1)
    gnn = SubgraphNBFNet(DIRECTED_RELATION_COUNT, num_layers=3, hidden_dim=32)
    last_candidate = [column[-1:] for column in ALL_EXTRA_CANDIDATES]
    small_batch = SubgraphBatch.build(graph, make_uniform_prior(), rows, 3, *last_candidate)
    full_batch = SubgraphBatch.build(graph, make_uniform_prior(), rows, 3, *ALL_EXTRA_CANDIDATES)
    full_logit_N = gnn(GNNInput.from_subgraphs(rows[:, 1], full_batch))
    score_by_entity = dict(zip(full_batch.entity_N, full_logit_N.tolist(), strict=True))
    expected = [score_by_entity[entity] for entity in small_batch.entity_N]
    assert gnn(GNNInput.from_subgraphs(rows[:, 1], small_batch)).tolist() == approx(expected, abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@settings(max_examples=30, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2), st.integers(0, 3)), max_size=90), st.sampled_from([16, 48])
)
def test_pass_messages_kernel_matches_torch_form_in_values_and_gradients(device, edges, embedding_dim):
    torch.manual_seed(0)
    edges_M3 = torch.tensor(edges, dtype=torch.int32).reshape(-1, 3)
    shapes = (4, embedding_dim), (3, embedding_dim), (len(edges),)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    output_grad_NE = torch.randn(5, embedding_dim)
    expected = pass_messages_torch(*(tensor.to(device) for tensor in (*inputs, edges_M3)), 5).cpu()
    actual = pass_messages(*inputs, edges_M3, 5)
    assert "KernelFunction" in actual.grad_fn.name()
    actual_grads, expected_grads = (
        torch.autograd.grad(output, inputs, output_grad_NE) for output in (actual, expected)
    )
    torch.testing.assert_close((actual, actual_grads), (expected, expected_grads), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_pass_messages_sums_gated_products_in_any_precision(dtype):
    inputs = [torch.tensor(values, dtype=dtype) for values in ([[1, 2], [3, 4]], [[1, -1], [2, 0]], [2, 0.5])]
    edges_M3 = torch.tensor([[1, 0, 1], [1, 1, 0]], dtype=torch.int32)
    message_NE = pass_messages(*inputs, edges_M3, 3)
    assert (message_NE.tolist(), message_NE.dtype) == ([[0, 0], [7, -8], [0, 0]], dtype)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("gate_states", ["NE", "QE", "E"]),
        ("add_normalized", ["NE", "NE", "E", "E"]),
        ("read_out", ["NE", "QE", "QE", "E"]),
    ],
)
@settings(max_examples=15, deadline=None)
@given(st.lists(st.integers(0, 2), max_size=20), st.sampled_from([16, 32, 48]), st.integers(0, 99))
def test_node_kernel_matches_torch_form_in_values_and_gradients(device, name, shapes, queries, hidden_dim, seed):
    torch.manual_seed(seed)
    sizes = {"N": len(queries), "Q": 3, "E": hidden_dim}
    inputs = [torch.randn([sizes[axis] for axis in shape], requires_grad=True) for shape in shapes]
    arguments = [*inputs, torch.tensor(queries, dtype=torch.int64)] if "QE" in shapes else inputs
    actual = getattr(node_updates, name)(*arguments)
    expected = getattr(node_updates, f"{name}_torch")(*(tensor.to(device) for tensor in arguments)).cpu()
    assert "KernelFunction" in actual.grad_fn.name()
    output_grad = torch.randn_like(actual)
    actual_grads, expected_grads = (torch.autograd.grad(output, inputs, output_grad) for output in (actual, expected))
    torch.testing.assert_close((actual, actual_grads), (expected, expected_grads), atol=1e-3, rtol=1e-3)


@given(masked_queries(), st.integers(1, ENTITY_COUNT))
def test_gnn_input_counts_the_unmasked_edges_of_the_query_relation(example, max_nodes):
    graph, queries, visible_facts = example
    subgraphs = SubgraphBatch.build(graph, make_uniform_prior(), queries.rows, max_nodes, *ALL_EXTRA_CANDIDATES)
    inputs = GNNInput.from_subgraphs(queries.rows[:, 1], subgraphs)
    edges = [edge for edge in to_bidirectional_edges(visible_facts).tolist() if edge[1] == queries.rows[0, 1]]
    expected = [[sum(edge[end] == entity for edge in edges) for end in (2, 0)] for entity in subgraphs.entity_N]
    np.testing.assert_allclose(inputs.log_count_N2.expm1(), expected, atol=1e-4)


@pytest.mark.parametrize("relation", [encode_relation(0), encode_relation(2, reverse=True)])
def test_negative_sampler_inclusion_probability_matches_sampled_frequency(relation):
    rng = np.random.default_rng(0)
    entity_count, sample_count = 200, 4000
    relation_F = rng.integers(4, size=300)
    head_F, tail_F = (40 * relation_F + rng.geometric(0.05, (2, 300))) % entity_count
    graph = Graph.from_facts(np.unique(np.column_stack([head_F, relation_F, tail_F]), axis=0), entity_count)
    sampler = NegativeSampler(graph, RelationIndex.from_graph(graph))
    entity_N = np.arange(entity_count)
    probability_N = sampler.compute_inclusion_probability(entity_N, np.full(entity_count, relation))
    sample_QG = sampler.sample_entities(np.full(sample_count, relation), rng)
    frequency_N = (sample_QG[:, :, None] == entity_N).any(1).mean(0)
    standard_error_N = np.sqrt(probability_N * (1 - probability_N) / sample_count)
    assert (abs(frequency_N - probability_N) < 4.5 * standard_error_N).all()
    is_target_N = graph.count_targets(entity_N, np.full(entity_count, invert_relation(relation))) > 0
    assert frequency_N[~is_target_N].max() > 5 * frequency_N.min()  # Some that are no target resemble one.


@pytest.mark.parametrize("function", [compute_n3, compute_n3_torch])
@pytest.mark.parametrize("width", [6, 72])
def test_n3_penalty_matches_reference_value_and_gradient(function, width):
    torch.manual_seed(0)
    pairs_BE = (torch.randn(3, width) * torch.tensor([[1], [0], [1]])).requires_grad_()
    expected = pairs_BE.unflatten(1, (-1, 2)).norm(dim=2).pow(3).sum(1)
    actual = function(pairs_BE)
    output_grad_B = torch.randn(3)
    actual_grad, expected_grad = (torch.autograd.grad(output, pairs_BE, output_grad_B) for output in (actual, expected))
    torch.testing.assert_close((actual, actual_grad), (expected, expected_grad))


def test_gnn_with_width_that_is_no_multiple_of_simd_lanes_uses_torch_form():
    state_NE = torch.randn(2, 40, requires_grad=True)
    output_NE = node_updates.add_normalized(state_NE, state_NE, *torch.randn(2, 40))
    assert "KernelFunction" not in output_NE.grad_fn.name()


def test_node_kernels_propagate_nan():
    update_NE = torch.full((1, 16), torch.nan)
    assert node_updates.add_normalized(torch.ones(1, 16), update_NE, *torch.ones(2, 16)).isnan().all()


@given(fact_sets)
def test_score_constant_rules_matches_brute_force_counts(facts):
    edges = set(map(tuple, to_bidirectional_edges(facts).tolist()))
    queries = to_bidirectional_edges(facts)[:2].astype(np.int64)
    entity_N = np.arange(ENTITY_COUNT)
    source_Q = queries[:, 0].copy()
    relation_Q = queries[:, 1].copy()
    offsets = np.array([0, 1, 2]) * ENTITY_COUNT
    features_CF = score_constant_rules(make_graph(facts), source_Q, relation_Q, offsets, np.tile(entity_N, 2))
    for (source, relation, _), features_NF in zip(queries, np.split(features_CF, 2), strict=True):
        # Each edge of the source is a rule body. Its group is the other entities that have the same edge.
        bodies = [[r, t] for s, r, t in edges if s == source]
        groups = [{entity for entity, *edge in edges if edge == body} - {source} for body in bodies]
        group_size_R = np.array([len(group) for group in groups])
        groundings_R = np.array([len({s for s, r, _ in edges if s in group and r == relation}) for group in groups])
        for candidate in entity_N:
            support_R = np.array([sum((entity, relation, candidate) in edges for entity in group) for group in groups])
            confidence_R = support_R / (groundings_R + PSEUDOCOUNT)
            *_, second_highest, highest = [0, *sorted(confidence_R)]
            highest_closed_world = max(support_R / (group_size_R + PSEUDOCOUNT))
            expected = [highest, second_highest, confidence_R.mean(), confidence_R @ confidence_R, highest_closed_world]
            assert features_NF[candidate].tolist() == approx(expected, abs=1e-5)


@given(fact_sets)
def test_score_answer_rules_matches_brute_force_counts(facts):
    edges = set(map(tuple, to_bidirectional_edges(facts).tolist()))
    source_Q, relation_Q, _ = np.ascontiguousarray(to_bidirectional_edges(facts)[:2].T, np.int64)
    offsets = np.array([0, 1, 2]) * ENTITY_COUNT
    candidate_C = np.tile(np.arange(ENTITY_COUNT), 2)
    features_CF = score_answer_rules(make_graph(facts), source_Q, relation_Q, offsets, candidate_C)
    for source, relation, features_NF in zip(source_Q, relation_Q, np.split(features_CF, 2), strict=True):
        answers = {t for s, r, t in edges if (s, r) == (source, relation)}
        for candidate in set(range(ENTITY_COUNT)) - answers:
            bodies = [[r, t] for s, r, t in edges if s == candidate]
            groups = [{entity for entity, *edge in edges if edge == body} - {candidate} for body in bodies]
            support_R = np.array([len(group & answers) for group in groups])
            confidence_R = support_R / (np.array([len(group) for group in groups]) + PSEUDOCOUNT)
            *_, second_highest, highest = [0, 0, *sorted(confidence_R)]
            mean, coverage, shared = (
                values.sum() / max(len(bodies), 1) for values in (confidence_R, support_R / len(answers), support_R > 0)
            )
            expected = [highest, second_highest, mean, confidence_R @ confidence_R, coverage, shared]
            assert features_NF[candidate].tolist() == approx(expected, abs=1e-5)


def test_score_answer_rules_extrapolates_from_a_sample_of_many_answers():
    member_count = 20 * MAX_ANSWERS
    facts = [(member, 0, 0) for member in range(2, 2 + member_count)]
    facts += [(1, 1, member) for member in range(3, 2 + member_count // 2)]
    query = np.array([1]), np.array([encode_relation(1)])
    features_CF = score_answer_rules(Graph.from_facts(np.array(facts)), *query, np.array([0, 1]), np.array([2]))
    assert features_CF[0, 0] == approx(0.5, abs=0.03)


def test_score_answer_rules_counts_a_hub_answer_at_most_once():
    neighbors = range(50, 50 + 10 * MAX_ANSWER_EDGES)
    facts = [(0, 0, 1), *((1, 1, neighbor) for neighbor in neighbors)]
    facts += [(member, 1, neighbor) for member in range(2, 42) for neighbor in neighbors[:20]]
    query = np.array([0]), np.array([encode_relation(0)])
    features_CF = score_answer_rules(Graph.from_facts(np.array(facts)), *query, np.array([0, 1]), np.array([2]))
    assert features_CF[0, 0] == approx(1 / (40 + PSEUDOCOUNT))
