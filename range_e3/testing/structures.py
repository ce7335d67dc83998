"""The structures that the checks use, and ways to move them. They suit a cutoff of about 3 Å."""

from itertools import product

import numpy as np
from ase import Atoms
from ase.build import bulk, molecule
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

ELEMENTS = (1, 6, 8)
CUTOFF = 3.0  # Å
ROTATION = Rotation.from_rotvec([0.3, -1.1, 0.7]).as_matrix()


def displaced(atoms: Atoms, step: ArrayLike) -> Atoms:
    """A copy, moved by `step` in Å: one vector, or one for each atom."""
    moved = atoms.copy()
    moved.positions += step
    return moved


def transformed(atoms: Atoms, matrix: np.ndarray) -> Atoms:
    """A copy in which each position and each cell vector r is `matrix` · r."""
    return Atoms(atoms.numbers, atoms.positions @ matrix.T, cell=atoms.cell.array @ matrix.T, pbc=atoms.pbc)


def rattled(atoms: Atoms, seed: int = 0, width: float = 0.1) -> Atoms:
    """A copy with Gaussian noise of this `width` in Å on each coordinate."""
    return displaced(atoms, np.random.default_rng(seed).normal(scale=width, size=(len(atoms), 3)))


def apart(gap: float) -> tuple[Atoms, Atoms]:
    """Water and methanol, whose nearest two atoms are `gap` Å apart along x."""
    left = rattled(molecule("H2O"))
    right = transformed(rattled(molecule("CH3OH")), ROTATION)
    rightmost = left.positions[left.positions[:, 0].argmax()]
    leftmost = right.positions[right.positions[:, 0].argmin()]
    return left, displaced(right, rightmost - leftmost + [gap, 0, 0])


def water_box(molecules_per_side: int = 4) -> Atoms:
    """Water at 1 g/cm³ in a periodic cube: molecules on a grid, each turned at random."""
    spacing = 3.104  # Å
    sites = spacing * np.array(list(product(range(molecules_per_side), repeat=3)))
    box = Atoms(cell=[spacing * molecules_per_side] * 3, pbc=True)
    for site, turn in zip(sites, Rotation.random(len(sites), 0).as_matrix(), strict=True):
        box += displaced(transformed(molecule("H2O"), turn), site)
    return box


def alkane(carbons: int = 18) -> Atoms:
    """A straight chain CₙH₂ₙ₊₂, slightly rattled. With 18 carbons it has 56 atoms, as many as MD22's DHA."""
    along, across = 1.27, 0.44  # Å, of the zigzag
    chain = Atoms("H2", [[-0.9, -0.2, 0], [along * (carbons - 1) + 0.9, 0.2 * (-1) ** carbons, 0]])
    for number in range(carbons):
        x, side = along * number, (-1) ** number
        outwards = side * (across + 0.63)
        chain += Atoms("CH2", [[x, side * across, 0], [x, outwards, 0.89], [x, outwards, -0.89]])
    return rattled(chain, width=0.03)


def _crystal(pbc: tuple[bool, bool, bool], third_vector: ArrayLike = (0.3, -0.6, 4.1)) -> Atoms:
    """Triclinic, and so small that atoms see their own images."""
    cell = [[2.9, 0.1, 0.2], [0.7, 3.6, -0.1], [0.3, -0.6, 4.1]]
    fractions = [[0.1, 0.1, 0.05], [0.5, 0.3, 0.3], [0.2, 0.6, 0.55], [0.8, 0.8, 0.7]]
    atoms = Atoms("COHH", scaled_positions=fractions, cell=cell, pbc=pbc)
    atoms.cell[2] = third_vector
    return atoms


def _linked(cell: ArrayLike | None = None) -> Atoms:
    """Three molecules, with gaps of between 1 and 1.5 cutoffs."""
    atoms = Atoms(cell=cell, pbc=cell is not None)
    for name, place in {"H2O": [0.0, 0, 0], "CO": [3.6, 0.3, 0], "CH4": [8.0, 0, 0.4]}.items():
        atoms += displaced(molecule(name), place)
    return rattled(atoms)


STRUCTURES = {
    "molecule": rattled(molecule("CH3CH2OH")),
    "linked": _linked(),
    "linked round a cell": _linked(cell=[[12.3, 0, 0], [1, 5.3, 0], [0.5, 1, 9]]),
    "crystal": _crystal((True, True, True)),
    "slab": _crystal((True, True, False)),
    "slab without a third vector": _crystal((True, True, False), third_vector=(0, 0, 0)),
    "wire": _crystal((True, False, False)),
    "methane": molecule("CH4"),  # an atom lies on the centroid
    "linear": molecule("CO2"),
    "cube": Atoms("C8", list(product((-0.78, 0.78), repeat=3))),  # all atoms are equally far from the centroid
    "diamond": bulk("C", "diamond", a=3.57, cubic=True),
    "one-atom fcc": bulk("C", "fcc", a=2.9),
    "one atom": Atoms("O"),
    "no edges": Atoms("OHC", [[0, 0, 0], [3.6, 0, 0], [1, 3.7, 1]]),
}
"""By name. They are shared, so change only copies."""

GENERAL = ("molecule", "linked", "linked round a cell", "crystal", "slab", "slab without a third vector", "wire")
PERIODIC = tuple(name for name in GENERAL if STRUCTURES[name].pbc.any())
SYMMETRIC = ("methane", "linear", "cube")
BALANCED = ("diamond", "one-atom fcc", "one atom")  # symmetry leaves no force on any atom
