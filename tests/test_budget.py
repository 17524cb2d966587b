"""Tests of `Budget`, against a clock that the test advances."""

import math
import pickle
from types import SimpleNamespace

import pytest

from kgrl.budget import UNLIMITED, Budget


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr("kgrl.budget.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize(
    ("steps", "seconds", "expected_count"), [(4, None, 4), (0, 9, 0), (None, 7, 3), (2, 7, 2), (9, 7, 3), (9, -1, 1)]
)
def test_iterate_steps_stops_at_step_limit_or_before_deadline(clock, steps, seconds, expected_count):
    indices = []
    for index in Budget(steps, seconds).iterate_steps():
        indices.append(index)
        clock.now += 2
    assert indices == list(range(expected_count))


def test_derived_budgets_start_from_remaining_seconds(clock):
    budget = Budget(9, 10)
    clock.now += 2
    assert (budget.elapsed_seconds, budget.remaining_seconds, budget.overrun_seconds) == (2, 8, 0)
    derived = budget.take_fraction(0.5), budget.with_steps(None), budget.reserve_seconds(3), budget.extend_deadline(3)
    assert [(item.steps, item.remaining_seconds) for item in derived] == [(5, 4), (None, 8), (9, 5), (9, 11)]
    assert not budget.is_expired
    clock.now += 9
    assert (budget.is_expired, budget.remaining_seconds, budget.overrun_seconds) == (True, 0, 1)


def test_budgets_derived_from_unlimited_have_no_deadline():
    for budget in (UNLIMITED.take_fraction(0), UNLIMITED.reserve_seconds(1e9), pickle.loads(pickle.dumps(UNLIMITED))):
        assert (budget.steps, budget.has_deadline, budget.remaining_seconds) == (None, False, math.inf)


def test_pickled_budget_keeps_remaining_seconds_under_another_clock(clock):
    budget = Budget(3, 10)
    clock.now += 4
    payload = pickle.dumps(budget)
    clock.now = 5000
    restored = pickle.loads(payload)
    assert (restored.steps, restored.remaining_seconds) == (3, 6)
