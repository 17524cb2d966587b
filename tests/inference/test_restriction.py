"""`types`, `candidates` and `max_per_entity`, on the stored model."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import rankdata

import kgrl
from kgrl import KgrlError
from kgrl.inference import discovery, restriction, result_builder

MODEL_DIRECTORY = Path(__file__).parents[1] / "models" / "format-3"


@pytest.fixture(scope="module")
def model():
    model = kgrl.load(MODEL_DIRECTORY)
    ids = model.dataset.entities.ids
    return model.add(entities={"id": ids, "type": [id_.rstrip("0123456789") for id_ in ids]})


@pytest.fixture(scope="module")
def unproposed_people(model):
    """People whom no base model proposes for (person5, knows, ?)."""
    query = (
        np.array([model.dataset.entities.index("person5")]),
        np.array([2 * model.dataset.relations.index("knows") + 1]),
    )
    ((_, result),) = model.predictor.rank_queries(*query)
    ids = np.delete(model.dataset.entities.ids, result.scores.entity_C).tolist()
    people = [id_ for id_ in ids if id_.startswith("person") and id_ != "person5"][:12]
    confidences = model.confidence([("person5", "knows", person) for person in people])
    return [person for person, confidence in zip(people, confidences, strict=True) if confidence < 1][:6]


def test_ask_with_type_filters_answers_and_keeps_confidences(model):
    unrestricted = model.ask("person5", "knows", top=40).answers
    expected = [answer for answer in unrestricted if answer.entity.startswith("person")][1:6]
    candidates = [*(answer.entity for answer in expected), "city1"]
    assert model.ask("person5", "knows", types="person", candidates=candidates).answers == expected


@pytest.mark.parametrize("counts", [restriction.CANDIDATE_COUNTS, (48, 96), (48,)], ids=str)
def test_ask_confidence_is_independent_of_top_and_restriction(model, unproposed_people, monkeypatch, counts):
    """With fewer `counts`, some answers are proposed by no ranking."""
    monkeypatch.setattr(result_builder, "CANDIDATE_COUNTS", counts)
    expected = {answer.entity: answer.confidence for answer in model.ask("person5", "knows", top=380).answers}
    assert set(unproposed_people) <= set(expected)
    for options in ({"top": 200}, {"types": "person", "top": 200}, {"candidates": unproposed_people}):
        actual = {answer.entity: answer.confidence for answer in model.ask("person5", "knows", **options).answers}
        assert len(actual) == options.get("top", 6)
        assert actual == approx({entity: expected[entity] for entity in actual}, rel=1e-3)


def test_ask_scores_candidate_alone_if_no_ranking_proposes_it(model, unproposed_people, monkeypatch):
    monkeypatch.setattr(result_builder, "CANDIDATE_COUNTS", restriction.CANDIDATE_COUNTS[:1])
    answers = model.ask("person5", "knows", candidates=unproposed_people).answers
    assert len(answers) == 6
    assert {answer.entity for answer in answers} == set(unproposed_people)
    assert model.ask("person5", "knows", candidates=unproposed_people, top=2).answers == answers[:2]
    for answer in answers[:3]:
        (head_answer,) = model.ask(answer.entity, "knows", heads=True, candidates=["person5"]).answers
        expected = model.why("person5", "knows", answer.entity).confidence
        assert (answer.confidence + head_answer.confidence) / 2 == approx(expected, rel=1e-3)


def test_ask_fills_top_from_set_too_large_to_force(model, monkeypatch):
    monkeypatch.setattr(restriction, "MAX_FORCED_ENTITIES", 10)
    answers = model.ask("person5", "knows", types="city", top=50).answers
    assert len({answer.entity for answer in answers if answer.entity.startswith("city")}) == 50


def test_evaluate_ranks_tail_at_its_position_in_restricted_ask(model, unproposed_people):
    candidates = [*unproposed_people, model.ask("person5", "knows").answers[0].entity]
    order = [answer.entity for answer in model.ask("person5", "knows", candidates=candidates).answers]
    ranks = []
    for tail in order:
        facts = [("person5", "knows", tail), ("person6", "knows", "city1")]
        result = model.evaluate(facts, candidates=candidates)
        ranks.append(round(1 / result["tail"]["mrr"], 3))
    assert ranks == rankdata(ranks).tolist() == sorted(ranks)  # Tied answers share the mean of their positions.
    assert ranks[:2] == [1, 2]
    assert result["head"] == model.evaluate(facts[:1])["head"]
    assert result["restriction"] == {"end": "tail", "entities": 7, "omitted_facts": 1}


def test_suggest_restricts_either_end_and_keeps_confidences(model, caplog):
    people = ["person5", "person6"]
    for heads in (False, True):
        suggestions = model.suggest("knows", top=20, candidates=people, heads=heads)
        facts = [(fact.head, fact.relation, fact.tail) for fact in suggestions]
        assert len(set(facts)) == 20
        assert {fact[0 if heads else 2] for fact in facts} <= set(people)
        assert [fact.confidence for fact in suggestions] == approx(model.confidence(facts), abs=1e-4)
    assert not caplog.text
    assert len(model.suggest("lives_in", top=5, candidates=people)) == 5
    assert "Add --heads" in caplog.text


def test_suggest_restricts_few_shot_relation(model):
    suggestions = model.suggest("pays_tax_in", top=5, candidates=["country3"])
    facts = [(fact.head, fact.relation, fact.tail) for fact in suggestions]
    assert [fact[1:] for fact in facts] == [("pays_tax_in", "country3")] * 5
    assert [fact.confidence for fact in suggestions] == approx(model.confidence(facts), abs=1e-4)


def test_suggest_with_max_per_entity_spreads_and_fills_list(model):
    def count_entities(suggestions):
        return Counter(entity for fact in suggestions for entity in (fact.head, fact.tail))

    unlimited = model.suggest("citizen_of", top=20)
    spread = model.suggest("citizen_of", top=20, max_per_entity=1)
    assert max(count_entities(unlimited).values()) > 1
    assert len(count_entities(spread)) == 40
    assert spread[0].confidence == approx(unlimited[0].confidence, abs=1e-4)


def test_suggest_omits_types_that_relation_never_has(model):
    def list_end_types(model):
        suggestions = model.suggest("citizen_of", top=400, questions=16)
        return {(fact.head.rstrip("0123456789"), fact.tail.rstrip("0123456789")) for fact in suggestions}

    assert ("person", "city") in list_end_types(kgrl.load(MODEL_DIRECTORY))
    assert list_end_types(model) == {("person", "country")}


def test_suggest_with_max_per_entity_adds_no_implausible_tail():
    suggestions = kgrl.load(MODEL_DIRECTORY).suggest("citizen_of", top=25, max_per_entity=1)
    assert {fact.tail.rstrip("0123456789") for fact in suggestions} == {"country"}
    assert len(suggestions) == 20


@settings(max_examples=50)
@given(
    st.lists(st.tuples(st.integers(0, 6), st.just(1), st.integers(0, 6)), max_size=40),
    st.integers(1, 12),
    st.integers(1, 3),
)
def test_select_spread_matches_greedy_reference(rows, top, max_per_entity):
    counts = Counter()
    expected = []
    for index, (head, _, tail) in enumerate(rows):
        if max(counts[head], counts[tail]) < max_per_entity:
            counts.update({head, tail})
            expected.append(index)
    edges = np.array(rows, int).reshape(-1, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(discovery, "SPREAD_BLOCK_SIZE", 4)
        assert discovery.select_spread(edges, -np.arange(len(rows)), top, max_per_entity).tolist() == expected[:top]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"heads": True}, "--heads applies"),
        ({"max_per_entity": 0}, "at least 1"),
        ({"types": "cty"}, 'Did you mean "city"'),
        ({"types": "city", "candidates": ["person1"]}, "No candidate has the type city"),
    ],
)
def test_suggest_rejects_invalid_restriction(model, arguments, message):
    with pytest.raises(KgrlError, match=message):
        model.suggest(**arguments)


def test_first_row_with_type_name_is_header(model, tmp_path, caplog):
    (candidates := tmp_path / "candidates.txt").write_text("Country\ncountry3\n")
    assert [
        answer.entity for answer in model.ask("person5", "citizen_of", candidates=candidates, known=True).answers
    ] == ["country3"]
    (pairs := tmp_path / "pairs.csv").write_text("Who,Country,Note\nperson5,country3,x\n")
    (row,) = model.score(pairs, layout=kgrl.Layout(relation="citizen_of"))
    assert (row.head, row.error, row.extra) == ("person5", None, {"Note": "x"})
    assert not caplog.text
    with pytest.raises(KgrlError, match='No relation "treats"'):
        model.score(pairs, layout=kgrl.Layout(relation="treats"))


def test_commands_pass_restrictions_and_path_constraints(model, run_cli, tmp_path):
    model.save(directory := tmp_path / "model")
    (file := tmp_path / "list.txt").write_text("country3\ncity1\n")
    options = ["--type", "country", "--candidates", file]
    constraints = ["--via", "city", "--max-degree", 50]
    answers = json.loads(run_cli("ask", directory, "city2", "lies_in", *options, *constraints, "--json"))
    assert [answer["entity"] for answer in answers["answers"]] == ["country3"]
    explanation = json.loads(run_cli("why", directory, "city2", "lies_in", "country3", *constraints, "--json"))
    assert answers["path_constraint"] == explanation["path_constraint"] == {"via": ["city"], "max_degree": 50}
    output = tmp_path / "out.csv"
    run_cli(
        "suggest", directory, "--relation", "citizen_of", "--max-per-entity", 2, *options, *constraints, "-o", output
    )
    assert [tail for *_, tail in kgrl.data.read_facts(output)] == ["country3"] * 2
    assert "Each tail is ranked among 20 candidates" in run_cli("evaluate", directory, "--type", "country")


def test_evaluate_refuses_a_header_of_type_names(model, tmp_path):
    (pairs := tmp_path / "pairs.csv").write_text("Person,Acquaintance\nperson5,person70\n")
    with pytest.raises(KgrlError, match="looks like a header"):
        model.evaluate(pairs, layout=kgrl.Layout(relation="knows"))
