"""The fitted constants, as a model file stores them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from data_lmdb import InputError

DIHEDRAL_ORDERS = 4


@dataclass(frozen=True, kw_only=True)
class Molecule:
    """A sequence of beads in the training data. A structure is one such molecule, or copies of it."""

    numbers: Sequence[int]
    masses: Sequence[float]
    """Da."""
    bonds: Sequence[Sequence[float]]
    """Two beads, r0 and k of k (r - r0)², in Å and eV."""
    angles: Sequence[Sequence[float]]
    """Three beads, c0 and k of k (cos θ - c0)², with θ at the second."""
    dihedrals: Sequence[Sequence[float]] = ()
    """Four beads, then a_n and b_n of Σ a_n cos nφ + b_n sin nφ for each order n in turn, in eV."""


@dataclass(frozen=True, kw_only=True)
class Priors:
    molecules: Sequence[Molecule]
    diameters: Sequence[Sequence[float]]
    """σ of k_B T (σ / r)⁶ in Å for each two types, in the order of the model's elements."""
    thermal_energy: float
    """k_B T of the training data, eV."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Priors":
        molecules = [Molecule(**molecule) for molecule in stored["molecules"]]
        return cls(molecules=molecules, diameters=stored["diameters"], thermal_energy=stored["thermal_energy"])

    def match(self, numbers: Sequence[int]) -> tuple[Molecule, int]:
        """The longest molecule that these beads are copies of, and how many."""
        for molecule in sorted(self.molecules, key=lambda molecule: -len(molecule.numbers)):
            copies, rest = divmod(len(numbers), len(molecule.numbers))
            if not rest and list(molecule.numbers) * copies == list(numbers):
                return molecule, copies
        raise InputError(
            f"its {len(numbers)} beads are not a molecule of the training data, or copies of one, so their bonds are "
            "unknown. Give the beads in the order of the training data."
        )


def angles_of(bonds: Sequence[Sequence[int]]) -> list[tuple[int, int, int]]:
    partners = defaultdict(list)
    for first, second in bonds:
        partners[first].append(second)
        partners[second].append(first)
    return [(a, middle, b) for middle, ends in sorted(partners.items()) for a, b in combinations(sorted(ends), 2)]


def dihedrals_of(bonds: Sequence[Sequence[int]]) -> list[tuple[int, int, int, int]]:
    before = defaultdict(list)  # for a bond with a direction, the beads that can come before it
    for a, middle, b in angles_of(bonds):
        before[middle, b].append(a)
        before[middle, a].append(b)
    return [(a, b, c, d) for b, c in bonds for a in before[b, c] for d in before[c, b] if a != d]
