"""Training subsamples a hub's edges, and inference uses all of them in bounded memory."""

import tracemalloc

import numpy as np
import pytest
from graphs import LEARNING_SETTINGS, SMOKE_SETTINGS, evaluate_policy_mrr, make_dataset, make_resolved_recipe

import kgrl
from kgrl.envs.transition import TransitionModel
from kgrl.graph.csr import STOP, Graph, encode_relation, to_bidirectional_edges
from kgrl.graph.hub_sampling import HUB_DEGREE_THRESHOLD, HUB_SAMPLE_SIZE, is_in_hub_sample
from kgrl.graph.packed_keys import pack_keys
from kgrl.graph.queries import ALL, NONE, QueryBatch
from kgrl.nn.policy import ModelDimensions, PathPolicy
from kgrl.nn.policy_sampler import PolicySampler
from kgrl.ranking import beam_search

# A star graph, whose hub is entity 0.
LEAF_COUNT = 100_000
FACTS = np.array([(i, 0, 0) for i in range(1, LEAF_COUNT + 1)] + [(0, 1, 7), (0, 1, 8), (1, 2, 2)], np.int32)
FREQUENT_RELATION = encode_relation(0, reverse=True)
RARE_RELATION = encode_relation(1)
QUERY_RELATION = encode_relation(2)
GRAPH = Graph.from_facts(FACTS)
RECIPE = make_resolved_recipe(**SMOKE_SETTINGS)
POLICY = PathPolicy.from_config(RECIPE, ModelDimensions(LEAF_COUNT + 1, GRAPH.num_directed_relations, 0))
SEARCH = beam_search.BeamSearch(POLICY, GRAPH, RECIPE)


def build_initial_frontier(queries, max_hops):
    return TransitionModel(GRAPH, max_hops, hub_threshold=HUB_DEGREE_THRESHOLD).reset(queries)


def make_hub_query(target):
    return QueryBatch(np.array([[0, QUERY_RELATION, target, NONE]], np.int32), seed=1)


def get_hub_sample(target):
    """Return the set of (relation, entity) edges that the query for `target` has at the hub."""
    actions = build_initial_frontier(make_hub_query(target), max_hops=2).actions
    return set(zip(actions.relation.tolist(), actions.entity.tolist(), strict=True)) - {(STOP, 0)}


def test_hub_samples_keep_rare_relations_and_jointly_cover_all_edges():
    samples = [get_hub_sample(target) for target in range(1, 500)]
    assert all(HUB_SAMPLE_SIZE / 2 < len(sample) < HUB_SAMPLE_SIZE + 5 for sample in samples)
    assert all({(RARE_RELATION, 7), (RARE_RELATION, 8)} < sample for sample in samples)
    edges = to_bidirectional_edges(FACTS).tolist()
    assert set().union(*samples) == {(relation, target) for source, relation, target in edges if source == 0}


def test_hub_sample_is_not_biased_towards_target():
    assert sum((FREQUENT_RELATION, target) in get_hub_sample(target) for target in range(1, 500)) < 30


@pytest.mark.parametrize("relation", [RARE_RELATION, FREQUENT_RELATION])
def test_hub_sample_omits_query_edge_and_known_targets_on_last_hop(relation):
    queries = QueryBatch(np.array([[0, relation, 7, ALL]], np.int32), seed=1)
    first_hop_actions = build_initial_frontier(queries, max_hops=2).actions
    last_hop_actions = build_initial_frontier(queries, max_hops=1).actions
    assert 7 not in first_hop_actions.entity
    assert 8 in first_hop_actions.entity
    assert 8 not in last_hop_actions.entity


def test_sampling_correction_preserves_training_probability_of_rare_relation():
    source = np.array([0])
    relation = np.array([QUERY_RELATION])
    queries = QueryBatch.without_targets(source, relation)
    frontier = build_initial_frontier(queries, max_hops=1)
    hop = PolicySampler(GRAPH, RECIPE).sample_hop(queries, frontier.states, frontier.actions, None)
    training_log_prob_A = POLICY.compute_action_log_probs(POLICY(hop, None), hop.actions)
    expected = np.sort(training_log_prob_A[frontier.actions.relation == RARE_RELATION].detach().numpy())
    result = SEARCH._replace(recipe=RECIPE.with_overrides({"max_hops": 1})).search_paths(source, relation)
    actual = np.sort(result.unforced_log_prob_W[result.steps_WH2[:, 0, 0] == RARE_RELATION])
    assert actual == pytest.approx(expected, abs=0.1)


def test_is_in_hub_sample_matches_action_set():
    steps_W2 = GRAPH.get_all_edges()[: GRAPH.offsets[1], 1:]
    query_index_W = np.zeros(len(steps_W2), int)
    is_sampled_W = is_in_hub_sample(
        GRAPH, make_hub_query(5).rows, query_index_W, steps_W2[:, None].copy(), HUB_DEGREE_THRESHOLD
    )
    assert set(map(tuple, steps_W2[is_sampled_W].tolist())) == get_hub_sample(5)


def test_beam_search_reaches_any_leaf_in_bounded_memory():
    source = np.arange(3, 259)
    forced_targets = pack_keys(np.arange(256), source * 380)
    SEARCH.search_paths(source[:1], np.full(1, QUERY_RELATION))  # Loads the kernels before memory is traced.
    tracemalloc.start()
    result = SEARCH.search_paths(source, np.full(256, QUERY_RELATION), forced_targets)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (result.scores.find_indices(forced_targets) >= 0).all()
    assert peak_bytes < 200e6  # All 26 million actions in one chunk would take 330 MB.


def test_beam_search_splits_hub_queries_into_small_batches():
    batches = list(SEARCH.split_batches(np.zeros(256, int), np.ones(256, int)))
    assert np.concatenate(batches).tolist() == list(range(256))
    assert max(map(len, batches)) < 50


def test_beam_search_result_is_independent_of_chunk_size(monkeypatch):
    source = np.array([1, 7, 2, 8])
    relation = np.full(4, QUERY_RELATION)
    expected = SEARCH.search_paths(source, relation).scores
    monkeypatch.setattr(beam_search, "ACTION_CHUNK_SIZE", 1)
    actual = SEARCH.search_paths(source, relation).scores
    np.testing.assert_array_equal(actual.keys, expected.keys)
    np.testing.assert_allclose(actual.score_C, expected.score_C, atol=1e-4)


@pytest.mark.slow
def test_policy_learns_rule_through_hub(ray_runtime):
    """The rule is `citizen_of, issues => pays_in`, and the airfields make country0 a hub."""
    citizenship_facts = [(f"person{i}", "citizen_of", f"country{i % 5}") for i in range(400)]
    currency_facts = [
        (person, "pays_in", country.replace("country", "coin")) for person, _, country in citizenship_facts
    ]
    train = citizenship_facts + currency_facts[50:] + [(f"country{i}", "issues", f"coin{i}") for i in range(5)]
    train += [(f"airfield{i}", "lies_in", "country0") for i in range(HUB_DEGREE_THRESHOLD + 1000)]
    dataset = make_dataset(train, test=currency_facts[:50:5])
    model = kgrl.train(dataset, settings=LEARNING_SETTINGS | {"epoch_updates": 40})
    assert evaluate_policy_mrr(model) > 0.9
