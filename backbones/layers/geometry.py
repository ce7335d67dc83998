"""What a network sees of a pair: spherical harmonics of its direction, and a radial basis of its length."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import comb, exp, pi, sqrt
from typing import Literal

import numpy as np

from backbones.kernels.formula import Block, Rows
from backbones.layers.coupling import clebsch_gordan, couple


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
        harmonics.append(couple(rows, harmonics[-1], vector, l) * norm)
    return harmonics[:degree]


@dataclass(frozen=True)
class Geometry(ABC):
    """From "vectors" [pairs, 3] in cutoffs to "harmonics" [pairs, (degree + 1)²] and "basis" [pairs, functions].

    One of the two carries the factor that falls to zero at the cutoff.
    """

    degree: int
    functions: int

    def __call__(self, rows: Rows) -> None:
        vector = rows.read("vectors", (3,))
        squared = (vector * vector).sum(0)
        inverse = rows.apply("rsqrt", squared)
        length = squared * inverse
        inside = rows.apply("relu", 1 - length)
        harmonics = [component for block in solid_harmonics(rows, vector * inverse, self.degree) for component in block]
        factor = self.harmonics_factor(rows, inside)
        rows.add("harmonics", rows.stack([component * factor for component in (length * 0 + 1, *harmonics)]))
        rows.add("basis", self.basis(rows, length, inverse, self.basis_factor(inside)))

    def harmonics_factor(self, rows: Rows, inside: Block) -> Block:
        return 1

    def basis_factor(self, inside: Block) -> Block:
        return 1

    @abstractmethod
    def basis(self, rows: Rows, length: Block, inverse: Block, factor: Block) -> Block: ...


@dataclass(frozen=True)
class PairGeometry(Geometry):
    """The radial basis is envelope(u) sin(n π u) / u, for n = 1 to `functions`."""

    envelope_power: int

    def basis_factor(self, inside: Block) -> Block:
        return envelope(inside, self.envelope_power)

    def basis(self, rows: Rows, length: Block, inverse: Block, factor: Block) -> Block:
        return _sines(rows, length, factor * inverse, self.functions)


@dataclass(frozen=True)
class CosineGeometry(Geometry):
    """The harmonics carry the cutoff function (1 + cos π u) / 2.

    Bases: sin(n π u) / u; Gaussians of u, as wide as their spacing; or Gaussians of exp(-r), which need `cutoff` in Å.
    """

    kind: Literal["bessel", "gaussian", "exponential"]
    cutoff: float = 1.0

    def harmonics_factor(self, rows: Rows, inside: Block) -> Block:
        root = rows.apply("sin", inside * (pi / 2))
        return root * root

    def basis(self, rows: Rows, length: Block, inverse: Block, factor: Block) -> Block:
        if self.kind == "bessel":
            return _sines(rows, length, inverse, self.functions)
        if self.kind == "gaussian":
            offsets, exponent = [length * max(self.functions - 1, 1) - n for n in range(self.functions)], -0.5
        else:
            decayed, end = rows.apply("exp", length * -self.cutoff), exp(-self.cutoff)
            offsets = [decayed - centre for centre in np.linspace(end, 1, self.functions).tolist()]
            exponent = -((2 * (1 - end) / self.functions) ** -2)
        stacked = rows.stack(offsets)
        return rows.apply("exp", stacked * stacked * exponent)


def _sines(rows: Rows, length: Block, factor: Block, count: int) -> Block:
    """factor sin(n π u) for n = 1 to `count`, by sin((n + 1) x) = 2 cos(x) sin(n x) - sin((n - 1) x)."""
    twice_cosine = rows.apply("cos", length * pi) * 2
    waves = [0, rows.apply("sin", length * pi) * factor]
    while len(waves) <= count:
        waves.append(twice_cosine * waves[-1] - waves[-2])
    return rows.stack(waves[1:])
