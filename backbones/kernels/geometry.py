"""What a network sees of a pair: spherical harmonics of its direction, a radial basis of its length."""

from dataclasses import dataclass
from math import comb, exp, pi, sqrt
from typing import Literal

import numpy as np

from backbones.kernels.formula import Block, Rows, clebsch_gordan


def envelope(
    inside: Block,  # max(1 - distance / cutoff, 0)
    power: int,
) -> Block:
    """The polynomial that falls from 1 to 0 at the cutoff, with two derivatives, factored to stay exact near it."""
    scaled, series = 1 - inside, comb(power + 1, 2)
    for k in reversed(range(power - 1)):
        series = series * scaled + comb(k + 2, 2)
    return inside * inside * inside * series


def solid_harmonics(rows: Rows, vector: Block, degree: int) -> list[Block]:
    """|r|^l Y_l(r) for l = 1 to `degree`, in e3nn's basis and component normalisation."""
    harmonics = [vector * sqrt(3)]
    for l in range(2, degree + 1):
        # On e3nn's polar axis only the middle component is non-zero, and it must equal sqrt(2 l + 1).
        norm = sqrt((2 * l + 1) / (2 * l - 1)) / float(clebsch_gordan(l - 1, 1, l)[l - 1, 1, l])
        harmonics.append(rows.couple(harmonics[-1], vector, l) * norm)
    return harmonics[:degree]


@dataclass(frozen=True)
class PairGeometry:
    """Vectors in units of the cutoff [pairs, 3] → harmonics [pairs, (degree + 1)²], radial basis [pairs, functions].

    The radial basis is envelope(u) sin(n π u) / u, for n = 1 to `functions`.
    """

    degree: int
    functions: int
    envelope_power: int

    def __call__(self, rows: Rows) -> None:
        length, inverse, harmonics = _polar(rows, self.degree)
        rows.add(0, rows.stack(harmonics))
        damping = envelope(rows.apply("relu", 1 - length), self.envelope_power) * inverse
        rows.add(1, _sines(rows, length, damping, self.functions))


@dataclass(frozen=True)
class CosineGeometry:
    """Like `PairGeometry`, but the harmonics carry the cutoff (1 + cos π u) / 2, and the radial basis has none.

    Bases: sin(n π u) / u; Gaussians of u, as wide as their spacing; or Gaussians of exp(-r), which need `cutoff` in Å.
    """

    degree: int
    functions: int
    basis: Literal["bessel", "gaussian", "exponential"]
    cutoff: float = 1.0

    def __call__(self, rows: Rows) -> None:
        length, inverse, harmonics = _polar(rows, self.degree)
        root = rows.apply("sin", rows.apply("relu", 1 - length) * (pi / 2))
        rows.add(0, rows.stack([component * (root * root) for component in harmonics]))
        if self.basis == "bessel":
            return rows.add(1, _sines(rows, length, inverse, self.functions))
        if self.basis == "gaussian":
            offsets = [length * max(self.functions - 1, 1) - n for n in range(self.functions)]
            exponent = -0.5
        else:
            decayed, end = rows.apply("exp", length * -self.cutoff), exp(-self.cutoff)
            offsets = [decayed - centre for centre in np.linspace(end, 1, self.functions).tolist()]
            exponent = -((2 * (1 - end) / self.functions) ** -2)
        stacked = rows.stack(offsets)
        rows.add(1, rows.apply("exp", stacked * stacked * exponent))


def _polar(rows: Rows, degree: int) -> tuple[Block, Block, list[Block]]:
    """The length of the vector in input 0, its inverse, and the components of its spherical harmonics."""
    vector = rows.read(0, (3,))
    squared = (vector * vector).sum(0)
    inverse = rows.apply("rsqrt", squared)
    length = squared * inverse
    harmonics = [component for block in solid_harmonics(rows, vector * inverse, degree) for component in block]
    return length, inverse, [length * 0 + 1, *harmonics]


def _sines(rows: Rows, length: Block, factor: Block, count: int) -> Block:
    """factor sin(n π u) for n = 1 to `count`, by sin((n + 1) x) = 2 cos(x) sin(n x) - sin((n - 1) x)."""
    twice_cosine = rows.apply("cos", length * pi) * 2
    waves = [0, rows.apply("sin", length * pi) * factor]
    while len(waves) <= count:
        waves.append(twice_cosine * waves[-1] - waves[-2])
    return rows.stack(waves[1:])
