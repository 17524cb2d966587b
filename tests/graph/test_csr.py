"""Editing a graph gives the same arrays as building it from the resulting facts."""

import numpy as np
from graphs import fact_sets
from hypothesis import given

from kgrl.graph.csr import Graph, to_forward_edges


def subtract_facts(facts, other):
    return facts[~(facts[:, None] == other).all(2).any(1)]


@given(fact_sets, fact_sets)
def test_add_facts_matches_from_facts(facts, other):
    added = subtract_facts(other, facts)[::-1]
    expected = Graph.from_facts(np.concatenate([facts, added]))
    for array, expected_array in zip(Graph.from_facts(facts).add_facts(added), expected, strict=True):
        np.testing.assert_array_equal(array, expected_array, strict=True)


@given(fact_sets, fact_sets)
def test_remove_edges_matches_from_facts(facts, removed):
    graph = Graph.from_facts(facts)
    reduced = graph.remove_edges(to_forward_edges(removed).repeat(2, axis=0))
    np.testing.assert_equal(reduced[:-1], Graph.from_facts(subtract_facts(facts, removed), graph.num_entities)[:-1])
