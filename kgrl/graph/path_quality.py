"""Scores a path as evidence, from its rule's statistics. A good path, whose rule beats the base rate, scores over 1."""

import numpy as np

from kgrl.graph.csr import STOP
from kgrl.graph.rules import RuleStatistics

LENGTH_DISCOUNT = 0.7
"""Per edge. Rule statistics are sampled and short paths are easier to verify, so a long path must be clearly better."""


def score_paths(statistics: RuleStatistics, base_rate: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return each path's length-discounted rule confidence, plus 1 if the rule beats `base_rate`.

    A support of 1 may be noise, and does not count. Nothing beats a base rate of 1, so a rule with no errors counts.
    """
    support, groundings = statistics
    is_above_base_rate = (support > 1) & ((support > base_rate * groundings) | (support == groundings))
    score = statistics.confidence * LENGTH_DISCOUNT ** count_hops(steps)
    return np.where(is_above_base_rate, score + 1, score)


def count_hops(steps_PH2: np.ndarray) -> np.ndarray:
    return sum(steps_PH2[:, :, 0].T != STOP, np.zeros(len(steps_PH2), int))  # Faster than a sum along short rows.
