"""The division of a time limit by measured gains."""

from statistics import fmean

import pytest
from graphs import SMOKE_SETTINGS, make_dataset, make_synthetic_facts
from hypothesis import given
from hypothesis import strategies as st

from kgrl.budget import Budget
from kgrl.recipe import Recipe
from kgrl.trainers.interval_weights import MAX_PHASE_RATIO, compute_epoch_weights, compute_interval_weight
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.time_allocation import TimeAllocator


def make_cycle_history(mrrs):
    """Return the history of alternating phases of two epochs, of which the second is validated."""
    history = []
    for index, mrr in enumerate(mrrs):
        phase = "rl" if index % 2 else "seq2seq"
        history += [{"phase": phase}, {"phase": phase, "valid_mrr": mrr}]
    return history


@pytest.mark.parametrize(
    ("mrrs", "expected"),
    [
        ([0.1, 0.3, 0.4], 1),
        ([0.1, 0.2, 0.3, 0.4], 2),
        ([0.1, 0.4, 0.402, 0.404, 0.406], 0.5),
        ([0.1, 0.5, 0.49, 0.51, 0.49], 0.3),
    ],
)
def test_interval_weight_follows_recent_slope(mrrs, expected):
    assert compute_interval_weight([{"valid_mrr": mrr} for mrr in mrrs]) == pytest.approx(expected)


def test_interval_weight_is_one_without_validation_facts():
    assert compute_interval_weight([{"loss": 1.0}] * 6) == 1


@pytest.mark.parametrize(
    ("mrrs", "expected_rl_ratio"),
    [([0.25, 0.3], 1), ([0.25, 0.27, 0.26], 3), ([0.25, 0.23, 0.26], 1 / 3), ([0.25, 0.26, 0.27], 1)],
)
def test_epoch_weights_favor_the_phase_that_gained(mrrs, expected_rl_ratio):
    seq2seq_weight, rl_weight = compute_epoch_weights(make_cycle_history(mrrs), ["seq2seq", "rl"])
    assert rl_weight / seq2seq_weight == pytest.approx(expected_rl_ratio)


@pytest.mark.parametrize(("mrrs", "expected_rl_ratio"), [([0.25, 0.27, 0.26], 3), ([0.25, 0.23, 0.26], 1)])
def test_epoch_weights_do_not_shorten_protected_rl_phase(mrrs, expected_rl_ratio):
    seq2seq_weight, rl_weight = compute_epoch_weights(make_cycle_history(mrrs), ["seq2seq", "rl"], protects_rl=True)
    assert rl_weight / seq2seq_weight == pytest.approx(expected_rl_ratio)


@given(st.lists(st.floats(0, 1), max_size=8), st.lists(st.sampled_from(["seq2seq", "rl"]), min_size=1, max_size=24))
def test_epoch_weights_have_unit_mean_and_bounded_ratio(mrrs, phases):
    weights = compute_epoch_weights(make_cycle_history(mrrs), phases)
    assert fmean(weights) == pytest.approx(1)
    assert max(weights) <= MAX_PHASE_RATIO * min(weights) + 1e-9


@pytest.mark.parametrize("adaptive_time", [True, False])
def test_pipeline_allocates_by_measured_gains_unless_disabled(ray_runtime, monkeypatch, adaptive_time):
    calls = []

    def record_call(allocator, spec, weights, history):
        calls.append((spec.name, weights))
        return Budget()

    monkeypatch.setattr(TimeAllocator, "allocate_interval", record_call)
    recipe = Recipe.load().with_overrides(
        SMOKE_SETTINGS | {"adaptive_time": adaptive_time, "evidence_weight": 0, "epochs": 12}
    )

    Pipeline(make_dataset(make_synthetic_facts()[0])).run_stages(recipe, ["policy"])
    for name in ("kge", "policy"):
        weights = {weight for stage_name, weights in calls if stage_name == name for weight in weights}
        assert (weights != {1}) == adaptive_time
