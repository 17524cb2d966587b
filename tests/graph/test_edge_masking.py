"""A training query's own fact is masked in the action sets, the demonstrations, the GAT and the rule statistics."""

from typing import NamedTuple

import numpy as np
import torch
from graphs import ENTITY_COUNT, RELATION_COUNT, SMOKE_SETTINGS, make_graph, make_resolved_recipe, masked_queries
from hypothesis import given
from hypothesis import strategies as st

from kgrl.envs.transition import TransitionModel
from kgrl.graph.actions import HIT, MISS, MOVE, NEGATIVE, Actions, States, enumerate_actions, sample_neighbors
from kgrl.graph.csr import STOP, Graph, encode_relation, invert_relation, to_bidirectional_edges
from kgrl.graph.paths import sample_paths
from kgrl.graph.queries import NONE, RELATION, SOURCE, EdgeMasking, QueryBatch
from kgrl.graph.rules import RuleIndex
from kgrl.graph.splits import detect_equivalent_relations
from kgrl.nn.policy import ModelDimensions, PathPolicy
from kgrl.nn.policy_sampler import PolicySampler

ALL_ENTITY_STATES = States(
    question=np.zeros(ENTITY_COUNT, np.int64),
    parent=np.zeros(ENTITY_COUNT, np.int64),
    relation=np.ones(ENTITY_COUNT, np.int32),
    entity=np.arange(ENTITY_COUNT, dtype=np.int32),
)
NO_ACTIONS = Actions(np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.int32))
RECIPE = make_resolved_recipe(**SMOKE_SETTINGS | {"gat_neighbours": 2})
POLICY = PathPolicy.from_config(RECIPE, ModelDimensions(ENTITY_COUNT, 2 * RELATION_COUNT + 1, 0))


class Action(NamedTuple):
    source: int
    relation: int
    target: int
    outcome: int

    @property
    def edge(self):
        return self.source, self.relation, self.target


def list_actions(graph, queries, last_hop, num_negatives):
    """Return the actions of the first of `queries` at every entity."""
    offsets, *columns = enumerate_actions(
        graph, queries.rows, ALL_ENTITY_STATES, last_hop, num_negatives, queries.seed, 1000
    )
    source = np.repeat(np.arange(ENTITY_COUNT), np.diff(offsets))
    return [Action(*row) for row in np.column_stack([source, *columns]).tolist()]


@given(masked_queries(), st.booleans())
def test_enumerate_actions_returns_unmasked_edges_and_stop_action(example, last_hop):
    graph, queries, unmasked_facts = example
    source, relation, target, _ = queries.rows[0]
    _, all_targets = graph.get_targets(queries.rows[:, SOURCE], queries.rows[:, RELATION])
    known_targets = set(all_targets.tolist()) - {target}
    unmasked_edges = to_bidirectional_edges(unmasked_facts).tolist()
    expected = []
    for entity in range(ENTITY_COUNT):
        moves = [(r, t) for s, r, t in unmasked_edges if s == entity and not (last_hop and t in known_targets)]
        expected += [Action(entity, r, t, (HIT if t == target else MISS) if last_hop else MOVE) for r, t in moves]
        if entity not in known_targets or not moves:
            expected.append(Action(entity, STOP, entity, HIT if entity == target else MISS))
    actions = list_actions(graph, queries, last_hop, num_negatives=0)
    assert sorted(actions) == sorted(expected)
    query_edges = {(source, relation, target), (target, invert_relation(relation), source)}
    assert not query_edges & {action.edge for action in actions}


@given(masked_queries())
def test_negative_actions_pair_unmasked_neighbor_with_false_relation(example):
    graph, queries, unmasked_facts = example
    actions = list_actions(graph, queries, False, num_negatives=6)
    negatives = np.array([action.edge for action in actions if action.outcome == NEGATIVE], int).reshape(-1, 3)
    assert not graph.has_edges(negatives).any()
    unmasked_pairs = {(s, t) for s, _, t in to_bidirectional_edges(unmasked_facts).tolist()}
    assert {(s, t) for s, _, t in negatives.tolist()} <= unmasked_pairs
    assert len(set(actions)) == len(actions)
    assert actions == list_actions(graph, queries, False, num_negatives=6)


def test_negative_actions_vary_with_seed():
    graph = make_graph([(0, 0, 1), (0, 1, 2), (0, 2, 3)])
    rows = np.array([[0, encode_relation(0), 1, NONE]], np.int32)
    samples = [
        {
            (action.relation, action.target)
            for action in list_actions(graph, QueryBatch(rows, seed), False, num_negatives=2)
            if action.source == 0 and action.outcome == NEGATIVE
        }
        for seed in range(80)
    ]
    assert max(map(len, samples)) == 2
    true_edges = {(encode_relation(1), 2), (encode_relation(2), 3)}
    assert set().union(*samples) == {(r, t) for r in range(1, 7) for t in (2, 3)} - true_edges


