import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from graphs import ENTITY_COUNT, RELATION_COUNT, SMOKE_SETTINGS, fact_sets, make_graph, make_resolved_recipe
from hypothesis import given, settings
from hypothesis import strategies as st

from kgrl.envs.transition import TransitionModel
from kgrl.evaluation.metrics import compute_metrics
from kgrl.graph.actions import MOVE
from kgrl.graph.csr import Graph, to_bidirectional_edges
from kgrl.graph.packed_keys import pack_keys
from kgrl.graph.queries import QueryBatch
from kgrl.graph.segment_ops import MIN_PACKED_ROWS, sort_segments
from kgrl.nn.policy import ModelDimensions, PathPolicy
from kgrl.nn.policy_sampler import PolicySampler
from kgrl.nn.tensor_utils import to_arrays
from kgrl.ranking.beam_actions import TILE_SIZE, select_top_slots
from kgrl.ranking.beam_search import BeamSearch, encode_all_entities
from kgrl.ranking.ranks import compute_filtered_ranks, compute_random_ranks
from kgrl.ranking.sparse_scores import SparseScores

RECIPE = make_resolved_recipe(**SMOKE_SETTINGS | {"max_hops": 3, "beam_width": 4096})
POLICY = PathPolicy.from_config(RECIPE, ModelDimensions(ENTITY_COUNT, 2 * RELATION_COUNT + 1, 0))


def test_filtered_ranks_give_unscored_target_mean_tied_rank():
    edges = np.array([[0, 1, 1]])
    # Entity 2 scores higher, entity 3 is filtered out, and four others tie with the target for ranks 2 to 6.
    filter_graph = make_graph([(0, 0, 1), (0, 0, 3)])
    scores = SparseScores(np.array([0, 0]), np.array([2, 3]), np.array([0.5, 0.4]))
    assert compute_filtered_ranks(scores, edges, filter_graph) == [4]
    assert compute_random_ranks(edges, filter_graph) == [3.5]


def test_compute_metrics_returns_mrr_and_hits():
    assert compute_metrics(np.array([1, 2.5, 10, 20])) == pytest.approx(
        {"mrr": 0.3875, "hits@1": 0.25, "hits@3": 0.5, "hits@10": 0.75}
    )


@given(fact_sets, st.integers(0, 1000))
def test_filtered_ranks_match_full_sort(facts, seed):
    edges = to_bidirectional_edges(facts)
    scores = np.random.default_rng(seed).integers(4, size=(len(edges), ENTITY_COUNT)).astype(float)
    expected = []
    for (source, relation, target), row in zip(edges, scores, strict=True):
        other_targets = {t for s, r, t in edges.tolist() if (s, r) == (source, relation)} - {target}
        ordered = sorted((row[entity] for entity in range(ENTITY_COUNT) if entity not in other_targets), reverse=True)
        expected.append(np.mean([rank for rank, score in enumerate(ordered, 1) if score == row[target]]))
    sparse_scores = SparseScores(*scores.nonzero(), scores[scores > 0])
    assert compute_filtered_ranks(sparse_scores, edges, make_graph(facts)).tolist() == expected


@given(
    st.lists(st.sampled_from([np.nan, -np.inf, -1, 0, 0.5, 2]), min_size=1, max_size=40),
    st.sampled_from([1, 2, 3, 9, 50]),
)
def test_top_k_matches_stable_sort(scores, k):
    rows = np.array([scores, scores[::-1]], np.float32)
    top_pairs = [(q, entity) for q, row in enumerate(rows) for entity in sorted(np.argsort(-row, kind="stable")[:k])]
    expected = [(q, entity, rows[q, entity]) for q, entity in top_pairs if rows[q, entity] > -np.inf]
    assert list(zip(*SparseScores.top_k(rows, k), strict=True)) == expected


def evaluate_frontier(graph, frontier, previous_hop=None, previous_output=None):
    """Return the policy's input, its output and the action log-probabilities at `frontier`."""
    hop = PolicySampler(graph, RECIPE).sample_hop(frontier.queries, frontier.states, frontier.actions, previous_hop)
    output = POLICY(hop, previous_output)
    return hop, output, POLICY.compute_action_log_probs(output, hop.actions)


def enumerate_walks(transition_model, frontier, previous_hop=None, previous_output=None):
    """Yield the final entity and probability of every walk, expanding one state at a time."""
    hop, output, log_prob_A = evaluate_frontier(transition_model.graph, frontier, previous_hop, previous_output)
    probabilities = log_prob_A.exp().tolist()
    for action, probability in enumerate(probabilities):
        if frontier.outcome[action] == MOVE:
            next_frontier, _ = transition_model.step(frontier, np.array([action]))
            for entity, suffix_probability in enumerate_walks(transition_model, next_frontier, hop, output):
                yield entity, probability * suffix_probability
        else:
            yield frontier.actions.entity[action], probability


