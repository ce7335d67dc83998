"""The laws of physics that a force field must obey. Each function raises a `Violation` if its subject does not."""

from math import inf

import numpy as np
from ase import Atoms

from data_lmdb import LABELS
from range_e3.testing.comparisons import EXACT, Violation, assert_close, assert_finite, assert_vanishes
from range_e3.testing.structures import BALANCED, ROTATION, STRUCTURES, apart, displaced, rattled, transformed
from range_e3.testing.subject import Results, Subject, batch_of, energies, predict

STEP = 1e-6  # Å or strain, of central differences
DIFFERENCE_ERROR = 1e-6  # what they may be off by
FAR = 30.0  # Å; molecules this far apart must add up, even if the model claims an infinite reach
BEYOND_COULOMB = 2e4  # Å, where the energy of two dipoles is rounding error
HIGHER_MULTIPOLES = 1e-5  # what they leave of the images' energy, once that of the dipoles is taken off


def rotation(subject: Subject, name: str) -> None:
    """E(R x) = E(x), F(R x) = R F(x) and σ(R x) = R σ(x) Rᵀ for a rotation R."""
    _assert_equivariant(subject, name, [ROTATION, ROTATION @ ROTATION])


def inversion(subject: Subject, name: str) -> None:
    """The same for R = -1."""
    _assert_equivariant(subject, name, [-np.eye(3)])


def translation(subject: Subject, name: str) -> None:
    """E(x + t) = E(x), and so Σ F = 0."""
    atoms = STRUCTURES[name]
    expected = subject.results(name)
    _assert_same(predict(subject.model, displaced(atoms, [31.7, -8.3, 12.9])), expected, name)
    assert_vanishes(expected.forces.sum(0), EXACT * max(1, np.abs(expected.forces).max()), "net force")


def permutation(subject: Subject, name: str) -> None:
    """The order of the atoms means nothing."""
    atoms = STRUCTURES[name]
    order = np.roll(np.arange(len(atoms))[::-1], 1)
    energy, forces, stress = subject.results(name)
    _assert_same(predict(subject.model, atoms[order]), Results(energy, forces[order], stress), name)


def outputs(subject: Subject) -> None:
    """Every output, the block's own too, turns as a Cartesian tensor, and ignores origin, order and the batch.

    The molecule is neutral, so its dipole has no origin either.
    """
    atoms = STRUCTURES["molecule"]
    order = np.roll(np.arange(len(atoms)), 1)
    moved = displaced(transformed(atoms, ROTATION), [3.1, -0.8, 1.2])[order]
    before = subject.model.predict(batch_of(atoms))
    after = subject.model.predict(batch_of(moved, STRUCTURES["linked"]))
    for name, value in before.items():
        label = LABELS[name]
        expected = value.numpy()[order] if label.per_atom else value.numpy()
        if set(label.shape) <= {3}:
            for _ in label.shape:  # each contraction moves the next Cartesian axis to the end
                expected = np.tensordot(expected, ROTATION, axes=(1, 1))
            assert_close(after[name].numpy()[: len(expected)], expected, what=f"{name} of the moved molecule")


def balance(subject: Subject, name: str) -> None:
    """No force acts on an atom whose site's symmetry leaves it no direction."""
    assert_vanishes(subject.results(name).forces, what="forces")


def forces(subject: Subject, name: str) -> None:
    """F · d = (E(x - h d) - E(x + h d)) / 2h, along three random directions d."""
    atoms = STRUCTURES[name]
    directions = np.random.default_rng(1).normal(size=(3, len(atoms), 3))
    up = energies(subject.model, [displaced(atoms, STEP * direction) for direction in directions])
    down = energies(subject.model, [displaced(atoms, -STEP * direction) for direction in directions])
    along = (directions * subject.results(name).forces).sum((1, 2))
    assert_close(along, (down - up) / (2 * STEP), DIFFERENCE_ERROR, "forces against differences of the energy")


