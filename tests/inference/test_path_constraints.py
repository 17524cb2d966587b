from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from graphs import make_synthetic_facts

import kgrl
from kgrl import KgrlError
from kgrl.graph.csr import STOP
from kgrl.graph.path_constraint import PathConstraint
from kgrl.graph.path_filter import PathFilter
from kgrl.inference import path_selection

TRAIN, TEST = make_synthetic_facts()
QUERIES = [fact[:2] for fact in TEST[4:12]]


@pytest.fixture(scope="module")
def model():
    stored = kgrl.load(Path(__file__).parents[1] / "models" / "format-3")
    ids = stored.dataset.entities.ids
    return stored.add(entities={"id": ids, "type": [entity.rstrip("0123456789") for entity in ids]})


def get_inner_entities(path):
    return [step.head if step.reversed else step.tail for step in path.steps[:-1]]


def count_degrees(model):
    dataset = model.dataset
    facts = [*dataset.decode_facts(dataset.train), *dataset.decode_facts(dataset.few_shot)]
    return Counter(entity for fact in facts for entity in fact[::2])


def list_scores(results):
    return [[(answer.entity, answer.score, answer.confidence) for answer in result.answers] for result in results]


@pytest.mark.parametrize("via", [["city"], ["person"], ["city", "person"]])
def test_via_restricts_inner_entities_and_keeps_scores(model, via):
    results = list(model.ask_many(QUERIES, via=via))
    assert list_scores(results) == list_scores(model.ask_many(QUERIES))
    assert results[0].path_constraint == PathConstraint(via, None)
    answers = [answer for result in results for answer in result.answers]
    inner_entities = [get_inner_entities(path) for answer in answers for path in answer.paths]
    assert all(inner_entities)
    assert {entity.rstrip("0123456789") for entities in inner_entities for entity in entities} == set(via)
    assert {(bool(answer.paths), answer.support) for answer in answers} == {
        (True, "paths"),
        (False, "no matching path"),
    }


def test_path_filter_checks_every_inner_entity_of_three_hop_path():
    inner_mask_N = np.array([False, True, True, False, False])
    steps_PH2 = np.array(
        [
            [(1, 1), (1, 2), (1, 4)],
            [(1, 3), (1, 2), (1, 4)],
            [(1, 1), (1, 3), (1, 4)],
            [(1, 1), (1, 4), (STOP, 4)],
            [(1, 4), (STOP, 4), (STOP, 4)],
        ]
    )
    via_filter = PathFilter(inner_mask_N, PathConstraint(["Gene"], None))
    degree_filter = PathFilter(inner_mask_N, PathConstraint([], 5))
    assert via_filter.is_allowed(steps_PH2).tolist() == [True, False, False, True, False]
    assert degree_filter.is_allowed(steps_PH2).tolist() == [True, False, False, True, True]


def test_via_keeps_stored_fact_of_known_answer(model):
    head, relation, tail = next(fact for fact in TRAIN if fact[1] == "lies_in")
    answer = model.ask(head, relation, known=True, via="person").answers[0]
    assert (answer.entity, [len(path.steps) for path in answer.paths]) == (tail, [1])


def test_max_degree_is_inclusive_and_exempts_both_ends(model):
    degrees = count_degrees(model)
    person, relation, country = TEST[4]
    [city] = [tail for head, name, tail in TRAIN if (head, name) == (person, "lives_in")]
    assert degrees[country] > degrees[city]
    for heads in (False, True):
        explanation = model.why(person, relation, country, heads=heads, max_degree=degrees[city])
        assert [city] in map(get_inner_entities, explanation.paths)
    explanation = model.why(person, relation, country, via="city", max_degree=degrees[city] - 1)
    unconstrained = model.why(person, relation, country)
    assert (explanation.status, explanation.paths) == ("no path", [])
    assert (explanation.rank, explanation.confidence) == (unconstrained.rank, unconstrained.confidence)


def test_ask_why_and_suggest_show_same_constrained_paths(model):
    suggestions = model.suggest("citizen_of", top=20, questions=200, via="person")
    unconstrained = model.suggest("citizen_of", top=20, questions=200)
    assert [(fact.head, fact.tail, fact.confidence) for fact in suggestions] == [
        (fact.head, fact.tail, fact.confidence) for fact in unconstrained
    ]
    for fact in suggestions[:3]:
        assert model.why(fact.head, fact.relation, fact.tail, via="person").paths == fact.paths
    answers = model.ask(*QUERIES[0], via="person", top=20).answers
    assert any(answer.paths for answer in answers)
    for answer in [answer for answer in answers if answer.paths][:3]:
        assert model.why(*QUERIES[0], answer.entity, via="person").paths == answer.paths


def test_via_finds_every_answer_with_path_whose_rule_holds(model, monkeypatch):
    """The first search is limited to one rule, so that the exhaustive search must find the paths."""
    monkeypatch.setattr(path_selection, "NUM_SEARCHED_RULES", 1)
    monkeypatch.setattr(path_selection, "CHECKED_BLOCK_SIZE", 1)
    monkeypatch.setattr(path_selection, "MAX_DISPLAYED_PATHS", 1)
    dataset = model.dataset
    steps_by_entity = defaultdict(list)
    for head, relation, tail in dataset.decode_facts(dataset.train):
        steps_by_entity[head].append(((relation, False), tail))
        steps_by_entity[tail].append(((relation, True), head))

    def find_rules(source, target, prefix=""):
        return {
            (first, second)
            for first, inner in steps_by_entity[source]
            for second, end in steps_by_entity[inner]
            if end == target and inner.startswith(prefix) and len({source, inner, end}) == 3
        }

    facts = [fact for fact in dataset.decode_facts(dataset.train) if fact[1] == "citizen_of"]
    holding_rules = set().union(*(find_rules(head, tail) for head, _, tail in facts))
    for result in model.ask_many(QUERIES, via="person", top=380):
        expected = {
            answer.entity
            for answer in result.answers
            if find_rules(result.entity, answer.entity, "person") & holding_rules
        }
        assert expected
        assert {answer.entity for answer in result.answers if answer.paths} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [({"via": "cty"}, 'Did you mean "city"'), ({"max_degree": 1}, "at least 2"), ({"max_degree": 2.5}, "an integer")],
)
def test_path_constraint_rejects_invalid_value(model, options, message):
    with pytest.raises(KgrlError, match=message):
        model.ask(*QUERIES[0], **options)