@given(masked_queries(), st.integers(1, 4))
def test_sample_paths_returns_distinct_unmasked_paths_to_target(example, max_hops):
    graph, queries, unmasked_facts = example
    source, _, target, _ = queries.rows[0]
    edges = set(map(tuple, to_bidirectional_edges(unmasked_facts).tolist()))
    paths = sample_paths(graph, queries.rows, max_hops, queries.seed)[1].tolist()
    for path in paths:
        entities = [source] + [entity for _, entity in path]
        assert all(
            (s, r, t) in edges or (r, s, t) == (STOP, target, target) for s, (r, t) in zip(entities, path, strict=False)
        )
        assert entities[-1] == target
    assert len({str(path) for path in paths}) == len(paths)
    if source != target:
        direct_relations = {r for s, r, t in edges if (s, t) == (source, target)}
        first_steps = [path[0] for path in paths]
        assert {relation for relation, entity in first_steps if entity == target} == direct_relations


def run_policy(graph, queries, states):
    return POLICY(PolicySampler(graph, RECIPE).sample_hop(queries, states, NO_ACTIONS, None), None)


@given(masked_queries())
def test_policy_output_equals_output_on_graph_without_masked_facts(example):
    graph, queries, unmasked_facts = example
    with torch.no_grad():
        actual = run_policy(graph, queries, ALL_ENTITY_STATES)
        expected = run_policy(make_graph(unmasked_facts), queries, ALL_ENTITY_STATES)
    assert torch.equal(actual.entity_query_SE, expected.entity_query_SE)


def test_policy_masks_each_query_of_batch_independently():
    graph = make_graph([(0, 0, 1), (0, 0, 2)])
    rows = np.array([[0, encode_relation(0), 1, NONE], [0, encode_relation(0), 2, NONE]], np.int32)

    def encode_queries(query_rows):
        queries = QueryBatch(query_rows, seed=1)
        return run_policy(graph, queries, TransitionModel(graph, 2).reset(queries).states).entity_query_SE

    batched_SE = encode_queries(rows)
    single_SE = encode_queries(rows[1:])
    assert torch.allclose(batched_SE[1], single_SE[0], atol=1e-5)
    assert not torch.allclose(batched_SE[0], batched_SE[1], atol=1e-5)


def test_entity_dropout_maps_same_entities_to_unknown_row_throughout_training_batch_only():
    graph = Graph.from_facts(np.array([(0, 0, i) for i in range(1, 401)], np.int32))
    sampler = PolicySampler(graph, RECIPE.with_overrides({"missing_vector_rate": 0.25}))
    queries = QueryBatch(np.array([[0, encode_relation(0), 1, NONE]], np.int32), seed=1)
    frontier = TransitionModel(graph, 2).reset(queries)
    entity_A = frontier.actions.entity
    row_A = sampler.sample_hop(queries, frontier.states, frontier.actions, None).actions.row_A.numpy()
    assert 0.15 < np.mean(row_A != entity_A) < 0.35
    assert set(row_A[row_A != entity_A]) == {graph.num_entities}
    neighborhoods = sampler.sample_neighborhoods(queries, np.zeros(len(entity_A), int), entity_A)
    assert neighborhoods.row_B.tolist() == row_A.tolist()
    inference_queries = QueryBatch.without_targets(np.array([0]), np.array([1]))
    inference_hop = sampler.sample_hop(inference_queries, frontier.states, frontier.actions, None)
    assert inference_hop.actions.row_A.tolist() == entity_A.tolist()


def test_sample_neighbors_covers_all_edges_across_seeds():
    graph = Graph.from_facts(np.array([(0, 0, i) for i in range(1, 41)], np.int32))
    rows = QueryBatch.without_targets(np.array([0]), np.array([1])).rows
    query_index = np.zeros(1, int)
    hub = np.zeros(1, np.int32)
    samples = [sample_neighbors(graph, rows, query_index, hub, 4, seed)[1] for seed in range(200)]
    assert {len(set(sample)) for sample in samples} == {4}
    assert set(np.concatenate(samples)) == set(range(1, 41))


def test_mine_rules_ignores_groundings_that_use_masked_edges():
    """Pairs (i, 50 + i) have relations 0 and 1. Pairs (i, 100 + i) have only relation 1."""
    facts = [(i, r, 50 + i) for i in range(50) for r in (0, 1)] + [(i, 1, 100 + i) for i in range(50)]
    graph = Graph.from_facts(np.array(facts, np.int32))
    head_relation = np.full(2, encode_relation(0))
    steps = np.array([[[encode_relation(0), 50]], [[encode_relation(1), 50]]], np.int32)

    def compute_confidence(mask_rate):
        rates = np.full(graph.num_directed_relations, mask_rate)
        edge_masking = EdgeMasking(detect_equivalent_relations(graph), rates, rates)
        rules = RuleIndex.mine_rules(graph, edge_masking, 1, np.random.default_rng(0))
        return rules.get_statistics(head_relation, steps).confidence

    identity_confidence, parallel_confidence = compute_confidence(mask_rate=0.0)
    assert identity_confidence == 0
    assert 0.3 < parallel_confidence < 0.6
    assert not compute_confidence(mask_rate=1.0).any()
