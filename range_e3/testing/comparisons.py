"""Comparisons that say what differs, and that never pass on zeros or on NaN."""

import numpy as np
from numpy.typing import ArrayLike

EXACT = 1e-10  # what rounding in float64 may cost
MARGIN = 100  # values must be this many times larger than the error that a comparison allows


class Violation(AssertionError):
    """The model breaks a law. An exemption can excuse this, but neither of the other failures."""


class NothingToCompare(AssertionError):
    """The expected values are so small that a result of zero would pass."""


class NotFinite(AssertionError):
    """A result is infinite or NaN."""


def assert_close(
    found: ArrayLike, expected: ArrayLike, tolerance: float = EXACT, what: str = "values", floor: float = 1.0
) -> None:
    """max |found - expected| ≤ tolerance · max(floor, max |expected|). `what` names the quantity in a failure."""
    __tracebackhide__ = True
    assert_finite(found, what)
    assert_finite(expected, what)
    size = np.abs(expected).max()
    allowed = tolerance * max(floor, size)
    if size <= MARGIN * allowed:
        raise NothingToCompare(
            f"{what}: at most {size:.3g}, which is too close to zero to test anything. Is a part of the model idle?"
        )
    error = np.abs(np.subtract(found, expected)).max()
    if error > allowed:
        raise Violation(f"{what}: off by {error:.3g}, where {allowed:.3g} is allowed for values up to {size:.3g}.")


def assert_vanishes(found: ArrayLike, limit: float = EXACT, what: str = "values") -> None:
    """max |found| ≤ limit, for a quantity that a law makes zero. `what` names it in a failure."""
    __tracebackhide__ = True
    assert_finite(found, what)
    size = np.abs(found).max()
    if size > limit:
        raise Violation(f"{what}: {size:.3g} in place of zero, where {limit:.3g} is allowed.")


def assert_finite(found: ArrayLike, what: str) -> None:
    """`what` names the quantity in a failure."""
    __tracebackhide__ = True
    if not np.isfinite(found).all():
        raise NotFinite(f"{what}: not finite.")
