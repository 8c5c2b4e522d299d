"""A number as it was written, and whether two such numbers are the same answer."""

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import numpy as np

ENOUGH_DIGITS = 6  # with so many significant digits, a decimal stands for a number such as 1/3
FLOAT32_DIGITS = 9  # enough to write any float32, so further digits are noise
FLOAT64_DIGITS = range(16, 18)  # as Python prints the result of a calculation, such as 0.1 + 0.2


class Ambiguous(Exception):
    """It cannot be told whether a reply is right. The message says why, and what to change."""


@dataclass(frozen=True)
class Number:
    value: Fraction
    decimal: Decimal | None = None  # its digits, unless it was written as a fraction
    is_percent: bool = False
    has_comma: bool = False  # as in 3,5, which may also be a list

    @property
    def places(self) -> int:
        """How many digits it has after the point."""
        return 0 if self.decimal is None else max(0, -int(self.decimal.as_tuple().exponent))

    @property
    def digits(self) -> int:
        """The significant digits of a decimal. Whole numbers and fractions are exact, and count as having none."""
        return len(self.decimal.as_tuple().digits) if self.decimal is not None and self.places else 0

    @property
    def is_endless(self) -> bool:
        """Whether its decimals never end, as those of 1/3, or go on for as long as a float has any."""
        denominator = self.value.denominator
        return pow(10, denominator.bit_length(), denominator) != 0 or self.digits >= min(FLOAT64_DIGITS)

    def as_share(self) -> "Number":
        """Turn 50% into 0.5."""
        return Number(self.value / 100, None if self.decimal is None else self.decimal.scaleb(-2))


def same_number(given: Number, wanted: Number) -> bool:
    """Whether a reply's number is the right one. Raises `Ambiguous` if that depends on what the task means."""
    if given.is_percent != wanted.is_percent:
        percentage, bare = (given, wanted) if given.is_percent else (wanted, given)
        if _are_equal(percentage.as_share(), bare):
            return True
        if given.is_percent and 0 < abs(wanted.value) < 1 and _are_equal(given, wanted):
            raise Ambiguous("the answer may be a share or a percentage. If it is a percentage, write it with %")
    if _are_equal(given, wanted):
        return True
    if any(short.digits > 1 and _is_rounding(short, long) for short, long in ((given, wanted), (wanted, given))):
        cure = "Say in the prompt how to round, or give a list of all the answers that count"
        raise Ambiguous(f"the two agree only after rounding. {cure}")
    return False


def _are_equal(first: Number, second: Number) -> bool:
    return first.value == second.value or _stands_for(first, second) or _stands_for(second, first)


def _stands_for(decimal: Number, other: Number) -> bool:
    """Whether `decimal` is as near to `other` as a float, or a long decimal, can be expected to come."""
    if decimal.digits >= ENOUGH_DIGITS and other.is_endless and _is_rounding(decimal, other):
        return True
    if decimal.digits <= FLOAT32_DIGITS or decimal.value.denominator == 1 or abs(decimal.value - other.value) >= 1:
        return False
    if abs(decimal.value) >= 2**53:  # no float has decimals there
        return False
    near, exact = float(decimal.value), float(other.value)
    if Decimal(repr(near)) != decimal.decimal:  # no program has printed it, so each digit is meant
        return False
    has_noise = decimal.digits in FLOAT64_DIGITS and math.isclose(near, exact, rel_tol=1e-12)
    return near == float(np.float32(exact)) or (has_noise and abs(near - exact) < 1e-6)


def _is_rounding(short: Number, long: Number) -> bool:
    """Whether `short` is `long`, rounded or cut off after the places that `short` has."""
    shifted, written = abs(long.value) * 10**short.places, abs(short.value) * 10**short.places
    return short.value * long.value > 0 and written in (math.floor(shifted), math.floor(shifted + Fraction(1, 2)))
