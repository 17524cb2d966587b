import numpy as np
import pytest
from graphs import ENTITY_COUNT, RELATION_COUNT, fact_sets, make_graph
from hypothesis import given
from hypothesis import strategies as st

from kgrl.data.limits import LIMITS
from kgrl.graph.csr import Graph, decode_relation, encode_relation, invert_relation, to_bidirectional_edges
from kgrl.graph.equivalent_relations import compute_equivalence_rates
from kgrl.graph.queries import NONE, RELATION, EdgeMasking, QueryBatch
from kgrl.graph.rules import RuleIndex
from kgrl.graph.segment_ops import segment_rank, segment_smallest_k
from kgrl.graph.splits import detect_equivalent_relations, split_dataset

NO_FACTS = np.empty((0, 3), np.int32)


def to_row_set(rows):
    return set(map(tuple, np.asarray(rows).tolist()))


def make_random_facts(pair_count, relation, seed, entity_count=400):
    """Sample `pair_count` entity pairs, and return a fact of `relation` for each distinct one with head < tail."""
    pairs = np.random.default_rng(seed).integers(entity_count, size=(pair_count, 2))
    return np.unique(np.insert(pairs[pairs[:, 0] < pairs[:, 1]], 1, relation, axis=1), axis=0).astype(np.int32)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-2, 2))), st.integers(0, 4))
def test_segment_ops_rank_by_value_then_index(rows, k):
    segment_index, values = np.array(rows, int).reshape(-1, 2).T
    order = sorted(range(len(rows)), key=rows.__getitem__)
    expected_ranks = [
        sum(segment_index[other] == segment_index[row] for other in order[: order.index(row)])
        for row in range(len(rows))
    ]
    assert segment_rank(values, segment_index).tolist() == expected_ranks
    assert segment_smallest_k(values, segment_index, k).tolist() == [row for row in order if expected_ranks[row] < k]


def test_decode_relation_returns_base_relation_and_direction():
    assert decode_relation(encode_relation(4)) == (4, False)
    assert decode_relation(invert_relation(encode_relation(4))) == (4, True)


@given(fact_sets)
def test_graph_contains_exactly_forward_and_inverse_edges(facts):
    graph = make_graph(facts)
    expected = to_row_set(to_bidirectional_edges(facts))
    possible_edges = np.array(list(np.ndindex(ENTITY_COUNT, 2 * RELATION_COUNT + 1, ENTITY_COUNT)))
    assert to_row_set(graph.get_edges(np.arange(graph.num_edges))) == expected
    assert to_row_set(possible_edges[graph.has_edges(possible_edges)]) == expected
    queries = np.unique(possible_edges[:, :2], axis=0)
    query_index, target = graph.get_targets(*queries.T)
    assert to_row_set(np.column_stack([queries[query_index], target])) == expected


