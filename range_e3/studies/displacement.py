"""One displacement in one geometry, with and without the distant atoms in which a set's compositions differ."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import inf

import numpy as np
from ase.data import atomic_numbers
from ase.symbols import Symbols

from data_lmdb import InputError, Structure

MOST_COMPOSITIONS = 8
REMOVED = 0  # in place of the atomic number of an atom that a composition lacks


def rigid_scans(data: Sequence[Structure], symbol: str, span: float, points: int = 21) -> dict[str, list[Structure]]:
    """For each formula in `data`, an odd number of `points` whose metadata `shift` runs from -`span` to `span` Å.

    All scans have the geometry of one parent: the lowest structure of the richest composition. In a molecule, the atom
    of the element `symbol` that is farthest from the changed atoms moves outwards. In a cell, all atoms of the element
    move off the plane of the first two cell vectors.
    """
    lowest = _lowest_of_each_formula(data)
    parent = max(lowest.values(), key=lambda structure: (len(structure.numbers), len(set(structure.numbers))))
    numbers = {formula: _substituted(parent, lowest[formula]) for formula in sorted(lowest)}

    changed = np.any([row != parent.numbers for row in numbers.values()], axis=0)
    movable = (parent.numbers == atomic_numbers.get(symbol)) & ~changed
    if not movable.any():
        raise InputError(f"There is no {symbol} to move. Name an element that every composition has.")
    motion = _off_the_plane(parent, movable) if parent.pbc.any() else _outwards(parent, movable, changed)

    def scan_point(formula: str, shift: float) -> Structure:
        kept = numbers[formula] != REMOVED
        positions = parent.positions + shift * motion
        is_parent = lowest[formula] is parent and shift == 0
        return replace(
            lowest[formula],  # for its charge and spin
            numbers=numbers[formula][kept],
            positions=positions[kept],
            cell=parent.cell,
            energy=parent.energy if is_parent else None,
            forces=None,
            metadata={"shift": shift},
        )

    each_way = points // 2
    shifts = np.arange(-each_way, each_way + 1) * span / each_way
    scans = {}
    for formula in numbers:
        scans[formula] = [scan_point(formula, shift) for shift in shifts.tolist()]
    return scans


def _lowest_of_each_formula(data: Sequence[Structure]) -> dict[str, Structure]:
    lowest: dict[str, Structure] = {}
    energies: dict[str, float] = {}
    for structure in data:
        formula = Symbols(structure.numbers).get_chemical_formula()
        if structure.energy is not None and structure.energy < energies.get(formula, inf):
            lowest[formula] = structure
            energies[formula] = structure.energy
    if not 0 < len(lowest) <= MOST_COMPOSITIONS:
        raise InputError(
            f"The data has energies for {len(lowest)} compositions; a figure takes 1 to {MOST_COMPOSITIONS}."
        )
    return lowest


def _substituted(parent: Structure, other: Structure) -> np.ndarray:  # [parent's atoms] atomic numbers
    """The parent's outermost surplus atoms become the elements of `other` that it lacks, and the rest of them go."""
    have = Counter(parent.numbers.tolist())
    want = Counter(other.numbers.tolist())
    surplus = have - want
    lacking = list((want - have).elements())

    numbers = parent.numbers.copy()
    outermost_first = np.argsort(-np.linalg.norm(_from_centroid(parent), axis=1))
    for atom in outermost_first:
        if surplus[numbers[atom]] > 0:
            surplus[numbers[atom]] -= 1
            numbers[atom] = lacking.pop() if lacking else REMOVED
    return numbers


def _from_centroid(structure: Structure) -> np.ndarray:  # [atoms, 3] Å
    return structure.positions - structure.positions.mean(0)


def _off_the_plane(parent: Structure, movable: np.ndarray) -> np.ndarray:  # [atoms, 3]
    """A unit vector for each `movable` atom, towards the side of the slab on which those atoms lie."""
    a, b, _ = parent.cell
    normal = np.cross(a, b)
    offsets = _from_centroid(parent)
    if offsets[movable].mean(0) @ normal < 0:
        normal = -normal
    motion = np.zeros_like(offsets)
    motion[movable] = normal / np.linalg.norm(normal)
    return motion


def _outwards(parent: Structure, movable: np.ndarray, changed: np.ndarray) -> np.ndarray:  # [atoms, 3]
    """A unit vector away from the centroid, for the one `movable` atom that is farthest from the `changed` ones."""
    offsets = _from_centroid(parent)
    place_of_change = offsets[changed].mean(0) if changed.any() else np.zeros(3)
    distances = np.linalg.norm(offsets - place_of_change, axis=1)
    atom = np.where(movable, distances, -inf).argmax()
    motion = np.zeros_like(offsets)
    motion[atom] = offsets[atom] / np.linalg.norm(offsets[atom])
    return motion