def stress(subject: Subject, name: str) -> None:
    """V σ = ∂E/∂ε for a symmetric strain ε."""
    atoms = STRUCTURES[name]
    strains = [(unit + unit.T) / 2 for unit in np.eye(9).reshape(9, 3, 3)]
    up = energies(subject.model, [transformed(atoms, np.eye(3) + STEP * strain) for strain in strains])
    down = energies(subject.model, [transformed(atoms, np.eye(3) - STEP * strain) for strain in strains])
    virial = subject.results(name).stress.ravel() * atoms.cell.volume
    assert_close(virial, (up - down) / (2 * STEP), DIFFERENCE_ERROR, "stress against differences of the energy")


def continuity(subject: Subject) -> None:
    """Forces do not jump on a path where pairs cross the cutoff and the atom farthest from the centroid changes."""
    atoms = STRUCTURES["molecule"]
    path = np.zeros((len(atoms), 3))
    path[3] = 0.7 * atoms.positions[3] / np.linalg.norm(atoms.positions[3])
    path[7] = [0.3, 0.3, -0.2]

    # Zoom in on the roughest part again and again. The differences of a continuous force shrink, and a jump stays.
    start, end = -0.5, 1.0
    for points, order in [(129, 6), *[(17, 2)] * 6]:
        times = np.linspace(start, end, points)
        along = predict(subject.model, *(displaced(atoms, time * path) for time in times)).forces.reshape(points, -1)
        assert_finite(along, "forces")
        roughness = np.abs(np.diff(along, n=order, axis=0)).max(1)
        roughest = roughness.argmax()
        start, end = times[roughest], times[roughest + order]
    before, between, after = along[roughest : roughest + 3]
    assert_close(after - between + before, between, 1e-6, "forces across a jump", floor=0)


def parting(subject: Subject) -> None:
    """Neither energy nor forces jump as the gap between two molecules passes the cutoff, or a finite reach."""
    for gap in sorted({subject.options["cutoff"], subject.reach} - {inf}):
        inside, outside = (predict(subject.model, _dimer(gap + step)) for step in (-1e-10, 1e-10))
        assert_close(outside.energy, inside.energy, 1e-8, f"energy on both sides of a gap of {gap:g} Å")
        assert_close(outside.forces, inside.forces, 1e-7, f"forces on both sides of a gap of {gap:g} Å")


def batching(subject: Subject) -> None:
    """A structure ignores the rest of its batch."""
    alone = [subject.results(name) for name in STRUCTURES]
    together = predict(subject.model, *STRUCTURES.values())
    for quantity, found in together._asdict().items():
        expected = np.concatenate([getattr(results, quantity) for results in alone])
        assert_close(found, expected, what=f"{quantity} in a batch against alone")


def wrapping(subject: Subject, name: str) -> None:
    """Moving atoms by whole cell vectors changes nothing."""
    atoms = STRUCTURES[name]
    cells = np.random.default_rng(2).integers(-4, 5, size=(len(atoms), 3)) * atoms.pbc
    moved = displaced(atoms, cells @ atoms.cell)
    _assert_same(predict(subject.model, moved), subject.results(name), name)


def cell_choice(subject: Subject, name: str) -> None:
    """The cell vectors a, b + a, c describe the same structure as a, b, c."""
    atoms = STRUCTURES[name]
    sheared = atoms.copy()
    sheared.cell[1] += sheared.cell[0]
    _assert_same(predict(subject.model, sheared), subject.results(name), name)


def supercell(subject: Subject, name: str) -> None:
    """n copies of a cell have n times its energy, and the same forces and stress."""
    atoms = STRUCTURES[name]
    repeats = np.where(atoms.pbc, [3, 2, 1], 1)
    copies = repeats.prod()
    energy, forces, stress = subject.results(name)
    expected = Results(copies * energy, np.tile(forces, (copies, 1)), stress)
    _assert_same(predict(subject.model, _without_ties(atoms.repeat(repeats))), expected, name)


def coupling(subject: Subject) -> None:
    """Bending a molecule changes the forces on another within the reach, so a long-range block is not idle."""
    gap = 0.8 * min(subject.reach, 1.5 * subject.options["cutoff"])
    left, right = apart(gap)
    bent = right.copy()
    bent.positions[bent.positions[:, 0].argmin()] += [0.1, -0.2, 0.1]
    change = predict(subject.model, left + bent).forces - predict(subject.model, left + right).forces
    assert_finite(change, "forces")
    response = np.abs(change[: len(left)]).max()
    if response < 1e-6:
        raise Violation(f"forces: they change by only {response:.3g} eV/Å when a molecule {gap:g} Å away bends.")


