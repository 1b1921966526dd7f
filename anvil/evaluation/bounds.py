"""A lower confidence bound on precision or recall that is valid for any number of groups.

This is a betting test. To test that a rate is at most `p`, bet on each group's `hits - p * trials`. Under
that hypothesis the wealth is a supermartingale, so by Markov's inequality it grows 20-fold with probability
at most 1/20. Groups must be independent, and none larger than the largest observed. Findings within a group
may be arbitrarily dependent.
"""

from bisect import bisect_left
from math import log, sqrt

import numpy as np

from anvil.evaluation.statistics import CONFIDENCE_LEVEL, FloatArray

_STAKE_MULTIPLES = np.array([0.6, 1.2, 2.4])
"""Multiples of the base stake. The wealth is split equally among them, so the data selects none."""
_MAX_LOSS_FRACTION = 0.95
"""The maximum fraction of its wealth that a bet may lose on the largest group."""
_LOG_WEALTH_THRESHOLD = -log(1 - CONFIDENCE_LEVEL)
_MAX_GROUP_COUNT = 1_000_000


def _is_rate_above(hits: FloatArray, trials: FloatArray, p: float, copies: float = 1.0) -> bool:
    """Return whether these groups, replicated `copies` times, show that the rate exceeds `p`."""
    # A group's variance lies between a quarter of its size and a quarter of that squared.
    base_stake = sqrt(8 * _LOG_WEALTH_THRESHOLD / (copies * (trials**1.5).sum()))
    stakes = np.minimum(base_stake * _STAKE_MULTIPLES, _MAX_LOSS_FRACTION / (p * trials.max()))
    log_wealth = copies * np.log1p(np.outer(stakes, hits - p * trials)).sum(axis=1)
    return bool(np.logaddexp.reduce(log_wealth) - log(len(stakes)) >= _LOG_WEALTH_THRESHOLD)


def compute_lower_bound(hits: FloatArray, trials: FloatArray) -> float:
    """Return a 95% lower confidence bound on the rate. Each array entry is one group."""
    low, high = 0.0, 1.0
    while hits.any() and high - low > 1e-3:
        p = (low + high) / 2
        low, high = (p, high) if _is_rate_above(hits, trials, p) else (low, p)
    return low


def estimate_groups_for_bound(hits: FloatArray, trials: FloatArray, p: float) -> int | None:
    """Estimate how many similar groups would raise the bound to `p`. Return None if over a million."""
    if p <= 0 or not hits.any():
        return None
    sizes = range(1, _MAX_GROUP_COUNT)
    first = bisect_left(sizes, True, key=lambda groups: _is_rate_above(hits, trials, p, groups / len(hits)))
    return sizes[first] if first < len(sizes) else None
