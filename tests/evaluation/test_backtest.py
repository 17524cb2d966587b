import json
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import kgrl
from kgrl import KgrlError
from kgrl.data.dataset import NO_FACTS
from kgrl.evaluation.backtest import compute_list_metrics, suggest_with_baselines
from kgrl.evaluation.baselines import Baselines
from kgrl.graph.csr import Graph
from kgrl.graph.rules import PSEUDOCOUNT
from kgrl.graph.targets import TargetRelations
from kgrl.inference.discovery import SuggestionRequest
from kgrl.inference.filters import KnownFactFilter
from kgrl.model import Model

MODEL_DIRECTORY = Path(__file__).parents[1] / "models" / "format-3"
FACT_SETS = st.sets(st.tuples(st.integers(0, 7), st.integers(0, 1), st.integers(0, 7)), max_size=40).map(
    lambda facts: sorted({fact for fact in facts if fact[0] != fact[2]} | {(0, 0, 1)})
)


@pytest.fixture(scope="module")
def model():
    return kgrl.load(MODEL_DIRECTORY)


def test_compute_list_metrics_counts_unlisted_facts_as_missed():
    metrics = compute_list_metrics(np.isin(np.arange(1, 21), [1, 4, 20]), withheld_count=5)
    assert metrics["hits"] == {"10": 2, "100": 3, "1000": 3}
    assert metrics["precision"] == {"10": 0.2, "100": 0.03, "1000": 0.003}
    assert metrics["auprc"] == approx((1 / 1 + 2 / 4 + 3 / 20) / 5)
    assert metrics["recall"] == 0.6


@settings(max_examples=40)
@given(FACT_SETS)
def test_score_by_rules_matches_reference(facts):
    graph = Graph.from_facts(np.array(facts))
    edges = graph.get_all_edges().tolist()
    pairs_by_body = defaultdict(set)
    for source, relation, target in edges:
        pairs_by_body[relation,].add((source, target))
    for (source, first, middle), (other_middle, second, target) in product(edges, edges):
        if middle == other_middle and source != target:
            pairs_by_body[first, second].add((source, target))
    true_pairs = pairs_by_body.pop((1,))
    expected = Counter()
    for pairs in pairs_by_body.values():
        confidence = len(pairs & true_pairs) / (len(pairs) + PSEUDOCOUNT)
        expected.update(dict.fromkeys(pairs, -np.log(1 - confidence)))
    rows = zip(*Baselines(graph).score_by_rules(1, 10**6), strict=True)
    assert {(source, target): score for source, target, score in rows if source != target} == approx(dict(+expected))


@settings(max_examples=40)
@given(FACT_SETS, st.integers(1, 8))
def test_popularity_baseline_lists_novel_pairs_with_highest_degree_product(facts, top):
    fact_filter = KnownFactFilter(Graph.from_facts(np.array(facts)), np.arange(5), NO_FACTS, NO_FACTS)
    heads, tails = (Counter(fact[end] for fact in facts if fact[1] == 0) for end in (0, 2))
    scores = {(h, 0, t): heads[h] * tails[t] for h, t in product(heads, tails) if h != t and (h, 0, t) not in facts}
    listed = suggest_with_baselines(fact_filter, SuggestionRequest(np.array([0]), top))["popularity"]
    assert [scores[tuple(fact)] for fact in listed.tolist()] == sorted(scores.values(), reverse=True)[:top]


def test_backtest_scores_list_of_model_that_never_had_withheld_facts(model):
    test_facts = list(model.dataset.decode_facts(model.dataset.test))
    withheld = [fact for fact in test_facts if fact[1] == "citizen_of"]
    blind_model = Model(replace(model.bundle, dataset=replace(model.dataset, test=NO_FACTS)))
    suggestions = blind_model.suggest("citizen_of", top=1000)
    is_hit = np.array([(fact.head, fact.relation, fact.tail) in withheld for fact in suggestions])
    (backtest,) = model.evaluate(target="citizen_of")["backtest"]
    methods = backtest["methods"]
    assert (backtest["relation"], backtest["withheld"]) == ("citizen_of", len(withheld))
    assert methods["suggest"] == compute_list_metrics(is_hit, len(withheld))
    assert min(methods["suggest"]["auprc"], methods["rules"]["auprc"]) > 0.8 > 0.2 > methods["popularity"]["auprc"]
    with pytest.raises(KgrlError, match="no test split"):
        blind_model.evaluate(target="citizen_of")