def additivity(subject: Subject) -> None:
    """E(A + B) = E(A) + E(B) for molecules beyond each other's reach. Coulomb's law has none, and only fades."""
    gap = BEYOND_COULOMB if subject.has_charges else _gap_beyond_reach(subject)
    left, right = apart(gap)
    together, separate = predict(subject.model, left + right), predict(subject.model, left, right)
    assert_close(together.energy, separate.energy.sum(), what=f"energy of molecules {gap:g} Å apart against their sum")
    assert_close(together.forces, separate.forces, what=f"forces in molecules {gap:g} Å apart against alone")


def vacuum(subject: Subject, name: str) -> None:
    """A molecule, wire or slab is the same in a periodic box that keeps its images out of reach.

    With charges it is so in the limit of a large box. The images' dipoles add a term in 1 / volume, and through
    induction its square.
    """
    atoms, expected = STRUCTURES[name], subject.results(name)
    length = np.linalg.norm(np.ptp(atoms.positions, axis=0)) + _gap_beyond_reach(subject)
    tolerance = EXACT
    if subject.has_charges:
        lengths = length + FAR * np.array([1, 1.5, 2])
        inverse_volumes = (lengths[0] / lengths) ** np.count_nonzero(~atoms.pbc)
        weights = np.linalg.inv(np.vander(inverse_volumes))[-1]  # of the three results, in a parabola's value at zero
        boxed = [predict(subject.model, _boxed(atoms, each)) for each in lengths]
        found = Results(*(np.tensordot(weights, values, axes=1) for values in zip(*boxed, strict=True)))
        tolerance = HIGHER_MULTIPOLES
    else:
        found = predict(subject.model, _boxed(atoms, length))
    assert_close(found.energy, expected.energy, tolerance, "energy in a box against without")
    assert_close(found.forces, expected.forces, tolerance, "forces in a box against without")


def _boxed(atoms: Atoms, length: float) -> Atoms:
    """Periodic in all directions, with cell vectors of this `length` (Å) in those that were open."""
    boxed = atoms.copy()
    boxed.cell[~atoms.pbc] = 0
    boxed.cell = boxed.cell.complete()
    boxed.cell[~atoms.pbc] *= length
    boxed.pbc = True
    boxed.positions -= boxed.positions.mean(0)
    boxed.wrap()  # so the structure lies across the box's faces
    return boxed


def _gap_beyond_reach(subject: Subject) -> float:
    return FAR if subject.reach == inf else subject.reach + 1e-6


def _dimer(gap: float) -> Atoms:
    left, right = apart(gap)
    return left + right


def _without_ties(atoms: Atoms) -> Atoms:
    """Moved by a few rounding errors, so that a kink at a symmetric point shows however the rounding falls."""
    return rattled(atoms, width=1e-14)


def _assert_equivariant(subject: Subject, name: str, matrices: list[np.ndarray]) -> None:
    energy, forces, stress = subject.results(name)
    expected = Results(
        np.tile(energy, len(matrices)),
        np.concatenate([forces @ matrix.T for matrix in matrices]),
        np.concatenate([matrix @ stress @ matrix.T for matrix in matrices]),
    )
    turned = [_without_ties(transformed(STRUCTURES[name], matrix)) for matrix in matrices]
    _assert_same(predict(subject.model, *turned), expected, name)


def _assert_same(found: Results, expected: Results, name: str) -> None:
    """Compares only what the structure has: no forces if it is balanced, and no stress if it has no volume."""
    __tracebackhide__ = True
    for quantity, values in found._asdict().items():
        assert_finite(values, quantity)
    assert_close(found.energy, expected.energy, what="energy")
    if name not in BALANCED:
        assert_close(found.forces, expected.forces, what="forces")
    if STRUCTURES[name].cell.rank == 3:
        assert_close(found.stress, expected.stress, what="stress")
