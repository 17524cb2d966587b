from collections import defaultdict

import numpy as np
from graphs import ENTITY_COUNT, fact_sets, make_graph
from hypothesis import given
from hypothesis import strategies as st

from kgrl.graph.csr import STOP, Graph
from kgrl.graph.path_search import MAX_PATHS_PER_RULE, WORK_PER_RULE, find_paths

entities = st.integers(0, ENTITY_COUNT - 1)


def enumerate_paths(graph, source, target, excluded, min_hops, max_hops):
    edges = graph.get_all_edges().tolist()
    prefixes = [[(STOP, source)]]
    for length in range(1, max_hops + 1):
        extended = [
            [*path, (r, t)]
            for path in prefixes
            for s, r, t in edges
            if s == path[-1][1] and t not in get_entities(path)
        ]
        yield from (path[1:] for path in extended if path[-1][1] == target and length >= min_hops)
        prefixes = [path for path in extended if path[-1][1] not in {target, *excluded}]


def get_entities(path):
    return [entity for _, entity in path]


def group_degree_sums(graph, paths):
    sums_by_rule = defaultdict(list)
    for path in paths:
        sums_by_rule[tuple(relation for relation, _ in path)].append(
            graph.get_degrees(np.array(get_entities(path))).sum()
        )
    return sums_by_rule


@given(fact_sets, entities, entities, st.sets(entities, max_size=3), st.integers(1, 2), st.integers(1, 5))
def test_find_paths_returns_lowest_degree_paths_of_every_rule(facts, source, target, excluded, min_hops, max_hops):
    graph = make_graph(facts[:16])
    mask = ~np.isin(np.arange(graph.num_entities), list(excluded))
    expected = list(enumerate_paths(graph, source, target, excluded, min_hops, max_hops))
    steps = find_paths(graph, source, target, mask, min_hops, max_hops, 10_000)
    paths = [[tuple(step) for step in path if step[0] != STOP] for path in steps.tolist()]
    assert all(path in expected and paths.count(path) == 1 for path in paths)
    expected_sums = group_degree_sums(graph, expected)
    assert group_degree_sums(graph, paths) == {
        rule: sorted(sums)[:MAX_PATHS_PER_RULE] for rule, sums in expected_sums.items()
    }
    assert (steps[:, -1, 1] == target).all()

    first = find_paths(graph, source, target, mask, min_hops, max_hops, 1)
    assert (first[:, :, 0] != STOP).sum(1).tolist() == [len(path) for path in expected[:1]]


def test_find_paths_exceeds_work_limit_until_first_path():
    last = 2 * WORK_PER_RULE
    facts = [(0, 0, entity) for entity in range(1, last + 1)] + [(last, 0, last + 1), (last + 1, 0, last + 2)]
    graph = Graph.from_facts(np.array(facts, np.int32))
    (path,) = find_paths(graph, 0, last + 2, np.ones(graph.num_entities, bool), 1, 3, 1)
    assert path[:, 1].tolist() == [last, last + 1, last + 2]
