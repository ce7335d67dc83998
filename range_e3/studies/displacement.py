"""One displacement in one geometry, with and without the distant atoms in which a set's compositions differ."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from ase.data import atomic_numbers
from ase.symbols import Symbols

from data_lmdb import InputError, Structure

MOST_COMPOSITIONS = 8


def rigid_scans(data: Sequence[Structure], symbol: str, span: float, points: int = 21) -> dict[str, list[Structure]]:
    """A scan for each composition, under the metadata key `shift` (Å), all from the richest one's lowest structure.

    In a molecule, the atom of that element farthest from the changed atoms moves outwards. In a cell, all atoms of the
    element move off the plane of the first two cell vectors.
    """
    lowest = _lowest(data)
    parent = max(lowest.values(), key=lambda structure: (len(structure.numbers), len(set(structure.numbers))))
    numbers = {formula: _substituted(parent, other) for formula, other in sorted(lowest.items())}
    changed = np.any([row != parent.numbers for row in numbers.values()], axis=0)
    if not (chosen := (parent.numbers == atomic_numbers.get(symbol)) & ~changed).any():
        raise InputError(f"There is no {symbol} to move. Name an element that every composition has.")
    offsets = parent.positions - parent.positions.mean(0)
    if parent.pbc.any():
        normal = np.cross(*parent.cell[:2])
        direction = normal * np.copysign(1, offsets[chosen].mean(0) @ normal)
    else:
        away = np.linalg.norm(offsets - offsets[changed].sum(0) / max(changed.sum(), 1), axis=1)
        chosen = np.arange(len(offsets)) == (away * chosen).argmax()
        direction = offsets[chosen][0]
    step = chosen[:, None] * direction / np.linalg.norm(direction)

    def frame(formula: str, shift: float) -> Structure:
        kept, own = numbers[formula] > 0, lowest[formula]
        own = replace(
            own, numbers=numbers[formula][kept], positions=(parent.positions + shift * step)[kept], forces=None
        )
        label = parent.energy if lowest[formula] is parent and not shift else None
        return replace(own, cell=parent.cell, energy=label, metadata={"shift": shift})

    shifts = (np.arange(-(points // 2), points // 2 + 1) * span / (points // 2)).tolist()
    return {formula: [frame(formula, shift) for shift in shifts] for formula in numbers}


def _lowest(data: Sequence[Structure]) -> dict[str, Structure]:
    found: dict[str, tuple[float, Structure]] = {}
    for structure in data:
        formula = Symbols(structure.numbers).get_chemical_formula()
        if structure.energy is not None and (formula not in found or structure.energy < found[formula][0]):
            found[formula] = (structure.energy, structure)
    if not 0 < len(found) <= MOST_COMPOSITIONS:
        raise InputError(
            f"The data has energies for {len(found)} compositions; a figure takes 1 to {MOST_COMPOSITIONS}."
        )
    return {formula: structure for formula, (_, structure) in found.items()}


def _substituted(parent: Structure, other: Structure) -> np.ndarray:  # [parent's atoms]; 0 for one that is removed
    """The parent's outermost surplus atoms become the elements that it lacks, and the rest of them go."""
    have, want = Counter(parent.numbers.tolist()), Counter(other.numbers.tolist())
    surplus, lacking, numbers = have - want, list((want - have).elements()), parent.numbers.copy()
    for atom in np.argsort(-np.linalg.norm(parent.positions - parent.positions.mean(0), axis=1)):
        if surplus[numbers[atom]]:
            surplus[numbers[atom]] -= 1
            numbers[atom] = lacking.pop() if lacking else 0
    return numbers
