"""What a network sees of a pair: spherical harmonics of its direction, Bessel functions of its length."""

from dataclasses import dataclass
from math import comb, pi, sqrt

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
        vector = rows.read(0, (3,))
        squared = (vector * vector).sum(0)
        inverse = rows.apply("rsqrt", squared)
        length = squared * inverse
        harmonics = [component for block in solid_harmonics(rows, vector * inverse, self.degree) for component in block]
        rows.add(0, rows.stack([length * 0 + 1, *harmonics]))

        # sin((n + 1) x) = 2 cos(x) sin(n x) - sin((n - 1) x)
        twice_cosine = rows.apply("cos", length * pi) * 2
        damping = envelope(rows.apply("relu", 1 - length), self.envelope_power) * inverse
        waves = [0, rows.apply("sin", length * pi) * damping]
        while len(waves) <= self.functions:
            waves.append(twice_cosine * waves[-1] - waves[-2])
        rows.add(1, rows.stack(waves[1:]))
