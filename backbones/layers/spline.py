"""Radial weights from a table of B-spline coefficients, looked up inside a kernel so that they are never stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb, factorial
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from backbones.kernels import Block, Formula, Rows
from backbones.layers.geometry import Geometry, one

DEGREE = 5  # four continuous derivatives, and a table small enough to stay in the cache
SUPPORT = DEGREE + 1  # rows of the table that one distance touches
TABLE_ROWS = tuple(f"table_row_{k}" for k in range(SUPPORT))  # the names of the indices that pick them


def _b_spline(k: int) -> list[float]:
    """The k-th of the uniform B-splines that overlap an interval, as a polynomial in the place t from 0 to 1 in it.

    B_k(t) = Σ_j≤d-k (-1)^j C(d + 1, j) (t + d - k - j)^d / d!, for the degree d. The constant comes first.
    """
    terms = [(-1) ** j * comb(SUPPORT, j) * Polynomial([DEGREE - k - j, 1]) ** DEGREE for j in range(SUPPORT - k)]
    polynomial: Any = sum(terms)
    return (polynomial.coef / factorial(DEGREE)).tolist()


@dataclass(frozen=True)
class SplineGeometry(Geometry):
    """The harmonics of `exact`. The basis is 1, B_1, ..., B_d, each times the envelope of `exact`.

    The input "place" [pairs, 2] holds the number of each pair's interval, and the count of intervals.
    """

    exact: Geometry

    def harmonics_factor(self, rows: Rows, inside: Block) -> Block:
        return self.exact.harmonics_factor(rows, inside)

    def basis_factor(self, inside: Block) -> Block:
        return self.exact.basis_factor(inside)

    def basis(self, rows: Rows, u: Block, inverse: Block, factor: Block) -> Block:
        interval, intervals = rows.read("place", (2,))
        t = u * intervals - interval
        values = [one(u) * factor]
        for k in range(1, SUPPORT):
            values.append(_polynomial(_b_spline(k), t) * factor)
        return rows.stack(values)


def _polynomial(coefficients: Sequence[float], t: Block) -> Block:
    """Σ_n coefficients_n t^n, by Horner's rule."""
    value: Block = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        value = t * value + coefficient
    return value


@dataclass(frozen=True)
class Tabulated:
    """`formula`, with its input "radial" looked up in the input "table": R = c_0 + Σ_k≥1 (c_k - c_0) B_k.

    That is Σ_k c_k B_k, since the B-splines sum to 1. Differences taken first spare the slope a cancellation that
    float32 would feel. The input "splines" is the basis of `SplineGeometry`.
    """

    formula: Formula

    def __call__(self, rows: Rows) -> None:
        self.formula(_LookupRows(rows))


class _LookupRows(Rows):
    """Passes everything on to `rows` but the reading of "radial"."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def read(self, name: str, shape: tuple[int, ...] = (), at: str | None = None, channelwise: bool = True) -> Block:
        if name != "radial":
            return self.rows.read(name, shape, at, channelwise)
        splines = self.rows.read("splines", (SUPPORT,), channelwise=False)
        first, *others = (self.rows.read("table", shape, at=index) for index in TABLE_ROWS)
        radial = first * splines[0]
        for row, spline in zip(others, splines[1:], strict=True):
            radial = radial + (row - first) * spline
        return radial

    def add(self, *arguments: Any, **options: Any) -> None:
        self.rows.add(*arguments, **options)

    def bilinear(self, coefficients: np.ndarray, left: Block, right: Block) -> Block:
        return self.rows.bilinear(coefficients, left, right)

    def apply(self, function: str, block: Block) -> Block:
        return self.rows.apply(function, block)

    def stack(self, blocks: Sequence[Block], axis: int = 0) -> Block:
        return self.rows.stack(blocks, axis)
