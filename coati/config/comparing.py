"""Compare a measured number with one that the user has set, so that the rounding of floats does not decide."""

import math


def is_about(value: float, other: float) -> bool:
    """Whether they differ by rounding alone, as 0.7 does from 0.7 in fp32, or 0.7 + 0.2 + 0.1 from 1."""
    return math.isclose(value, other, rel_tol=2**-23, abs_tol=1e-12)


def reaches(value: float, least: float) -> bool:
    return value >= least or is_about(value, least)
