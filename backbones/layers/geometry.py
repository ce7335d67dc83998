"""What a network sees of a pair: spherical harmonics of its direction, and a radial basis of its length.

Lengths are u = distance / cutoff, and `inside` is max(1 - u, 0).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import comb, exp, pi, sqrt
from typing import Literal

import numpy as np

from backbones.kernels import Block, Rows
from backbones.layers.coupling import clebsch_gordan, couple

AGNESI_A, AGNESI_Q, AGNESI_P = 1.0805, 0.9183, 4.5791  # as in mace-torch


def envelope(
    inside: Block,  # max(1 - u, 0), as a block, a tensor or an array
    power: int,
) -> Block:
    """The polynomial cutoff 1 - (p + 1)(p + 2) u^p / 2 + p (p + 2) u^(p + 1) - p (p + 1) u^(p + 2) / 2.

    It falls from 1 to 0 with two derivatives. Factored as (1 - u)³ Σ_k<p C(k + 2, 2) u^k, it stays exact near u = 1.
    """
    u = 1 - inside
    series = comb(power + 1, 2)
    for k in reversed(range(power - 1)):
        series = series * u + comb(k + 2, 2)
    return inside * inside * inside * series


def solid_harmonics(rows: Rows, vector: Block, degree: int) -> list[Block]:
    """|r|^l Y_l(r) for l = 1 to `degree`, in e3nn's basis and component normalisation. Each is ∝ (the last ⊗ r)_l."""
    harmonics = [vector * sqrt(3)]
    for l in range(2, degree + 1):
        # On e3nn's polar axis only the middle component is non-zero, and it must equal √(2 l + 1).
        norm = sqrt((2 * l + 1) / (2 * l - 1)) / float(clebsch_gordan(l - 1, 1, l)[l - 1, 1, l])
        harmonics.append(couple(rows, harmonics[-1], vector, l) * norm)
    return harmonics[:degree]


def one(like: Block) -> Block:
    """1 as a block, for where a formula cannot take a plain number."""
    return like * 0 + 1


@dataclass(frozen=True)
class Geometry(ABC):
    """A formula from "vectors" [pairs, 3], in cutoffs, to "harmonics" and "basis".

    One of the two carries the factor that falls to zero at the cutoff.
    """

    degree: int  # "harmonics" is [pairs, (degree + 1)²]
    functions: int  # "basis" is [pairs, functions]

    def __call__(self, rows: Rows) -> None:
        vector = rows.read("vectors", (3,))
        squared = (vector * vector).sum(0)
        inverse = rows.apply("rsqrt", squared)
        u = squared * inverse
        inside = rows.apply("relu", 1 - u)

        components: list[Block] = []
        for block in solid_harmonics(rows, vector * inverse, self.degree):
            components += list(block)
        factor = self.harmonics_factor(rows, inside)
        rows.add("harmonics", rows.stack([component * factor for component in (one(u), *components)]))
        rows.add("basis", self.basis(rows, u, inverse, self.basis_factor(inside)))

    def harmonics_factor(self, rows: Rows, inside: Block) -> Block:
        """The cutoff function, if the harmonics carry it."""
        return 1

    def basis_factor(self, inside: Block) -> Block:
        """The cutoff function, if the basis carries it."""
        return 1

    @abstractmethod
    def basis(self, rows: Rows, u: Block, inverse: Block, factor: Block) -> Block:  # [functions]
        """The radial basis. `inverse` is 1 / u, and `factor` is the `basis_factor`."""


@dataclass(frozen=True)
class PairGeometry(Geometry):
    """The radial basis is envelope(u) sin(n π u) / u, for n = 1 to `functions`."""

    envelope_power: int

    def basis_factor(self, inside: Block) -> Block:
        return envelope(inside, self.envelope_power)

    def basis(self, rows: Rows, u: Block, inverse: Block, factor: Block) -> Block:
        return _sines(rows, u, factor * inverse, self.functions)


