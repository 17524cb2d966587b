import subprocess
import sys

import numpy as np
import pytest
from graphs import ENTITY_COUNT, fact_sets, make_graph, make_synthetic_facts
from hypothesis import given
from pytest import approx
from scipy import sparse

import kgrl
from kgrl.evaluation.calibration import compute_ece, evaluate_classification
from kgrl.evaluation.metrics import bootstrap_intervals
from kgrl.graph.distances import MAX_DISTANCE, compute_distances
from kgrl.report.markdown import render_markdown_table

TRAIN, TEST = make_synthetic_facts()


@pytest.fixture(scope="module")
def model(trained_model_directory):
    return kgrl.load(trained_model_directory)


@given(fact_sets)
def test_compute_distances_matches_scipy(facts):
    facts = facts[:8]
    adjacency = sparse.csr_matrix((np.ones(len(facts)), (facts[:, 0], facts[:, 2])), (ENTITY_COUNT, ENTITY_COUNT))
    expected = sparse.csgraph.shortest_path(adjacency, directed=False, unweighted=True).clip(max=MAX_DISTANCE + 1)
    sources, targets = np.indices(expected.shape).reshape(2, -1)
    assert compute_distances(make_graph(facts), sources, targets).tolist() == expected.ravel().tolist()


def test_bootstrap_intervals_match_standard_error_and_resample_facts():
    tail_ranks = np.tile([1.0, 100.0], 200)
    intervals = bootstrap_intervals(np.tile(tail_ranks, 2))
    assert intervals["tail"]["hits@1"] == approx([0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.008)
    assert intervals["both"] == intervals["tail"]


def test_bootstrap_intervals_accept_single_fact():
    intervals = bootstrap_intervals(np.array([2.0, 4.0]))
    assert (intervals["tail"]["mrr"], intervals["head"]["mrr"]) == ([0.5, 0.5], [0.25, 0.25])


def test_evaluate_classification_counts_ties_as_half_in_auc():
    assert evaluate_classification(np.array([0.2, 0.9]), np.array([0.1, 0.2, 0.5]))["auc"] == approx(4.5 / 6)
    assert evaluate_classification(np.zeros(2), np.zeros(2))["auc"] == 0.5


def test_model_import_defers_scipy_statistics_and_clustering():
    code = "import sys, kgrl.model; print({'scipy.stats', 'scipy.cluster'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_compute_ece_sums_weighted_gap_of_each_bin():
    result = compute_ece(np.array([0.9, 0.9, 0.1]), np.array([True, False, False]), np.array([1, 1, 2]))
    assert result["error"] == approx(0.5 * 0.4 + 0.5 * 0.1)
    assert [calibration_bin["right"] for calibration_bin in result["bins"]] == [0, 0.5]


def test_evaluate_classification_tunes_threshold_without_overfitting_noise():
    separable = evaluate_classification(np.full(10, 0.3), np.full(30, 0.1))
    assert (separable["auc"], separable["accuracy"], separable["accuracy_at_half"]) == (1, 1, 0.5)
    noise = [evaluate_classification(*np.random.default_rng(seed).random((2, 40))) for seed in range(100)]
    assert np.mean([[result["auc"], result["accuracy"]] for result in noise], axis=0) == approx([0.5, 0.5], abs=0.02)


def test_evaluate_breakdowns_sum_to_total(model):
    random_facts = [(f"person{i}", "knows", f"person{i + 150}") for i in range(30)]
    result = model.evaluate([*TEST, *random_facts, ("person0", "adores", "a stranger")])
    for breakdown in ("by_relation", "by_distance", "by_cluster"):
        sizes = [group["facts"] for group in result[breakdown]]
        mrrs = [group["both"]["mrr"] for group in result[breakdown]]
        assert sum(sizes) == result["facts"]
        assert np.average(mrrs, weights=sizes) == approx(result["both"]["mrr"])
    learned, random, unknown = result["by_relation"]
    assert [group["group"] for group in result["by_relation"]] == ["citizen_of", "knows", "(not in the graph)"]
    assert learned["intervals"]["tail"][0] > 0.9 > 0.3 > random["intervals"]["tail"][1] > unknown["tail"]["mrr"]
    assert 0.2 < result["cluster_coverage"] < 0.9


def test_evaluate_reports_path_coverage_classification_and_calibration(model):
    negatives = [(person, relation, f"country{(int(country[7:]) + 1) % 20}") for person, relation, country in TEST]
    result = model.evaluate(false_facts=[*negatives, TRAIN[0]])
    assert result["reached"]["tail"] == result["first_with_path"]["tail"] == 1
    assert result["paths_only"]["tail"] == result["tail"]
    assert list(result["alone"]) == ["walker", "embedding", "surveyor"]
    assert (result["false_facts"]["false"], result["false_facts"]["accuracy_at_half"]) == (50, approx(1, abs=0.05))
    assert result["calibration"]["questions"] == 300
    assert result["calibration"]["error"] < 0.25  # The calibrator saw only three facts of this relation.


def test_evaluate_reports_support_set_scorer_under_public_key(model):
    facts = [(person, "born_in", country) for person, _, country in TEST]
    assert "examples" in model.teach(facts[:4]).evaluate(facts[4:10])["alone"]


def test_render_markdown_table_escapes_markup():
    table = render_markdown_table(["relation"], [["a|b\n<b>*c*</b>\x1b"]])
    assert table.splitlines() == ["| relation |", "|---|", r"| a\|b \<b\>\*c\*\</b\>\\x1b |"]