@settings(max_examples=15)
@given(fact_sets, st.sampled_from([("sum", sum), ("best", max)]))
@torch.no_grad()
def test_beam_search_with_wide_beam_matches_exhaustive_enumeration(facts, aggregation):
    ranking, aggregate = aggregation
    graph = make_graph(facts)
    source, relation, _ = to_bidirectional_edges(facts)[:1].T
    transition_model = TransitionModel(graph, 3)
    queries = QueryBatch.without_targets(source, relation)
    walks = [
        (entity, probability)
        for entity, probability in enumerate_walks(transition_model, transition_model.reset(queries))
        if entity != source or graph.has_self_loop[relation]
    ]
    expected = {target: aggregate(p for entity, p in walks if entity == target) for target, _ in walks}
    search = BeamSearch(POLICY, graph, RECIPE.with_overrides({"ranking": ranking}))
    scores = search.search_paths(source, relation).scores
    assert dict(zip(scores.entity_C, np.exp(scores.score_C), strict=True)) == pytest.approx(expected, rel=1e-3)


@given(fact_sets)
@settings(max_examples=15)
def test_beam_search_scores_are_unchanged_by_precomputed_encodings(facts):
    graph = make_graph(facts)
    source, relation, _ = to_bidirectional_edges(facts).T
    search = BeamSearch(POLICY, graph, RECIPE)
    expected = search.search_paths(source, relation).scores
    actual = (
        search._replace(encoded_NE=encode_all_entities(POLICY, graph, RECIPE)).search_paths(source, relation).scores
    )
    assert actual.keys.tolist() == expected.keys.tolist()
    assert actual.score_C == pytest.approx(expected.score_C, abs=1e-4)


def test_beam_search_converts_entity_table_once(monkeypatch):
    converted_tensors = []
    convert_tensor = torch.Tensor.numpy

    def record_conversion(tensor, **options):
        converted_tensors.append(tensor)
        return convert_tensor(tensor, **options)

    monkeypatch.setattr(torch.Tensor, "numpy", record_conversion)
    facts = np.array([(0, 0, 1), (1, 0, 2), (2, 0, 3)], np.int32)
    source, relation, _ = to_bidirectional_edges(facts).T
    BeamSearch(POLICY, make_graph(facts), RECIPE).search_paths(source, relation)
    assert sum(tensor is POLICY.entities.weight for tensor in converted_tensors) == 1


def test_encode_all_entities_ends_with_unknown_entity_without_edges():
    policy = PathPolicy.from_config(RECIPE, POLICY.dimensions)
    policy.entities.weight.data[2] = policy.entities.weight.data[-1]
    encoded_NE = encode_all_entities(policy, make_graph([(0, 0, 1)]), RECIPE)
    assert len(encoded_NE) == ENTITY_COUNT + 1
    assert torch.allclose(encoded_NE[-1], encoded_NE[2], atol=1e-6)
    assert not torch.allclose(encoded_NE[-1], encoded_NE[3], atol=1e-3)


def test_beam_search_imports_pytorch_geometric_only_without_precomputed_encodings():
    graph = make_graph([(0, 1, 1), (1, 1, 2)])
    arguments = RECIPE, POLICY.dimensions, to_arrays(POLICY.state_dict()), graph
    code = """
import pickle, sys, numpy as np, torch
from kgrl.kernels import freeze_arrays
from kgrl.ranking.beam_search import BeamSearch, PathPolicy
recipe, dimensions, weights, graph, encoded_NE = pickle.load(sys.stdin.buffer)
policy = PathPolicy.from_config(recipe, dimensions, weights)
search = BeamSearch(policy, freeze_arrays(graph), recipe, torch.from_numpy(encoded_NE))
scores = search.search_paths(np.array([0]), np.array([1])).scores
assert "torch_geometric" not in sys.modules
gat_scores = search.with_graph(graph).search_paths(np.array([0]), np.array([1])).scores
assert "torch_geometric" in sys.modules
np.testing.assert_allclose(gat_scores.score_C, scores.score_C, atol=1e-4)"""
    encoded_NE = encode_all_entities(POLICY, graph, RECIPE).numpy()
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps((*arguments, encoded_NE)), check=True)