@dataclass(frozen=True)
class MaceGeometry(PairGeometry):
    """The radial basis is sin(f_n π s) / s. Without any option, s = u and f_n = n, as in `PairGeometry`.

    With `agnesi`, s = y / cutoff for the Agnesi transform y of the distance. It then reads "mean_radius" [pairs, 1],
    the mean of the two covalent radii in Å, by which it divides the distance.
    """

    cutoff: float  # Å
    agnesi: bool
    frequencies: tuple[float, ...]  # the f_n, if they are not 1, 2, 3, ...
    late_envelope: bool  # the harmonics carry the envelope, in place of the basis

    def harmonics_factor(self, rows: Rows, inside: Block) -> Block:
        return envelope(inside, self.envelope_power) if self.late_envelope else 1

    def basis_factor(self, inside: Block) -> Block:
        return 1 if self.late_envelope else envelope(inside, self.envelope_power)

    def basis(self, rows: Rows, u: Block, inverse: Block, factor: Block) -> Block:
        s, inverse_s = u, inverse
        if self.agnesi:
            x = u * self.cutoff * rows.apply("reciprocal", rows.read("mean_radius"))
            inverse_s = _inverse_agnesi(rows, x) * self.cutoff
            s = rows.apply("reciprocal", inverse_s)
        amplitude = factor * inverse_s
        if not self.frequencies:
            return _sines(rows, s, amplitude, self.functions)
        return rows.stack([rows.apply("sin", s * (frequency * pi)) * amplitude for frequency in self.frequencies])


@dataclass(frozen=True)
class CosineGeometry(Geometry):
    """The harmonics carry the cutoff function (1 + cos π u) / 2. The N functions of the basis are, by `kind`:

    - bessel: sin(n π u) / u, for n = 1 to N.
    - gaussian: exp(-((N - 1) u - n)² / 2), for n = 0 to N - 1. They are as wide as their spacing.
    - exponential: exp(-β (e^-r - μ_n)²), with the μ_n spread evenly from e^-cutoff to 1, and r in Å.
    """

    kind: Literal["bessel", "gaussian", "exponential"]
    cutoff: float = 1.0  # Å; only the exponential basis needs it

    def harmonics_factor(self, rows: Rows, inside: Block) -> Block:
        root = rows.apply("sin", inside * (pi / 2))
        return root * root

    def basis(self, rows: Rows, u: Block, inverse: Block, factor: Block) -> Block:
        if self.kind == "bessel":
            return _sines(rows, u, inverse, self.functions)
        if self.kind == "gaussian":
            in_spacings = u * max(self.functions - 1, 1)
            return _gaussians(rows, in_spacings, list(range(self.functions)), beta=0.5)
        lowest = exp(-self.cutoff)
        centres = np.linspace(lowest, 1, self.functions).tolist()
        beta = (2 * (1 - lowest) / self.functions) ** -2
        return _gaussians(rows, rows.apply("exp", u * -self.cutoff), centres, beta)


def _inverse_agnesi(rows: Rows, x: Block) -> Block:
    """1 / y = 1 + a x^q / (1 + x^(q - p)). The transform y falls from 1 to 0, and fastest near x = 1."""
    logarithm = rows.apply("log", x)
    numerator = rows.apply("exp", logarithm * AGNESI_Q) * AGNESI_A
    denominator = 1 + rows.apply("exp", logarithm * (AGNESI_Q - AGNESI_P))
    return 1 + numerator * rows.apply("reciprocal", denominator)


def _gaussians(rows: Rows, x: Block, centres: list[float], beta: float) -> Block:
    """exp(-β (x - centre)²)."""
    offsets = rows.stack([x - centre for centre in centres])
    return rows.apply("exp", offsets * offsets * -beta)


def _sines(rows: Rows, u: Block, factor: Block, count: int) -> Block:
    """factor · sin(n π u) for n = 1 to `count`, by sin((n + 1) x) = 2 cos(x) sin(n x) - sin((n - 1) x)."""
    twice_cosine = rows.apply("cos", u * pi) * 2
    waves = [0, rows.apply("sin", u * pi) * factor]
    while len(waves) <= count:
        waves.append(twice_cosine * waves[-1] - waves[-2])
    return rows.stack(waves[1:])
