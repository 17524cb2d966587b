"""Estimates the graph's completeness: the fraction of all true facts that it has.

The odds that a candidate is true are proportional to the number of missing facts. A change of completeness therefore
shifts every logit by the same amount.
"""

from typing import NamedTuple

import numpy as np
import scipy  # It imports its submodules on first use, and a query needs none.

ASSUMED_COMPLETENESS = 8 / 9
"""Without evidence, as many facts are assumed to be missing as were held out, but no more than this allows."""
MIN_ESTIMATED_COMPLETENESS = 0.7
"""A lower estimate means that no rule is near-certain, and is discarded."""
COMPLETENESS_BOUNDS = (1e-6, 1 - 1e-6)
TOP_FRACTIONS = (0.1, 0.5)
"""The bounds on the fraction of the held-out candidates that the near-certain candidates include."""
MIN_TOP_COUNT = 20
MARK_COMPLETENESS = 0.5
"""A mark stores its logit at this completeness, so that it means the same to the calibrator of a warm start."""
SHIFT_PRIOR_STD = 0.5
"""The prior standard deviation of the logits' shift. One mark moves them by at most its square, however surprising."""


class UnlabeledRatio(NamedTuple):
    value: float
    """The number of missing facts for each held-out fact."""
    is_estimated: bool


def estimate_unlabeled_ratio(is_held_out_C: np.ndarray, held_out_fraction: float) -> UnlabeledRatio:
    """Estimate the ratio from candidates in descending order of score, of which `is_held_out_C` marks the labeled ones.

    Near-certain candidates are all true, so those that were not held out are missing (Elkan and Noto 2008). They are
    taken to be the prefix whose ratio has the lowest upper confidence bound. The assumed ratio changes only as far as
    it must to come within one standard error of theirs. `held_out_fraction` is that of all known facts.
    """
    assumed_ratio = min(1, (1 / ASSUMED_COMPLETENESS - 1) / held_out_fraction)
    rank_H = np.flatnonzero(is_held_out_C)
    min_count, max_count = (max(MIN_TOP_COUNT, int(fraction * len(rank_H))) for fraction in TOP_FRACTIONS)
    held_out_K = np.arange(min_count, min(max_count, len(rank_H)) + 1)
    if not len(held_out_K):
        return UnlabeledRatio(assumed_ratio, False)
    ratio_K = (rank_H[held_out_K - 1] + 1 - held_out_K) / held_out_K
    error_K = np.sqrt((ratio_K + 1 / held_out_K) * (1 + ratio_K) / held_out_K)
    best = np.argmin(ratio_K + 2 * error_K)
    if 1 / (1 + ratio_K[best] * held_out_fraction) < MIN_ESTIMATED_COMPLETENESS:
        return UnlabeledRatio(assumed_ratio, False)
    return UnlabeledRatio(
        float(np.clip(assumed_ratio, ratio_K[best] - error_K[best], ratio_K[best] + error_K[best])), True
    )


def compute_logit_shift(old_completeness: float, new_completeness: float) -> float:
    """Return the change in every candidate's logit if `new_completeness` replaces `old_completeness`."""
    completeness_2 = np.clip([old_completeness, new_completeness], *COMPLETENESS_BOUNDS)
    old_logit, new_logit = np.log(completeness_2 / (1 - completeness_2))
    return float(old_logit - new_logit)


def refine_completeness(completeness: float, logit_M: np.ndarray, is_accepted_M: np.ndarray) -> float:
    """Return the most probable completeness, given the marks of facts with `logit_M` at `MARK_COMPLETENESS`."""
    logit_M = logit_M + compute_logit_shift(MARK_COMPLETENESS, completeness)
    shift_S = np.linspace(-10, 10, 1001)
    expit, logit = scipy.special.expit, scipy.special.logit
    gradient_S = [is_accepted_M.sum() - expit(logit_M + shift).sum() - shift / SHIFT_PRIOR_STD**2 for shift in shift_S]
    return float(expit(logit(completeness) - shift_S[np.abs(gradient_S).argmin()]))
