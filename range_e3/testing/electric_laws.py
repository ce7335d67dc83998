"""What the charges, dipoles and Born charges of a model with electrostatics must obey."""

from math import inf

import numpy as np
from ase import Atoms

from range_e3.physics.electrostatics import ELECTRIC_LABELS
from range_e3.testing.comparisons import EXACT, assert_close, assert_vanishes
from range_e3.testing.laws import DIFFERENCE_ERROR, FAR, STEP
from range_e3.testing.structures import ROTATION, STRUCTURES, apart, displaced, transformed
from range_e3.testing.subject import Subject, batch_of


def total_charge(subject: Subject, name: str) -> None:
    """Σ q_i = Q, and Σ Z*_i = Q 1, since moving all atoms moves that charge."""
    for charge in (0, -2):
        atoms = STRUCTURES[name].copy()
        atoms.info["charge"] = charge
        outputs = _electric_outputs(subject, atoms)
        assert_vanishes(outputs["charges"].sum() - charge, what=f"sum of the charges less {charge}")
        excess = outputs["born_charges"].sum(0) - charge * np.eye(3)
        assert_vanishes(excess, 100 * EXACT, f"sum of the Born charges less {charge}")


def neutrality(subject: Subject) -> None:
    """A neutral molecule stays so beside another that is out of reach."""
    reach = subject.model.config.charge_reach
    left, right = apart(FAR if reach == inf else reach + 1e-6)
    charges = _electric_outputs(subject, left + right)["charges"]
    assert_vanishes(charges[: len(left)].sum(), what="charge of a molecule beside another")


def born_charges(subject: Subject, name: str) -> None:
    """Σ_i Z*_i d_i = (P(x + h d) - P(x - h d)) / 2h, along three random directions d."""
    atoms = STRUCTURES[name]
    directions = np.random.default_rng(1).normal(size=(3, len(atoms), 3))
    moved = [displaced(atoms, step * direction) for step in (STEP, -STEP) for direction in directions]
    up, down = np.split(subject.model.predict(batch_of(*moved))["dipole"].numpy(), 2)
    along = np.einsum("iab,nib->na", _electric_outputs(subject, atoms)["born_charges"], directions)
    assert_close(along, (up - down) / (2 * STEP), DIFFERENCE_ERROR, "Born charges against differences of the dipole")


def born_symmetry(subject: Subject, name: str) -> None:
    """Born charges turn with a structure, and ignore its origin, the atoms' images and the rest of the batch."""
    atoms = STRUCTURES[name]
    cells = np.random.default_rng(2).integers(-4, 5, size=(len(atoms), 3)) * atoms.pbc
    moved = transformed(displaced(atoms, cells @ atoms.cell + [3.1, -0.8, 1.2]), ROTATION)
    found = _electric_outputs(subject, moved, STRUCTURES["linked"], STRUCTURES["slab"])["born_charges"][: len(atoms)]
    expected = ROTATION @ _electric_outputs(subject, atoms)["born_charges"] @ ROTATION.T
    assert_close(found, expected, 100 * EXACT, "Born charges of the moved structure")


def _electric_outputs(subject: Subject, *structures: Atoms) -> dict[str, np.ndarray]:
    outputs = subject.model.predict(batch_of(*structures), electric=ELECTRIC_LABELS)
    return {name: outputs[name].numpy() for name in ELECTRIC_LABELS}
