"""Weighs a stage's remaining intervals by its measured gains in validation MRR. A weight of 1 is the recipe's time."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, linear_regression

import numpy as np

from kgrl.trainers.stage import History

SLOPE_INTERVAL_COUNT = 4
"""The gain is a slope over this many intervals, because two validations differ mostly by noise."""
REFERENCE_INTERVAL_GAIN = 0.004
"""The gain in MRR per interval that earns a weight of 1."""
INTERVAL_WEIGHT_BOUNDS = (0.3, 2.0)
"""The lower bound leaves time for the intervals with a low learning rate, which gain even after a plateau."""
REFERENCE_PHASE_ADVANTAGE = 0.02
"""A phase that gains this much more MRR than the other gets `MAX_PHASE_RATIO` times its time per epoch."""
MAX_PHASE_RATIO = 3.0


def compute_interval_weight(history: History) -> float:
    """Return a weight in proportion to the recent slope of "valid_mrr" in `history`, or 1 if that is too short."""
    mrrs = [metrics["valid_mrr"] for metrics in history if "valid_mrr" in metrics][-SLOPE_INTERVAL_COUNT:]
    if len(mrrs) < SLOPE_INTERVAL_COUNT:
        return 1.0
    slope = linear_regression(range(len(mrrs)), mrrs).slope
    return float(np.clip(slope / REFERENCE_INTERVAL_GAIN, *INTERVAL_WEIGHT_BOUNDS))


def compute_epoch_weights(history: History, phases: Sequence[str], protects_rl: bool = False) -> list[float]:
    """Return a weight for each of the remaining epochs, which have `phases`. Their mean is 1.

    A change in "valid_mrr" counts for the phase that ends with it. The first phase starts from random weights, and so
    has no comparable gain. With `protects_rl`, an RL epoch never gets less time than a seq2seq epoch.
    """
    gains_by_phase = defaultdict(list)
    for previous, current in pairwise(metrics for metrics in history if "valid_mrr" in metrics):
        gains_by_phase[current["phase"]].append(current["valid_mrr"] - previous["valid_mrr"])
    if not (gains_by_phase["rl"] and gains_by_phase["seq2seq"]):
        return [1.0] * len(phases)
    rl_advantage = fmean(gains_by_phase["rl"]) - fmean(gains_by_phase["seq2seq"])
    rl_ratio = MAX_PHASE_RATIO ** float(np.clip(rl_advantage / REFERENCE_PHASE_ADVANTAGE, 0 if protects_rl else -1, 1))
    weights = [rl_ratio if phase == "rl" else 1.0 for phase in phases]
    return [weight / fmean(weights) for weight in weights]
