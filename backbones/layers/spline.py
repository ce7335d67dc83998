"""Radial weights from a table of B-spline coefficients, looked up inside a kernel so that they are never stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb, factorial
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from backbones.kernels.formula import Block, Formula, Rows
from backbones.layers.geometry import Geometry

DEGREE = 5  # four continuous derivatives, and a table small enough to stay in the cache
SUPPORT = DEGREE + 1  # rows of the table that one distance touches
TABLE_ROWS = tuple(f"table_row_{k}" for k in range(SUPPORT))  # the names of the indices that pick them


def _pieces() -> list[list[float]]:
    """The uniform B-splines that overlap an interval, as polynomials in the place t within it."""
    pieces: list[Any] = [
        sum((-1) ** j * comb(SUPPORT, j) * Polynomial([DEGREE - k - j, 1]) ** DEGREE for j in range(SUPPORT - k))
        for k in range(SUPPORT)
    ]
    return [(piece.coef / factorial(DEGREE)).tolist() for piece in pieces]


@dataclass(frozen=True)
class SplineGeometry(Geometry):
    """The harmonics of `exact`. The basis is 1, then the B-splines but the first, times `exact`'s envelope.

    The input "place" holds the number of each pair's interval and the count of intervals.
    """

    exact: Geometry

    def harmonics_factor(self, rows: Rows, inside: Block) -> Block:
        return self.exact.harmonics_factor(rows, inside)

    def basis_factor(self, inside: Block) -> Block:
        return self.exact.basis_factor(inside)

    def basis(self, rows: Rows, length: Block, inverse: Block, factor: Block) -> Block:
        interval, intervals = rows.read("place", (2,))
        t, values = length * intervals - interval, [(length * 0 + 1) * factor]
        for piece in _pieces()[1:]:
            value: Block = piece[-1]
            for coefficient in reversed(piece[:-1]):
                value = t * value + coefficient
            values.append(value * factor)
        return rows.stack(values)


@dataclass(frozen=True)
class Tabulated:
    """A formula over pairs whose input "radial" is looked up: from the inputs "table" and "splines"."""

    formula: Formula

    def __call__(self, rows: Rows) -> None:
        self.formula(_LookupRows(rows))


class _LookupRows(Rows):
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def read(self, name: str, shape: tuple[int, ...] = (), at: str | None = None, channelwise: bool = True) -> Block:
        if name != "radial":
            return self.rows.read(name, shape, at, channelwise)
        splines = self.rows.read("splines", (SUPPORT,), channelwise=False)
        first, *others = (self.rows.read("table", shape, at=index) for index in TABLE_ROWS)
        # The B-splines sum to 1. Differences taken first spare the slope a cancellation that float32 would feel.
        return sum(
            ((row - first) * spline for row, spline in zip(others, splines[1:], strict=True)), first * splines[0]
        )

    def add(self, *arguments: Any, **options: Any) -> None:
        self.rows.add(*arguments, **options)

    def bilinear(self, coefficients: np.ndarray, left: Block, right: Block) -> Block:
        return self.rows.bilinear(coefficients, left, right)

    def apply(self, function: str, block: Block) -> Block:
        return self.rows.apply(function, block)

    def stack(self, blocks: Sequence[Block], axis: int = 0) -> Block:
        return self.rows.stack(blocks, axis)