def test_split_dataset_holds_out_tenth_of_each_relation_without_validation_facts():
    facts = np.concatenate([make_random_facts(2000, 0, 0), make_random_facts(200, 1, 1)])
    graph, _, held_out, *_ = split_dataset(facts, NO_FACTS)
    assert np.bincount(held_out[:, 1]).tolist() == (np.bincount(facts[:, 1]) // 10).tolist()
    assert not graph.has_edges(to_bidirectional_edges(held_out)).any()
    assert graph.num_edges == 2 * (len(facts) - len(held_out))


def test_split_dataset_holds_out_facts_of_large_graph_with_small_relations():
    head = np.arange(200_000, dtype=np.int32)
    held_out = split_dataset(np.column_stack([head, head // 20, head + 1]), NO_FACTS).held_out
    assert len(held_out) == len(set(held_out[:, 1])) == 4000


@given(fact_sets)
def test_compute_equivalence_rates_matches_reference(facts):
    edges = to_row_set(to_bidirectional_edges(facts))
    equivalent_relation = np.array([0, 4, 3, 2, 1, 6, 5])
    for relation, rate in enumerate(compute_equivalence_rates(make_graph(facts), equivalent_relation)):
        has_equivalent = [(s, equivalent_relation[r], t) in edges for s, r, t in edges if r == relation and s != t]
        assert rate == sum(has_equivalent) / max(len(has_equivalent), 1)


def test_graph_stores_maximum_indices():
    facts = np.array([[LIMITS["entities"] - 1, LIMITS["relations"] - 1, 0], [0, 0, LIMITS["entities"] - 2]], np.int32)
    assert to_row_set(Graph.from_facts(facts).get_all_edges()) == to_row_set(to_bidirectional_edges(facts))


def test_split_dataset_samples_only_relations_without_enough_validation_facts():
    first = make_random_facts(2000, 0, 0)
    second = make_random_facts(2000, 1, 1)
    held_out = split_dataset(np.concatenate([first[100:], second]), first[:100]).held_out
    assert np.bincount(held_out[:, 1]).tolist() == [100, len(second) // 10]


@pytest.mark.parametrize("reversed_relation", [0, 1])
def test_split_dataset_holds_out_most_equivalent_facts_together(reversed_relation):
    facts = make_random_facts(2000, 0, 0)
    reversed_facts = facts[:, ::-1].copy()
    reversed_facts[:, 1] = reversed_relation
    graph, edge_masking, held_out, *_ = split_dataset(np.concatenate([facts, reversed_facts]), NO_FACTS)
    assert len(held_out) == pytest.approx(0.18 * len(facts), rel=0.1)
    split_fraction = len(graph.find_edges_between(held_out[:, 0], held_out[:, 2])[0]) / len(held_out)
    assert split_fraction == pytest.approx(1 / 9, abs=0.04)
    assert edge_masking.equivalent_relation[encode_relation(0)] == encode_relation(reversed_relation, reverse=True)
    assert edge_masking.equivalent_mask_rate[encode_relation(0)] == pytest.approx(1 - split_fraction, abs=0.05)


def test_detect_equivalent_relations_does_not_match_independent_relations():
    graph = Graph.from_facts(np.concatenate([make_random_facts(2000, 0, 0), make_random_facts(2000, 1, 1)[:, ::-1]]))
    assert detect_equivalent_relations(graph)[1:].tolist() == [2, 1, 4, 3]


def test_equivalent_mask_rate_is_zero_when_validation_facts_have_equivalents():
    facts = make_random_facts(4000, 0, 0)
    edge_masking = split_dataset(np.concatenate([facts[300:], facts[:, ::-1]]), facts[:300]).edge_masking
    assert edge_masking.equivalent_mask_rate[encode_relation(0)] == 0


def test_all_edges_mask_rate_is_high_only_when_validation_facts_lack_parallel_edges():
    facts = make_random_facts(4000, 0, 0)
    parallel_facts = facts + np.array([0, 1, 0], np.int32)

    def estimate_mask_rate(extra_train_facts):
        split = split_dataset(np.concatenate([facts[300:], extra_train_facts]), facts[:300])
        return split.edge_masking.all_edges_mask_rate[encode_relation(0)]

    assert estimate_mask_rate(parallel_facts[300:]) > 0.95
    assert estimate_mask_rate(parallel_facts) < 0.05


def test_sample_demonstrations_prefers_high_confidence_rule():
    """Source i has target 100 + i. The path through 200 + i reaches only that target, and that through 300 all."""
    facts = []
    for i in range(50):
        facts += [(i, 0, 100 + i), (i, 1, 200 + i), (200 + i, 2, 100 + i), (i, 3, 300), (300, 4, 100 + i)]
    graph = Graph.from_facts(np.array(facts, np.int32))
    zero_rates = np.zeros(graph.num_directed_relations)
    edge_masking = EdgeMasking(detect_equivalent_relations(graph), zero_rates, zero_rates)
    rules = RuleIndex.mine_rules(graph, edge_masking, 2, np.random.default_rng(0))
    queries = QueryBatch(np.array([(i, encode_relation(0), 100 + i, NONE) for i in range(50)], np.int32), seed=1)

    query_index, steps = rules.sample_demonstrations(graph, queries, 2, count=4)
    confidence = rules.get_statistics(queries.rows[query_index, RELATION], steps).confidence
    assert np.bincount(query_index).tolist() == [2] * 50
    assert confidence[steps[:, 0, 0] == encode_relation(1)] == pytest.approx(30 / 35)
    assert confidence[steps[:, 0, 0] == encode_relation(3)].max() < 0.1
    _, top_steps = rules.sample_demonstrations(graph, queries, 2, count=1)
    assert np.mean(top_steps[:, 0, 0] == encode_relation(1)) > 0.9
