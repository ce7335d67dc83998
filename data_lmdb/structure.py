"""One atomic structure with its labels, in eV and Å."""

from dataclasses import dataclass, field

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.stress import full_3x3_to_voigt_6_stress

from data_lmdb.errors import InputError
from data_lmdb.species import new_atoms, numbers_of
from data_lmdb.spellings import charge_and_spin

Metadata = dict[str, str | int | float | bool]


@dataclass(frozen=True, kw_only=True, eq=False)
class Structure:
    numbers: np.ndarray  # [atoms] int64: atomic numbers, or 1000 + the type of a bead
    positions: np.ndarray  # [atoms, 3] Å
    cell: np.ndarray = field(default_factory=lambda: np.zeros((3, 3)))  # [3, 3] Å, one vector per row
    pbc: np.ndarray = field(default_factory=lambda: np.zeros(3, dtype=bool))  # [3]
    energy: float | None = None  # eV
    forces: np.ndarray | None = None  # [atoms, 3] eV/Å
    stress: np.ndarray | None = None  # [3, 3] eV/Å^3, (dE/dstrain) / volume as in ASE
    charge: float = 0.0  # e
    spin: float = 1.0  # multiplicity, 2S+1
    metadata: Metadata = field(default_factory=dict)

    def __post_init__(self) -> None:
        atoms = len(self.numbers)
        for name, dtype, shape in (
            ("numbers", np.int64, (atoms,)),
            ("positions", np.float64, (atoms, 3)),
            ("cell", np.float64, (3, 3)),
            ("pbc", np.bool_, (3,)),
            ("forces", np.float64, (atoms, 3)),
            ("stress", np.float64, (3, 3)),
        ):
            value = getattr(self, name)
            if value is None:
                continue
            array = np.asarray(value, dtype=dtype)
            if array.shape != shape:
                raise InputError(f"{name} has shape {array.shape}, but a structure of {atoms} atoms needs {shape}.")
            if array is not value:
                object.__setattr__(self, name, array)

    def properties(self) -> Metadata:
        """What structures can be chosen or grouped by."""
        return {**self.metadata, "atoms": len(self.numbers), "charge": self.charge, "spin": self.spin}

    @classmethod
    def from_atoms(cls, atoms: Atoms) -> "Structure":
        """A copy of the geometry, charge and spin; no labels."""
        charge, spin = charge_and_spin(atoms.info, atoms.arrays.get("initial_charges"))
        return cls(
            numbers=numbers_of(atoms.numbers, atoms.arrays),
            positions=atoms.positions.copy(),
            cell=atoms.cell.array.copy(),
            pbc=atoms.pbc.copy(),
            charge=charge,
            spin=spin,
        )

    def to_atoms(self) -> Atoms:
        """A copy with the labels in a single-point calculator, and charge, spin and metadata in `info`."""
        info = {**self.metadata, "charge": self.charge, "spin": self.spin}
        atoms = new_atoms(self.numbers, positions=self.positions, cell=self.cell, pbc=self.pbc, info=info)
        stress = None if self.stress is None else full_3x3_to_voigt_6_stress(self.stress)
        atoms.calc = SinglePointCalculator(atoms, energy=self.energy, forces=self.forces, stress=stress)
        return atoms