def add_target(model, hold_out):
    recipe = model.recipe.with_overrides({"target_relations": ["citizen_of"], "hold_out": hold_out})
    return Model(replace(model.bundle, recipe=recipe))


def test_backtest_defaults_to_target_relations(model):
    (backtest,) = add_target(model, "facts").evaluate(backtest=True, questions=16)["backtest"]
    assert backtest["relation"] == "citizen_of"


def test_suggest_with_hold_out_lists_only_heads_without_target_fact(model, caplog):
    citizens = {
        head for head, relation, _ in model.dataset.decode_facts(model.dataset.train) if relation == "citizen_of"
    }
    assert citizens & {fact.head for fact in model.suggest("citizen_of", top=200)}
    targeted_model = add_target(model, "heads")
    suggestions = targeted_model.suggest(top=200)
    assert len(suggestions) == 200
    assert not citizens & {fact.head for fact in suggestions}
    index = model.dataset.entities.index
    relation = 2 * model.dataset.relations.index("citizen_of") + 1
    covers_query = targeted_model.predictor.targets.covers_query
    assert all(covers_query(model.graph, relation, index(fact.head), index(fact.tail)) for fact in suggestions)
    assert len(targeted_model.suggest("knows", top=5, questions=16)) == 5
    assert not caplog.text
    assert not targeted_model.suggest(candidates=[min(citizens)], heads=True)
    assert "--hold-out heads" in caplog.text


@pytest.mark.parametrize("hold_out", ["heads", "tails"])
def test_baselines_with_hold_out_list_only_entities_without_target_fact(hold_out):
    """Relation 0 joins the compounds 0 to 3 to the diseases 4 and 5. Relations 1 and 2 join them to gene 6."""
    facts = np.array([(0, 0, 4), (1, 0, 4), (1, 0, 5), *((index, 1, 6) for index in range(4)), (4, 2, 6), (5, 2, 6)])
    step = 1 if hold_out == "heads" else -1
    fact_filter = KnownFactFilter(Graph.from_facts(facts[:, ::step].copy()), np.arange(7), NO_FACTS, NO_FACTS)
    request = SuggestionRequest(np.array([0]), 10, targets=TargetRelations((0,), hold_out))
    for listed in suggest_with_baselines(fact_filter, request).values():
        assert sorted(listed[:, ::step].tolist()) == [[2, 0, 4], [2, 0, 5], [3, 0, 4], [3, 0, 5]]


def test_evaluate_rejects_backtest_without_facts_or_with_short_list(model):
    with pytest.raises(KgrlError, match='has the relation "knows"'):
        model.evaluate(target="knows")
    with pytest.raises(KgrlError, match="at least 1,000"):
        model.evaluate(backtest=True, top=10)


def test_evaluate_command_prints_backtest(run_cli, tmp_path):
    (file := tmp_path / "list.txt").write_text("".join(f"country{index}\n" for index in range(5)))
    arguments = ["evaluate", MODEL_DIRECTORY, "--candidates", file, "--questions", 16]
    result = json.loads(run_cli(*arguments, "--backtest", "--json"))
    (backtest,) = result["backtest"]
    assert (backtest["relation"], backtest["withheld"], backtest["asked"]) == (None, result["facts"], 16)
    markdown = run_cli(*arguments, "--target", "citizen_of", "--markdown")
    assert "| P@10 | P@100 | P@1,000 | AUPRC | recall |" in markdown
    assert "| rule counting |" in markdown
