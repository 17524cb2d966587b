import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kgrl
from kgrl.inference import discovery
from kgrl.inference.discovery import SCORED_ENTITIES_PER_QUERY, QueryGroup, SuggestionRequest, discover_facts


@pytest.fixture(scope="module")
def model(trained_model_directory):
    return kgrl.load(trained_model_directory)


def run_discovery(model, max_queries):
    request = SuggestionRequest(np.arange(len(model.dataset.relations)), 30, max_queries)
    return discover_facts(model.predictor, model.fact_filter, request)


def test_query_group_scores_entities_in_proportion_to_its_queries():
    scored_counts = []

    def compute_priority(entities):
        scored_counts.append(len(entities))
        return np.where(entities % 4, -np.inf, entities)

    group = QueryGroup(1, np.arange(10**6), compute_priority)
    assert group.pop_queries(2).tolist() == [[252, 1], [248, 1]]
    group.pop_queries(8)
    assert sum(scored_counts) == 10 * SCORED_ENTITIES_PER_QUERY
    assert group.estimated_size == 250_000


@settings(max_examples=40)
@given(st.lists(st.sets(st.integers(0, 99_999), max_size=30), min_size=1, max_size=4), st.integers(1, 150))
def test_sample_round_takes_each_query_once_until_groups_or_budget_end(member_sets, max_queries):
    groups = [
        QueryGroup(
            index, np.arange(100_000), lambda entities, ids=(*ids,): np.where(np.isin(entities, ids), 1, -np.inf)
        )
        for index, ids in enumerate(member_sets)
    ]
    queries = []
    while samples := discovery._sample_round(groups, len(queries), max_queries - len(queries)):
        queries += [tuple(query) for _, sample in samples for query in sample.tolist()]
    members = {(entity, index) for index, ids in enumerate(member_sets) for entity in ids}
    assert len(set(queries) & members) == len(queries) == min(max_queries, len(members))


def test_discover_facts_is_independent_of_lazy_scoring_when_every_query_runs(model, monkeypatch):
    expected = run_discovery(model, 10**6)
    monkeypatch.setattr(discovery, "SCORED_ENTITIES_PER_QUERY", 1)
    result = run_discovery(model, 10**6)
    assert result.query_count == result.eligible_query_count == expected.query_count
    assert result.confidence == pytest.approx(expected.confidence, abs=1e-4)


def test_discover_facts_spends_small_budget_on_highest_yield_groups(model, monkeypatch):
    monkeypatch.setattr(discovery, "GROUPS_PER_ROUND", 1)
    monkeypatch.setattr(discovery, "MIN_ROUND_SIZE", 16)
    expected = run_discovery(model, 10**6)
    result = run_discovery(model, expected.query_count // 6)
    assert result.query_count == expected.query_count // 6
    assert result.confidence.sum() > 0.8 * expected.confidence.sum()
