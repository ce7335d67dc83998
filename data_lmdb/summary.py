"""Statistics of a data set, gathered in one pass and constant memory."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from data_lmdb.species import number_of, symbol_of
from data_lmdb.structure import Structure


@dataclass(kw_only=True)
class Summary:
    """Plain JSON values in eV and Å. A range is [lowest, highest], or None where there is nothing to measure."""

    structures: int = 0
    atoms_total: int = 0
    atoms_range: list[float] | None = None
    elements: dict[str, int] = field(default_factory=dict)  # atoms per symbol, by atomic number
    periodic: int = 0  # structures periodic in any direction
    with_energy: int = 0
    with_forces: int = 0
    with_stress: int = 0
    energy_per_atom_range: list[float] | None = None
    atoms_with_forces: int = 0
    force_rms: float | None = None  # per component
    charge_range: list[float] | None = None
    spin_range: list[float] | None = None
    metadata_keys: dict[str, int] = field(default_factory=dict)  # structures per key

    def add(self, structure: Structure) -> None:
        atoms = len(structure.numbers)
        self.structures += 1
        self.atoms_total += atoms
        self.atoms_range = _widen(self.atoms_range, atoms)
        self._add_elements(structure.numbers)
        self.periodic += bool(structure.pbc.any())
        if structure.energy is not None:
            self.with_energy += 1
            self.energy_per_atom_range = _widen(self.energy_per_atom_range, float(structure.energy) / atoms)
        if structure.forces is not None:
            squares = (self.force_rms or 0.0) ** 2 * 3 * self.atoms_with_forces + np.square(structure.forces).sum()
            self.with_forces += 1
            self.atoms_with_forces += atoms
            self.force_rms = math.sqrt(squares / (3 * self.atoms_with_forces))
        self.with_stress += structure.stress is not None
        self.charge_range = _widen(self.charge_range, float(structure.charge))
        self.spin_range = _widen(self.spin_range, float(structure.spin))
        for key in structure.metadata:
            self.metadata_keys[key] = self.metadata_keys.get(key, 0) + 1

    def merge(self, other: "Summary") -> None:
        """Add the structures that another summary describes."""
        if other.force_rms is not None:
            squares = (self.force_rms or 0.0) ** 2 * self.atoms_with_forces
            squares += other.force_rms**2 * other.atoms_with_forces
            self.force_rms = math.sqrt(squares / (self.atoms_with_forces + other.atoms_with_forces))
        for name, value in vars(other).items():
            if isinstance(value, int):
                setattr(self, name, getattr(self, name) + value)
            elif isinstance(value, list):
                setattr(self, name, _widen(_widen(getattr(self, name), value[0]), value[1]))
            elif isinstance(value, dict):
                setattr(self, name, dict(Counter(getattr(self, name)) + Counter(value)))
        self._sort_elements()

    def _add_elements(self, numbers: np.ndarray) -> None:
        known, counts = len(self.elements), np.bincount(numbers)
        for number in np.flatnonzero(counts).tolist():
            symbol = symbol_of(number)
            self.elements[symbol] = self.elements.get(symbol, 0) + int(counts[number])
        if len(self.elements) > known:
            self._sort_elements()

    def _sort_elements(self) -> None:
        self.elements = {symbol: self.elements[symbol] for symbol in sorted(self.elements, key=number_of)}


def summarize(structures: Iterable[Structure]) -> Summary:
    summary = Summary()
    for structure in structures:
        summary.add(structure)
    return summary


def _widen(bounds: list[float] | None, value: float) -> list[float]:
    return [value, value] if bounds is None else [min(bounds[0], value), max(bounds[1], value)]
