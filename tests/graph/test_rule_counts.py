import numpy as np
import pytest
from graphs import RELATION_COUNT, fact_sets, make_graph
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from kgrl.graph.csr import STOP, Graph, RelationIndex, invert_relation
from kgrl.graph.queries import EdgeMasking
from kgrl.graph.rule_counts import BULK_EFFORT, FULL_EFFORT, RuleCounter, _is_connected
from kgrl.graph.rules import RuleEvaluator

MAX_HOPS = 5
directed_relations = st.integers(1, 2 * RELATION_COUNT)
bodies = st.lists(directed_relations, min_size=1, max_size=MAX_HOPS)


def make_counter(graph):
    relations = np.arange(graph.num_directed_relations)
    return RuleCounter(RuleEvaluator(graph, EdgeMasking(relations, 0.0 * relations, 0.0 * relations)))


def count_rule(graph, head, body, effort=FULL_EFFORT):
    steps = np.full((1, MAX_HOPS, 2), STOP, np.int32)
    steps[0, : len(body), 0] = body
    return tuple(column.item() for column in make_counter(graph).count_rules(np.array([head]), steps, effort))


def find_groundings(graph, body):
    edges = graph.get_all_edges().tolist()
    paths = [[entity] for entity in range(graph.num_entities)]
    for step in body:
        paths = [[*path, t] for path in paths for s, r, t in edges if (s, r) == (path[-1], step) and t not in path]
    return {(path[0], path[-1]) for path in paths}


@given(fact_sets, directed_relations, bodies)
def test_count_rules_matches_enumeration_from_either_end(facts, head, body):
    graph = make_graph(facts)
    groundings = find_groundings(graph, body)
    support = sum((s, t) in groundings for s, r, t in graph.get_all_edges().tolist() if r == head)
    counts = count_rule(graph, head, body)
    assert counts == (support, len(groundings), False) or (len(body) > 3 and counts[2])
    assert counts == count_rule(graph, invert_relation(head), [invert_relation(step) for step in body[::-1]])


@given(fact_sets, bodies)
def test_is_connected_matches_enumeration(facts, body):
    graph = make_graph(facts)
    stack = np.zeros((4, MAX_HOPS + 1), np.int64)
    pairs = {pair for pair in np.ndindex(7, 7) if _is_connected(graph, *pair, np.array(body, np.int32), stack)}
    assert pairs == find_groundings(graph, body)


@pytest.mark.parametrize(("effort", "tolerance"), [(BULK_EFFORT, 0.5), (FULL_EFFORT, 0.1)])
def test_count_rules_estimates_rule_through_hubs_over_sources_without_the_head(effort, tolerance):
    """People 0 to 11,999 live in 4 countries of 300 towns each. A third of them were born in one of those towns."""
    rng = np.random.default_rng(0)
    facts = [(person, 0, 20_000 + person % 4) for person in range(12_000)]
    facts += [(20_000 + town % 4, 1, 30_000 + town) for town in range(1200)]
    facts += [(person, 2, 30_000 + 4 * rng.integers(300) + person % 4) for person in range(4000)]
    support, groundings, is_estimate = count_rule(Graph.from_facts(np.array(facts, np.int32)), 5, [1, 3], effort)
    assert is_estimate
    assert (support, groundings) == approx((4000, 12_000 * 300), rel=tolerance)


@given(fact_sets)
def test_rule_evaluator_sources_match_relation_index(facts):
    graph = make_graph(facts)
    assert all(map(np.array_equal, make_counter(graph).evaluator.sources, RelationIndex.from_graph(graph, True)))


@pytest.mark.parametrize(("source_count", "expected_is_estimate"), [(400, False), (12_000, True)])
def test_count_rules_stops_early_only_if_enumeration_exceeds_work_limit(source_count, expected_is_estimate):
    """Both graphs need more than `ESTIMATE_WORK`, and only the larger needs more than `MAX_WORK`."""
    facts = [(source, 0, 20_000 + source) for source in range(source_count)]
    facts += [(source, 1, 20_000 + source) for source in range(source_count // 2)]
    facts += [(40_000 + source, 2, 60_000 + source) for source in range(12_000)]
    support, groundings, is_estimate = count_rule(Graph.from_facts(np.array(facts, np.int32)), 3, [1], BULK_EFFORT)
    assert is_estimate == expected_is_estimate
    assert (support, groundings) == approx((source_count // 2, source_count), rel=0.2 if is_estimate else 0)


@given(fact_sets, st.lists(st.tuples(directed_relations, bodies), min_size=2, max_size=6))
def test_count_rules_is_independent_of_other_rules_in_batch(facts, rules):
    graph = make_graph(facts)
    steps = np.full((len(rules), MAX_HOPS, 2), STOP, np.int32)
    for row, (_, body) in zip(steps, rules, strict=True):
        row[: len(body), 0] = body
    counts = make_counter(graph).count_rules(np.array([head for head, _ in rules]), steps, FULL_EFFORT)
    assert list(zip(*counts, strict=True)) == [count_rule(graph, *rule) for rule in rules]