def test_beam_search_with_width_one_takes_most_probable_first_step():
    graph = make_graph([(0, 1, 1), (0, 1, 2), (0, 2, 3), (1, 1, 4), (2, 1, 5), (3, 1, 6)])
    query = np.array([0]), np.array([1])
    queries = QueryBatch.without_targets(*query)
    frontier = TransitionModel(graph, 3).reset(queries)
    *_, log_probs = evaluate_frontier(graph, frontier)
    result = BeamSearch(POLICY, graph, RECIPE.with_overrides({"beam_width": 1})).search_paths(*query)
    assert set(result.steps_WH2[:, 0, 1]) == {frontier.actions.entity[log_probs[:3].argmax()]}


@given(st.lists(st.floats(-80, 0, width=32) | st.just(-np.inf), min_size=1, max_size=60), st.integers(1, 9))
def test_select_top_slots_matches_stable_sort_by_histogram_bin(values, k):
    log_probs = np.array(values, np.float32)
    finite = np.flatnonzero(log_probs > -np.inf)
    expected = np.sort(finite[np.argsort((-64 * log_probs[finite].clip(min=-64)).astype(int), kind="stable")[:k]])
    selected = select_top_slots(np.tile(log_probs, 2), np.arange(3) * len(values), k)
    assert selected.tolist() == [*expected, *(expected + len(values))]


@given(st.integers(0, 1000))
@settings(max_examples=10)
def test_sort_segments_matches_lexsort(seed):
    rng = np.random.default_rng(seed)
    special_values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    values = rng.choice([*special_values, *rng.normal(size=20)], 2 * MIN_PACKED_ROWS).astype(np.float32)
    segment_index = rng.integers(10, size=len(values)) << int(rng.choice([0, 32, 58]))
    assert sort_segments(values, segment_index).tolist() == np.lexsort((values, segment_index)).tolist()


@torch.no_grad()
def test_beam_search_matches_transition_model_where_many_walks_share_a_hub():
    entity_count = 2 * TILE_SIZE + 20
    facts = [(0, 0, leaf) for leaf in range(1, entity_count)] + [(leaf, 1, leaf + 9) for leaf in range(1, 9)]
    graph = Graph.from_facts(np.array(facts, np.int32))
    recipe = RECIPE.with_overrides({"max_hops": 2, "width": 16})
    policy = PathPolicy.from_config(recipe, ModelDimensions(entity_count, 5, 0))
    policy.entities.weight.data *= 30
    source = np.arange(1, 9)
    relation = np.full(8, 3)
    scores = BeamSearch(policy, graph, recipe).search_paths(source, relation).scores

    transition_model = TransitionModel(graph, 2)
    frontier = transition_model.reset(QueryBatch.without_targets(source, relation))
    sampler = PolicySampler(graph, recipe)
    hop = output = None
    log_prob_S = np.zeros(8)
    expected_QN = np.zeros((8, entity_count))
    for _ in range(2):
        hop = sampler.sample_hop(frontier.queries, frontier.states, frontier.actions, hop)
        output = policy(hop, output)
        state_A = frontier.actions.get_state_indices(np.arange(len(frontier.outcome)))
        log_prob_A = log_prob_S[state_A] + policy.compute_action_log_probs(output, hop.actions).numpy()
        is_move_A = frontier.outcome == MOVE
        endpoints = frontier.states.question[state_A], frontier.actions.entity
        np.add.at(expected_QN, endpoints, np.where(is_move_A, 0, np.exp(log_prob_A)))
        log_prob_S = log_prob_A[is_move_A]
        frontier, _ = transition_model.step(frontier, np.flatnonzero(is_move_A))
    expected_QN[np.arange(8), source] = 0
    assert np.exp(scores.score_C) == pytest.approx(expected_QN[expected_QN > 0], rel=1e-3)


def test_beam_search_keeps_improbable_walks_to_forced_targets():
    graph = Graph.from_facts(np.array([(0, 1, 1), *((1, 2, tail) for tail in range(2, 100))], np.int32))
    recipe = RECIPE.with_overrides({"max_hops": 2, "beam_width": 1})
    search = BeamSearch(PathPolicy.from_config(recipe, ModelDimensions(100, 7, 0)), graph, recipe)
    query = np.array([0]), np.array([1])
    reached = search.search_paths(*query).scores.entity_C
    missed = np.setdiff1d(np.arange(2, 100), reached)[:5]
    result = search.search_paths(*query, pack_keys(np.zeros(7, int), np.union1d(missed, reached[-2:])))
    assert result.scores.entity_C.tolist() == np.union1d(reached, missed).tolist()
    assert set(np.diff(result.offsets)) == {1}
