"""Means over prompts, with 95% intervals. A prompt's samples are not independent, so each prompt counts once."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

FEWEST_THAT_DIFFER = 6  # fewer prompts could all favour one model by chance more often than 1 in 20


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # None from a single prompt


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that any of k replies passes, estimated without bias (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_of(values: Sequence[float]) -> Estimate:
    """With Student's interval."""
    mean, count = fmean(values), len(values)
    if count < 2:
        return Estimate(mean, None)
    margin = t_quantile(count - 1) * math.sqrt(variance(values) / count)
    return Estimate(mean, (mean - margin, mean + margin))


def share_of(values: Sequence[float]) -> Estimate:
    """For values from 0 to 1, where Student's interval is too short near either end, and empty if all agree.

    This is Wilson's, for as many trials as would give the mean the variance that it has.
    """
    mean, count = fmean(values), len(values)
    if count < 2:
        return Estimate(mean, None)
    spread = fmean((value - mean) ** 2 for value in values)
    trials = count * mean * (1 - mean) / spread if spread > 1e-12 else count
    weight = t_quantile(count - 1) ** 2 / trials
    centre, margin = mean + weight / 2, math.sqrt(weight * mean * (1 - mean) + weight**2 / 4)
    low, high = (centre - margin) / (1 + weight), (centre + margin) / (1 + weight)
    return Estimate(mean, (min(mean, max(0.0, low)), max(mean, min(1.0, high))))


def verdict(differences: Sequence[float]) -> str:
    """From each prompt's reward less the baseline's: "better", "worse", or "tie" where that is within noise."""
    if sum(map(bool, differences)) < FEWEST_THAT_DIFFER:
        return "tie"
    low, high = mean_of(differences).interval or (0, 0)
    return "better" if low > 0 else "worse" if high < 0 else "tie"


def t_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t, within 0.05%: its series in 1 / freedom (Abramowitz and Stegun, 26.7.5)."""
    if freedom <= 3:
        return (12.7062, 4.3027, 3.1824)[freedom - 1]
    z = NormalDist().inv_cdf(0.975)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
