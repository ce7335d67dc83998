"""The fitted constants, as a model file stores them, and the angles and dihedrals that follow from bonds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from data_lmdb import InputError

DIHEDRAL_ORDERS = 4


class TermLayout(NamedTuple):
    """How a `Molecule` stores one sort of bonded term: a row for each, with its beads and then its constants."""

    field: str  # of `Molecule`
    beads: int
    constants: int


BONDS = TermLayout("bonds", beads=2, constants=2)
ANGLES = TermLayout("angles", beads=3, constants=2)
DIHEDRALS = TermLayout("dihedrals", beads=4, constants=2 * DIHEDRAL_ORDERS)


@dataclass(frozen=True, kw_only=True)
class Molecule:
    """A sequence of beads in the training data. A structure is one such molecule, or copies of it."""

    numbers: Sequence[int]
    """The beads' types, as a `Structure` numbers them."""
    masses: Sequence[float]
    """Da."""
    bonds: Sequence[Sequence[float]]
    """Two beads, r0 and k of k (r - r0)², in Å and eV."""
    angles: Sequence[Sequence[float]]
    """Three beads, c0 and k of k (cos θ - c0)², with θ at the second."""
    dihedrals: Sequence[Sequence[float]] = ()
    """Four beads, then a_n and b_n of Σ a_n cos nφ + b_n sin nφ for each order n in turn, in eV."""

    def rows(self, layout: TermLayout, starts: Sequence[int]) -> np.ndarray:  # [copies × terms, beads + constants]
        """The terms with this `layout`, for copies of the molecule whose first beads have the indices `starts`."""
        width = layout.beads + layout.constants
        one_copy = np.array(getattr(self, layout.field), dtype=float).reshape(1, -1, width)
        all_copies = one_copy.repeat(len(starts), axis=0)
        all_copies[:, :, : layout.beads] += np.array(starts)[:, None, None]
        return all_copies.reshape(-1, width)


class Match(NamedTuple):
    """What a structure is made of."""

    molecule: Molecule
    copies: int

    def starts(self, first: int = 0) -> range:
        """The index of each copy's first bead, if the structure's first bead has the index `first`."""
        beads = len(self.molecule.numbers)
        return range(first, first + self.copies * beads, beads)


@dataclass(frozen=True, kw_only=True)
class Priors:
    """All that `prior_energy` needs to know of the training data."""

    molecules: Sequence[Molecule]
    diameters: Sequence[Sequence[float]]
    """σ of k_B T (σ / r)⁶ in Å for each two types, in the order of the model's elements."""
    thermal_energy: float
    """k_B T of the training data, eV."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Priors":
        """The inverse of `dataclasses.asdict`."""
        molecules = [Molecule(**molecule) for molecule in stored["molecules"]]
        return cls(molecules=molecules, diameters=stored["diameters"], thermal_energy=stored["thermal_energy"])

    def match(self, numbers: Sequence[int]) -> Match:
        """The longest molecule that the beads with these `numbers` are copies of."""
        longest_first = sorted(self.molecules, key=lambda molecule: len(molecule.numbers), reverse=True)
        for molecule in longest_first:
            copies, rest = divmod(len(numbers), len(molecule.numbers))
            if rest == 0 and list(molecule.numbers) * copies == list(numbers):
                return Match(molecule, copies)
        raise InputError(
            f"its {len(numbers)} beads are not a molecule of the training data, or copies of one, so their bonds are "
            "unknown. Give the beads in the order of the training data."
        )


def angles_of(bonds: Sequence[Sequence[int]]) -> list[tuple[int, int, int]]:
    """Each two of the `bonds` that share a bead, as (lower end, shared bead, higher end)."""
    partners = defaultdict(list)
    for first, second in bonds:
        partners[first].append(second)
        partners[second].append(first)

    angles = []
    for middle in sorted(partners):
        for lower, higher in combinations(sorted(partners[middle]), 2):
            angles.append((lower, middle, higher))
    return angles


def dihedrals_of(bonds: Sequence[Sequence[int]]) -> list[tuple[int, int, int, int]]:
    """Each three of the `bonds` in a row, as their four beads."""
    before = defaultdict(list)  # for a bond with a direction, the beads that can come before it
    for lower, middle, higher in angles_of(bonds):
        before[middle, higher].append(lower)
        before[middle, lower].append(higher)

    dihedrals = []
    for second, third in bonds:
        for first, fourth in product(before[second, third], before[third, second]):
            if first != fourth:  # a ring of three has no dihedral
                dihedrals.append((first, second, third, fourth))
    return dihedrals
