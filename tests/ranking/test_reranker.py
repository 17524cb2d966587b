import numpy as np
import pytest
from graphs import LEARNING_SETTINGS, SMOKE_SETTINGS, make_dataset, make_synthetic_facts
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import kgrl
from kgrl.base_models.registry import build_feature_schema
from kgrl.graph.cardinality import MIN_PROBABILITY, CardinalityStatistics
from kgrl.graph.csr import Graph
from kgrl.graph.splits import ValidationSplits
from kgrl.ranking.mlp import RankingExamples, predict_scores
from kgrl.ranking.plausibility import fit_plausibility
from kgrl.ranking.reranker import fit_reranker
from kgrl.recipe import Recipe
from kgrl.trainers.auto_config import resolve_auto_options

TRAIN, TEST = make_synthetic_facts()
CANDIDATE_COUNT = 20
FEATURE_SCHEMA = build_feature_schema()
BASE_MODELS = FEATURE_SCHEMA.base_models
FEATURE_COLUMNS = FEATURE_SCHEMA.columns
FEATURE_COUNT = len(FEATURE_COLUMNS)


def make_examples(query_count, signals, seed=0):
    """Return Gaussian noise features, with `signals[name]` added to the column `name` of each answer."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(query_count, CANDIDATE_COUNT, FEATURE_COUNT))
    answers = rng.integers(CANDIDATE_COUNT, size=query_count)
    for name, signal in signals.items():
        features[np.arange(query_count), answers, FEATURE_COLUMNS.index(name)] += signal
    rows = features.reshape(-1, FEATURE_COUNT).astype(np.float32)
    offsets = np.arange(query_count + 1) * CANDIDATE_COUNT
    return RankingExamples(rows, offsets, answers, np.ones(query_count, int), np.arange(query_count))


def compute_mrr(examples, scores):
    scores = scores.reshape(-1, CANDIDATE_COUNT)
    return np.mean(1 / (scores >= scores[np.arange(len(scores)), examples.answer_Q, None]).sum(1))


def evaluate_reranker(query_count, signals, seed=0):
    """Return the test MRR of a reranker fitted on `query_count` examples, and that of the best base model."""
    reranker = fit_reranker(make_examples(query_count, signals, seed), FEATURE_SCHEMA, 3, seed)
    test_examples = make_examples(2000, signals, seed=99)
    features = test_examples.features_CF
    base_mrrs = [compute_mrr(test_examples, features[:, FEATURE_COLUMNS.index(name)]) for name in BASE_MODELS]
    return compute_mrr(test_examples, predict_scores(reranker, features, np.ones(len(features), int))), max(base_mrrs)


def test_reranker_combines_weak_features():
    signals = dict.fromkeys(["policy", "kge", "rules_best", "constant_rules_best"], 1)
    reranker_mrr, base_mrr = evaluate_reranker(600, signals)
    assert reranker_mrr > base_mrr + 0.25


@pytest.mark.parametrize("query_count", [10, 30, 60, 200])
@pytest.mark.parametrize("seed", range(2))
def test_reranker_with_few_examples_is_no_worse_than_best_base_model(query_count, seed):
    reranker_mrr, base_mrr = evaluate_reranker(query_count, {"kge": 2.5, "policy": 0.3}, seed)
    assert reranker_mrr >= base_mrr - 0.01


def test_reranker_without_residual_follows_policy_where_base_model_is_undecided():
    reranker = fit_reranker(make_examples(20, {"gnn": 5, "policy": 1}), FEATURE_SCHEMA, 3, 0)
    features = np.zeros((2, FEATURE_COUNT), np.float32)
    features[:, [FEATURE_COLUMNS.index("gnn"), FEATURE_COLUMNS.index("policy")]] = [[-2, -20], [-3, 0]]
    assert BASE_MODELS[reranker.base_model_index] == "gnn"
    assert predict_scores(reranker, features, np.ones(2, int)).argmax() == 1


def test_fitted_mlps_report_losses_and_out_of_fold_mrr():
    signals = dict.fromkeys(["policy", "kge", "rules_best", "constant_rules_best"], 1)
    examples = make_examples(600, signals)
    reranker = fit_reranker(examples, FEATURE_SCHEMA, 3, 0)
    plausibility = fit_plausibility(examples, FEATURE_SCHEMA, 3, 0)
    for network in (reranker, plausibility):
        assert len(network.interval_losses) == 10
        assert network.interval_losses[-1] < 0.9 * network.interval_losses[0]
    test_examples = make_examples(2000, signals, seed=99)
    score_C = predict_scores(reranker, test_examples.features_CF, np.ones(2000 * CANDIDATE_COUNT, int))
    assert reranker.out_of_fold_mrr == approx(compute_mrr(test_examples, score_C), abs=0.06)


def test_reranker_never_selects_absent_base_model():
    examples = make_examples(20, {"policy": -2})
    examples.features_CF[:, 1 : len(BASE_MODELS)] = 0
    assert fit_reranker(examples, FEATURE_SCHEMA, 3, 0).base_model_index == 0


def test_confidence_is_high_for_rule_and_low_for_random_or_complete_queries(trained_model_directory):
    model = kgrl.load(trained_model_directory)

    def predict_top1_confidences(queries):
        return [result.answers[0].confidence for result in model.ask_many(queries)]

    assert not model.ask("person0", "knows").calibrated  # Only 18 facts are held out for calibration.
    assert np.median(predict_top1_confidences(fact[:2] for fact in TEST)) > 0.8
    for queries in (
        [(f"person{i}", "visited") for i in range(50)],
        [(f"person{i}", "citizen_of") for i in range(50, 100)],
        [(f"country{i}", "citizen_of") for i in range(20)],
    ):
        assert np.mean(predict_top1_confidences(queries)) < 0.15


@pytest.mark.slow
def test_calibrator_gives_low_confidence_when_all_answers_known(ray_runtime):
    """During calibration each region has held-out towns. In the final graph none is missing."""
    rng = np.random.default_rng(0)
    facts = [(f"region{i % 6}", "contains", f"town{i}") for i in range(1200)]
    facts += [
        (f"town{i}", "road", f"town{(i + 6 * rng.integers(1, 200)) % 1200}") for i in range(1200) for _ in range(3)
    ]
    model = kgrl.train(facts, settings=LEARNING_SETTINGS)
    assert max(model.ask(f"region{i}", "contains").answers[0].confidence for i in range(6)) < 0.5
    extended_model = model.add([("newtown", "road", f"town{i}") for i in (0, 6, 12)])
    assert extended_model.ask("newtown", "contains", heads=True).answers[0].confidence > 0.5


def test_cardinality_statistics_predict_additional_and_first_targets():
    facts = [(i, 0, 10) for i in range(4)] + [(0, 0, 11), (0, 1, 12), (4, 1, 12)]
    graph = Graph.from_facts(np.array(facts, np.int32))
    entity = np.array([1, 0, 4, 10])
    relation = np.ones(4, int)
    cardinality = CardinalityStatistics.from_graph(graph)
    probability = cardinality.predict_probability(graph, entity, relation, graph.count_targets(entity, relation))
    assert probability == approx([1.5 / 5, 0.5 / 2, 1 / 2, MIN_PROBABILITY])


def test_model_confidence_is_1_for_known_fact_and_follows_layout(trained_model_directory):
    model = kgrl.load(trained_model_directory)
    facts = [TRAIN[0], TEST[0]]
    assert model.confidence(facts)[0] == 1
    reversed_facts = [fact[::-1] for fact in facts]
    assert model.confidence(reversed_facts, layout=kgrl.Layout(columns="3,2,1")) == model.confidence(facts)


def test_unforced_scores_match_search_without_forced_targets(trained_model_directory, monkeypatch):
    monkeypatch.setattr("kgrl.ranking.beam_search.TERMINAL_BEAM_FACTOR", 1)
    generator = kgrl.load(trained_model_directory).predictor.candidate_generator
    source = np.arange(60)
    relation = np.full(60, 2)
    forced_result = generator.generate_candidates(source, relation).search_result
    expected = generator.search.search_paths(source, relation).scores
    unforced = generator.search.get_unforced_scores(forced_result)
    assert len(forced_result.scores.keys) > len(expected.keys)
    assert np.array_equal(unforced.keys, expected.keys)
    assert unforced.score_C == approx(expected.score_C, abs=1e-5)


def test_ask_reports_embedding_support_for_answer_beyond_max_hops(ray_runtime):
    """All speakers have the same language, which is more than one hop from person0."""
    language_facts = [(f"person{i}", "speaks", "Esperanto") for i in range(20, 300)]
    overrides = SMOKE_SETTINGS | {"max_hops": 1, "scorer_updates": 100}
    model = kgrl.train(make_dataset(TRAIN + language_facts), settings=overrides)
    answer = model.ask("person0", "speaks").answers[0]
    assert (answer.entity, answer.support, answer.paths) == ("Esperanto", "embedding", [])


def test_model_without_reranking_keeps_policy_ranking(ray_runtime, synthetic_dataset_directory):
    model = kgrl.train(synthetic_dataset_directory, settings=LEARNING_SETTINGS | {"judge": False})
    metrics = model.evaluate()
    assert metrics["alone"] == {"walker": {side: metrics[side] for side in ("tail", "head", "both")}}
    assert set(model.bundle.components) == {
        "policy",
        "policy_encodings",
        "rules",
        "cardinality",
        "edge_masking",
        "untrained",
        "reranker",
        "plausibility",
        "calibration",
    }


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2), st.integers(0, 9)), unique=True))
def test_validation_splits_are_disjoint_in_facts_and_entity_pairs(facts):
    facts = np.array(sorted(facts, key=lambda fact: sorted(fact[::2])), np.int32).reshape(-1, 3)
    splits = ValidationSplits.from_facts(facts)
    assert np.array_equal(np.concatenate(splits), facts)
    pairs = [{frozenset(fact[::2]) for fact in split.tolist()} for split in splits]
    assert sum(map(len, pairs)) == len(set().union(*pairs))


@pytest.mark.parametrize(("distance", "expected_hops"), [(1, 3), (4, 4), (5, 5), (9, 3)])
def test_auto_max_hops_follows_distance_of_held_out_answers(distance, expected_hops):
    chain = Graph.from_facts(np.array([(i, 0, i + 1) for i in range(200)], np.int32))
    held_out = np.array([(i, 0, i + (distance if i % 2 else 2)) for i in range(150)], np.int32)
    assert resolve_auto_options(Recipe.load(), chain, held_out).max_hops == expected_hops
    assert resolve_auto_options(Recipe.load().with_overrides({"max_hops": 2}), chain, held_out).max_hops == 2


def test_auto_options_reduce_beam_width_for_hubs_and_subgraph_size_for_dense_graphs():
    chain, star, clique = (
        resolve_auto_options(Recipe.load(), Graph.from_facts(np.array(facts, np.int32)), np.zeros((0, 3), np.int32))
        for facts in (
            [(i, 0, i + 1) for i in range(200)],
            [(0, 0, i) for i in range(1, 5000)],
            [(i, 0, j) for i in range(150) for j in range(150)],
        )
    )
    assert (chain.beam_width, star.beam_width) == (64, 24)
    assert (chain.vicinity_size, clique.vicinity_size) == (192, 32)
