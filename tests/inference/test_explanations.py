import json

import numpy as np
import pytest
from graphs import fact_sets, make_graph, make_synthetic_facts
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import kgrl
from kgrl import KgrlError
from kgrl.graph.csr import to_bidirectional_edges, to_forward_edges
from kgrl.graph.rule_counts import BULK_EFFORT
from kgrl.inference.decoding import IndexDecoder
from kgrl.inference.path_selection import SelectedPaths, _add_good_paths

TRAIN, TEST = make_synthetic_facts()


@pytest.fixture(scope="module")
def model(trained_model_directory):
    return kgrl.load(trained_model_directory)


def collect_path_facts(paths):
    return {(step.head, step.relation, step.tail) for path in paths for step in path.steps}


def test_why_matches_ask_and_lists_higher_ranked_answers(model):
    answers = model.ask("person3", "citizen_of", top=5).answers
    for rank, answer in enumerate(answers, 1):
        explanation = model.why("person3", "citizen_of", answer.entity)
        assert explanation.rank == rank
        assert [explanation.confidence] == approx(model.confidence([("person3", "citizen_of", answer.entity)]))
        assert explanation.outranked_by == answers[: min(rank - 1, 3)]
        assert explanation.paths == answer.paths
    assert model.why("person3", "citizen_of", answers[0].entity).status == "first"
    (visited_country,) = (tail for head, relation, tail in TRAIN if (head, relation) == ("person3", "visited"))
    assert model.why("person3", "citizen_of", visited_country).status == "outranked"


def test_why_ablation_lowers_rank_and_confidence(model):
    explanations = [model.why(*fact) for fact in TEST[:20]]
    assert np.mean([explanation.rank == 1 for explanation in explanations]) > 0.9
    assert np.mean([explanation.rank_without == 1 for explanation in explanations]) < 0.5
    assert np.mean([explanation.confidence - explanation.confidence_without for explanation in explanations]) > 0.5


def test_why_reports_known_unreachable_and_invalid_facts(model, run_cli, trained_model_directory):
    assert model.why(*TRAIN[7]).status == "known"
    assert "Already known: train.tsv:8." in run_cli("why", trained_model_directory, *TRAIN[7])
    result = json.loads(run_cli("why", trained_model_directory, "city0", "lies_in", "city1", "--json"))
    assert (result["status"], result["paths"], "rank_without" in result) == ("no path", [], False)
    assert "No path within reach" in run_cli("why", trained_model_directory, "city0", "lies_in", "city1")
    with pytest.raises(KgrlError, match='Did you mean "city1"'):
        model.why("city0", "lies_in", "City1")
    with pytest.raises(KgrlError, match="comes second"):
        model.why("city0", "country0", "lies_in")


def test_why_prints_step_provenance_and_rule_statistics(run_cli, trained_model_directory):
    output = run_cli("why", trained_model_directory, *TEST[0])
    assert f"-lies_in-> {TEST[0][2]}  train.tsv:" in output
    assert "rule held in 250 of 300 cases (83%); found by the policy" in output
    assert "Without the edges shown: rank" in output


def test_avoid_excludes_id_from_paths_and_answers(model):
    person, _, country = TEST[0]
    [city] = [tail for head, relation, tail in TRAIN if (head, relation) == (person, "lives_in")]
    for excluded in ("lives_in", city, country):
        answers = model.ask(person, "citizen_of", avoid=excluded).answers
        suggestions = model.suggest("citizen_of", top=30, avoid=[excluded])
        facts = collect_path_facts(path for result in (*answers, *suggestions) for path in result.paths)
        assert facts
        assert excluded not in {term for fact in facts for term in fact} | {answer.entity for answer in answers}
        assert excluded not in {entity for suggestion in suggestions for entity in (suggestion.head, suggestion.tail)}
    assert model.why(*TEST[0], avoid=city).confidence < model.why(*TEST[0]).confidence - 0.3


def test_avoid_query_relation_still_filters_known_answers(model, run_cli, trained_model_directory):
    head, _, tail = next(fact for fact in TRAIN if fact[1] == "citizen_of")
    assert tail not in [answer.entity for answer in model.ask(head, "citizen_of", avoid="citizen_of").answers]
    output = run_cli("ask", trained_model_directory, "person0", "citizen_of", "--avoid", "lives_in", "--avoid", "knows")
    assert "lives_in" not in output
    with pytest.raises(KgrlError, match=r'to avoid\. Did you mean "knows"'):
        model.ask(head, "citizen_of", avoid="know")
    with pytest.raises(KgrlError, match="both asked about and avoided"):
        model.ask(head, "citizen_of", avoid=head)


@given(fact_sets, st.data())
def test_graph_removal_matches_graph_of_remaining_facts(facts, data):
    is_removed = np.array(data.draw(st.lists(st.booleans(), min_size=len(facts), max_size=len(facts))))
    is_excluded = (facts[:, 1] == 1) | (facts[:, ::2] == 2).any(1)
    inverse_edges = to_bidirectional_edges(facts[is_removed])[is_removed.sum() :]
    for graph, remaining_facts in (
        (make_graph(facts).remove_edges(inverse_edges), facts[~is_removed]),
        (make_graph(facts).remove_relations_and_entities([1], [2]), facts[~is_excluded]),
    ):
        assert all(map(np.array_equal, graph[:-1], make_graph(remaining_facts)[:-1]))


def test_search_adds_good_paths_to_required_answers_only(model):
    edges = to_forward_edges(model.dataset.test[:2])
    no_paths = SelectedPaths(np.zeros(0, int), np.zeros((0, model.recipe.max_hops, 2), np.int32), np.zeros(0, bool))
    selected = _add_good_paths(model.predictor, edges, no_paths, np.array([True, False]))
    paths, other_paths = IndexDecoder(model.dataset, model.predictor).decode_paths(edges, selected, BULK_EFFORT)
    assert [step.relation for step in paths[0].steps] == ["lives_in", "lies_in"]
    assert all(path.good and path.found_by == "search" for path in paths)
    assert not other_paths
