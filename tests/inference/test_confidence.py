"""Confidences and evidence on generated worlds, in which the truth of every fact is known."""

import json
import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from graphs import LEARNING_SETTINGS
from pytest import approx

import kgrl
from kgrl import KgrlError

WORLDS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "worlds.py"))
TRUE_FACTS = WORLDS["generate_company_world"](130, np.random.default_rng(1))
SETTINGS = LEARNING_SETTINGS | {"max_hops": 3, "scorer_updates": 100, "epochs": 4, "epoch_updates": 15}
QUERIES = [(f"employee{team}_0", relation) for team in range(4) for relation in ("works_at", "uses", "reports_to")]


@cache
def train_model(missing_fraction):
    return kgrl.train(WORLDS["drop_facts"](TRUE_FACTS, missing_fraction, np.random.default_rng(0)), settings=SETTINGS)


@pytest.fixture(scope="module")
def model(ray_runtime):
    return train_model(0.05)


@pytest.fixture(scope="module")
def suggestions(model):
    return model.suggest(top=100, questions=2000)


def get_triple(fact):
    return fact.head, fact.relation, fact.tail


@pytest.mark.parametrize("missing_fraction", [0, 0.05, pytest.param(0.2, marks=pytest.mark.slow)])
def test_suggest_confidence_matches_true_precision(ray_runtime, missing_fraction):
    model = train_model(missing_fraction)
    suggestions = model.suggest(top=100, questions=2000)
    precision = np.mean([get_triple(fact) in TRUE_FACTS for fact in suggestions])
    assert np.mean([fact.confidence for fact in suggestions]) == approx(precision, abs=0.15)
    assert suggestions.completeness.source == "graph"
    assert 1 - suggestions.completeness.value == approx(missing_fraction, rel=0.5, abs=0.01)


def test_confidence_is_equal_in_why_suggest_and_confidence_and_close_in_ask(model, suggestions):
    facts = [get_triple(fact) for fact in suggestions[::10]]
    expected = [fact.confidence for fact in suggestions[::10]]
    assert model.confidence(facts) == approx(expected, abs=1e-4)
    for heads in (False, True):
        assert [model.why(*fact, heads=heads).confidence for fact in facts] == approx(expected, abs=1e-4)
        gaps = []
        for (head, relation, tail), confidence in zip(facts, expected, strict=True):
            source, target = (tail, head) if heads else (head, tail)
            answers = model.ask(source, relation, heads=heads).answers
            gaps += [abs(answer.confidence - confidence) for answer in answers if answer.entity == target]
        assert np.mean(gaps) < 0.08


def test_ask_top_only_appends_answers(model):
    short, medium, long = (model.ask("employee0_0", "uses", top=top).answers for top in (3, 200, 600))
    assert (short, medium) == (long[:3], long[:200])
    assert len({answer.entity for answer in long}) == 600
    assert [answer.score for answer in long] == sorted((answer.score for answer in long), reverse=True)


def test_confidence_is_nan_for_fact_that_cannot_be_queried(model):
    facts = [("employee0_0", "uses", "Atlantis"), ("Atlantis", "uses", "tool0"), ("employee0_0", "owns", "tool0")]
    assert np.isnan(model.confidence(facts)).all()


def test_reranker_learns_missing_reverse_of_symmetric_fact(model):
    stored = set(model.dataset.decode_facts(model.dataset.train))
    facts = [fact[::-1] for fact in sorted(stored) if fact[1] == "shares_office_with" and fact[::-1] not in stored]
    assert model.predictor.promoting_relation_R is None
    results = model.ask_many([fact[:2] for fact in facts], top=2)
    found = [
        fact[2] in [answer.entity for answer in result.answers] for fact, result in zip(facts, results, strict=True)
    ]
    assert np.mean(found) > 0.9
    assert np.mean(model.confidence(facts)) > 0.8


def test_with_completeness_scales_confidence_and_persists(model, suggestions, run_cli, tmp_path):
    fact = get_triple(suggestions[50])
    low, high = (model.with_completeness(value).confidence([fact])[0] for value in (1, 0.5))
    assert low < 0.2 < suggestions[50].confidence < high
    model.with_completeness(0.5).save(tmp_path / "model")
    assert "50% complete (as given)" in run_cli("why", tmp_path / "model", *fact)
    result = json.loads(run_cli("why", tmp_path / "model", *fact, "--heads", "--completeness", 1, "--json"))
    assert (result["confidence"], result["heads"]) == (approx(low, abs=1e-4), True)
    assert kgrl.load(tmp_path / "model").with_completeness(None).completeness == model.completeness
    with pytest.raises(KgrlError, match="--completeness must be above 0 and at most 1"):
        model.with_completeness(90)


def test_rejections_raise_completeness_and_lower_other_confidences(model, suggestions, tmp_path):
    rows = [",".join([*get_triple(fact), "reject"]) for fact in suggestions[:30]]
    (tmp_path / "marks.csv").write_text("\n".join(["head,relation,tail,kgrl_mark", *rows]))
    reviewed = model.add(tmp_path / "marks.csv")
    assert reviewed.completeness.source == "marks"
    assert reviewed.completeness.value > 0.99 > model.completeness.value
    assert reviewed.confidence([get_triple(suggestions[99])])[0] < 0.5


@pytest.mark.parametrize("heads", [False, True])
def test_ask_and_why_show_same_paths_and_only_rules_that_hold(model, heads):
    origins = set()
    has_unsupported_path = False
    for result in model.ask_many(QUERIES[:6], heads=heads, top=6):
        for answer in result.answers:
            fact = result.entity, result.relation, answer.entity
            explanation = model.why(*(fact[::-1] if heads else fact), heads=heads)
            assert explanation.paths == answer.paths
            assert all(0 < path.right <= path.cases for path in answer.paths)
            origins |= {path.found_by for path in answer.paths}
            if explanation.unsupported_path:
                assert (explanation.unsupported_path.right, answer.paths) == (0, [])
                has_unsupported_path = True
    assert origins <= {"policy", "search"}
    assert has_unsupported_path if heads else "policy" in origins


def test_rule_statistics_count_whole_graph(model):
    """The rule's body also connects the employees who have no `reviews` fact."""
    stored = set(model.dataset.decode_facts(model.dataset.train))
    pairs = sorted((tail, head) for head, relation, tail in stored if relation == "reports_to")
    unreviewed = [pair for pair in pairs if (pair[0], "reviews", pair[1]) not in stored]
    paths = model.why(unreviewed[0][0], "reviews", unreviewed[0][1]).paths
    [path] = [path for path in paths if len(path.steps) == 1]
    assert (path.right, path.cases, path.estimated) == (len(pairs) - len(unreviewed), len(pairs), False)
