"""What the generators of stand-in data share: geometries from MMFF94, labels from GFN2-xTB. Needs the extra [xtb]."""

import argparse
import io
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import CalculationFailed
from ase.calculators.singlepoint import SinglePointCalculator
from rdkit import Chem
from rdkit.Chem import rdDistGeom, rdForceFieldHelpers
from tblite.ase import TBLite
from tqdm import tqdm

from range_e3.runs.files import write_whole

KCAL_PER_MOL = units.kcal / units.mol
TIME_STEP = 1.0 * units.fs
FRICTION = 0.01 / units.fs  # strong, so that a start far from equilibrium cools within a few hundred steps
POSITION_DECIMALS = 5  # of Å
LABEL_DECIMALS = 6  # of eV and eV/Å
LARGEST_RDKIT_SEED = 2**31 - 1

Forces = Callable[[np.ndarray], np.ndarray]
"""Positions [atoms, 3] in Å → forces [atoms, 3] in eV/Å."""


def xtb(charge: int = 0, electronic_temperature: float = 300.0) -> TBLite:
    """A silent GFN2-xTB calculator for a total `charge` in e, with Fermi smearing at `electronic_temperature` K."""
    return TBLite(method="GFN2-xTB", charge=charge, electronic_temperature=electronic_temperature, verbosity=0)


def labelled(atoms: Atoms, calculator: TBLite) -> Atoms:
    """A copy of `atoms` with the energy and forces of `calculator`."""
    positions = atoms.positions.round(POSITION_DECIMALS)  # first, so that the labels belong to what a file holds
    copy = Atoms(atoms.numbers, positions, info=atoms.info | {"labels": "GFN2-xTB"})
    energy = round(calculator.get_potential_energy(copy), LABEL_DECIMALS)
    forces = calculator.get_forces(copy).round(LABEL_DECIMALS)
    copy.calc = SinglePointCalculator(copy, energy=energy, forces=forces)
    return copy


def label_neutral(structures: Sequence[Atoms]) -> list[Atoms]:
    """Label uncharged `structures`, leaving out those whose SCF fails."""
    converged = []
    for atoms in tqdm(structures, desc="labelling"):
        try:
            converged.append(labelled(atoms, xtb()))
        except CalculationFailed:
            continue
    return converged


def embedded(molecule: Chem.Mol, generator: np.random.Generator) -> Atoms:
    """A random ETKDG conformer of `molecule`, whose hydrogens must be explicit. `generator` seeds RDKit."""
    molecule = Chem.Mol(molecule)
    parameters: Any = rdDistGeom.ETKDGv3()  # RDKit's stubs give its fields the wrong types
    parameters.randomSeed = int(generator.integers(1, LARGEST_RDKIT_SEED))
    parameters.useRandomCoords = True  # the default start often fails for long chains
    if rdDistGeom.EmbedMolecule(molecule, parameters) < 0:
        raise ValueError(f"RDKit found no conformer of {Chem.MolToSmiles(Chem.RemoveHs(molecule))}.")
    numbers = [atom.GetAtomicNum() for atom in molecule.GetAtoms()]
    return Atoms(numbers, molecule.GetConformer().GetPositions())


class MMFF:
    """MMFF94 for RDKit's `molecule`, which may consist of several that interact."""

    def __init__(self, molecule: Chem.Mol) -> None:
        self.molecule = Chem.Mol(molecule)
        Chem.SanitizeMol(self.molecule)
        self.molecule.AddConformer(Chem.Conformer(molecule.GetNumAtoms()))
        properties = rdForceFieldHelpers.MMFFGetMoleculeProperties(self.molecule)
        self.field = rdForceFieldHelpers.MMFFGetMoleculeForceField(
            self.molecule, properties, ignoreInterfragInteractions=False
        )

    def energy(self, positions: np.ndarray) -> float:
        """In eV, at `positions` [atoms, 3] in Å."""
        return KCAL_PER_MOL * self.field.CalcEnergy(positions.ravel().tolist())

    def forces(self, positions: np.ndarray) -> np.ndarray:
        """[atoms, 3] in eV/Å, at `positions` [atoms, 3] in Å."""
        coordinates = positions.ravel().tolist()
        self.field.CalcEnergy(coordinates)  # RDKit caches distances, and only this call clears them
        return -KCAL_PER_MOL * np.reshape(self.field.CalcGrad(coordinates), (-1, 3))


def langevin(atoms: Atoms, forces: Forces, temperature: float, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """The positions after each step of BAOAB dynamics from `atoms` at `temperature` K, without end.

    This is the step of `range_e3.md.integrator` in NumPy, with the two half kicks of neighbouring steps merged.
    """
    positions = atoms.positions
    masses = atoms.get_masses()[:, None]
    thermal_speed = np.sqrt(units.kB * temperature / masses)
    memory = np.exp(-FRICTION * TIME_STEP)
    velocities = thermal_speed * generator.normal(size=positions.shape)
    while True:
        kicked = velocities + TIME_STEP * forces(positions) / masses
        noise = generator.normal(size=positions.shape)
        velocities = memory * kicked + np.sqrt(1 - memory**2) * thermal_speed * noise
        positions = positions + TIME_STEP * (kicked + velocities) / 2
        yield positions


def shuffled_splits(count: int, valid: float, test: float, generator: np.random.Generator) -> list[str]:
    """A split for each of `count` things, in random order. `valid` and `test` are the fractions held out."""
    held_out = ["valid"] * round(valid * count) + ["test"] * round(test * count)
    training = ["train"] * (count - len(held_out))
    return generator.permutation(training + held_out).tolist()


def positive(text: str) -> int:
    """The type of a flag whose `text` is a count."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"found {text}, but a count must be at least 1")
    return int(text)


def new_file(text: str) -> Path:
    """The type of a flag whose `text` is a path that must not exist."""
    if Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} exists already. Delete it or name another file.")
    return Path(text)


def stand_in_parser(description: str | None) -> argparse.ArgumentParser:
    """With the flags that every generator has. `description` heads the help."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=new_file, required=True, help="the extended xyz file to create")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def write(path: Path, structures: Sequence[Atoms], failed: int) -> None:
    """Let `structures` appear whole at `path`, and print the size of each split and how many `failed` their SCF."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        sys.exit(f"{path} was created while this script ran, and is left as it is. Name another file.")
    text = io.StringIO()
    ase.io.write(text, structures, format="extxyz")
    write_whole(path, text.getvalue().encode())
    counts = Counter(atoms.info["split"] for atoms in structures)
    sizes = ", ".join(f"{counts[split]} {split}" for split in ("train", "valid", "test"))
    print(f"{path}: {sizes}; {failed} skipped because the SCF failed")
