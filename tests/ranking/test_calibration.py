import numpy as np
import pytest
from pytest import approx
from scipy.special import expit, logit

from kgrl.ranking.calibration import (
    CalibrationFeatures,
    Calibrator,
    compute_fit_weights,
    fit_calibrator,
    predict_confidence,
)
from kgrl.ranking.completeness import (
    MARK_COMPLETENESS,
    compute_logit_shift,
    estimate_unlabeled_ratio,
    refine_completeness,
)
from kgrl.ranking.sparse_scores import SparseScores


def make_features(score_QC, feature_QC):
    query_C, entity_C = np.indices(score_QC.shape).reshape(2, -1)
    scores = SparseScores(query_C, entity_C, score_QC.ravel())
    plausibility_C = np.full(score_QC.size, 9.0)
    return CalibrationFeatures.from_scores(
        scores, feature_QC.reshape(-1, 1), plausibility_C, np.ones(len(score_QC), int)
    )


def test_calibrator_recovers_probabilities_when_half_of_positives_are_unlabeled():
    rng = np.random.default_rng(0)
    score_QC = rng.normal(-3, 2, size=(4000, 8))
    probability_C = expit(score_QC.ravel())
    is_held_out_C = rng.random(score_QC.size) < probability_C / 2
    features = make_features(score_QC, score_QC / 2)
    calibrator = Calibrator(1, 2)
    fit_calibrator(calibrator, features, 1.0 * is_held_out_C, 1.0 * ~is_held_out_C - is_held_out_C)
    assert calibrator.is_fitted
    expected_C = probability_C / (2 - probability_C)  # Conditional on not being held out, since a user knows those.
    assert abs(predict_confidence(calibrator, features) - expected_C).mean() < 0.015


def test_calibrator_pairs_make_both_ends_agree():
    """Each end's score is the common feature plus noise of its own, and all three predict the label."""
    rng = np.random.default_rng(0)
    common_Q1, tail_Q1, head_Q1 = rng.normal(size=(3, 2000, 1))
    ends = tuple(make_features(4 * (common_Q1 + own_Q1), common_Q1) for own_Q1 in (tail_Q1, head_Q1))
    is_true_C = rng.random(2000) < expit(2 * common_Q1 + tail_Q1 + head_Q1).ravel()
    gaps = []
    for pairs in (None, ends):
        calibrator = Calibrator(1, 2)
        fit_calibrator(calibrator, ends[0], is_true_C, ~is_true_C, pairs)
        tail_C, head_C = (predict_confidence(calibrator, features) for features in ends)
        gaps.append(abs(tail_C - head_C).mean())
        assert tail_C[is_true_C].mean() > tail_C[~is_true_C].mean() + 0.25
    assert gaps[1] < gaps[0] / 2


def test_fit_weights_keep_every_positive_and_represent_dropped_negatives():
    rank_C = np.arange(240)
    positive_weight_C, negative_weight_C = (compute_fit_weights(rank_C, np.full(240, label)) for label in (True, False))
    assert positive_weight_C.all()
    assert np.count_nonzero(negative_weight_C) < 40
    assert negative_weight_C.sum() == approx(positive_weight_C.sum(), rel=0.03)


@pytest.mark.parametrize("ratio", [0, 0.5, 2.5])
def test_estimate_unlabeled_ratio_recovers_ratio_of_near_certain_candidates(ratio):
    precision_C = np.concatenate([np.ones(4000), np.linspace(1, 0, 8000)])
    is_held_out_C = np.random.default_rng(0).random(12_000) < precision_C / (1 + ratio)
    assert estimate_unlabeled_ratio(is_held_out_C, 0.1) == (approx(ratio, rel=0.15, abs=0.01), True)


@pytest.mark.parametrize("is_held_out_C", [np.arange(5000) % 20 == 0, np.ones(5, bool)], ids=["uncertain", "few"])
def test_estimate_unlabeled_ratio_assumes_ratio_without_evidence(is_held_out_C):
    assert estimate_unlabeled_ratio(is_held_out_C, 0.1) == (1, False)


@pytest.mark.parametrize("true_completeness", [0.6, 0.9, 0.99])
@pytest.mark.parametrize("fitted_completeness", [0.9, 0.99], ids=["first", "warm-start"])
def test_refine_completeness_converges_to_true_value(true_completeness, fitted_completeness):
    rng = np.random.default_rng(0)
    logit_M = rng.normal(size=3000)
    is_accepted_M = rng.random(3000) < expit(logit_M + compute_logit_shift(0.9, true_completeness))
    stored_logit_M = logit_M + compute_logit_shift(0.9, MARK_COMPLETENESS)
    refined = refine_completeness(fitted_completeness, stored_logit_M, is_accepted_M)
    assert logit(refined) == approx(logit(true_completeness), abs=0.2)


def test_refine_completeness_moves_little_for_one_rejection_and_far_for_many():
    def get_logit_shift(rejection_count):
        logit_M = np.full(rejection_count, logit(0.99) + compute_logit_shift(0.9, MARK_COMPLETENESS))
        return compute_logit_shift(0.9, refine_completeness(0.9, logit_M, np.zeros(rejection_count, bool)))

    assert -0.3 < get_logit_shift(1) < 0
    assert get_logit_shift(50) < -4
