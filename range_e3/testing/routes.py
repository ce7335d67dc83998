"""A model must be trainable, and every faster way to run it must give the numbers of plain torch in float64."""

import copy
import tempfile
from pathlib import Path

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress

from range_e3 import Calculator, ForceField, freeze, load, save
from range_e3.testing.comparisons import EXACT, Violation, assert_close, assert_finite, assert_vanishes
from range_e3.testing.structures import ROTATION, STRUCTURES, displaced, rattled, transformed
from range_e3.testing.subject import Results, Subject, predict, weight_gradients

FLOAT32_ERROR = 1e-4  # of the largest value
CANCELLATION = 10  # stress is a sum over pairs that mostly cancel, so it may be off by this much more
TAPE_CALLS = 14  # a calculator records a tape before this many calls, and replays it for the last few
MIXED = tuple(STRUCTURES[name] for name in ("molecule", "crystal", "linked", "one atom"))


def finite_gradients(subject: Subject, name: str) -> None:
    """Training on a degenerate structure gives no NaN, as the length of a zero vector would."""
    for weight, gradient in weight_gradients(subject.model, STRUCTURES[name]).items():
        assert_finite(gradient, f"gradient of {weight}")


def used_weights(subject: Subject) -> None:
    """Every weight has a gradient."""
    gradients = weight_gradients(subject.model, *MIXED)
    unused = [name for name, gradient in gradients.items() if np.abs(gradient).max() < 1e-12]
    if unused:
        raise Violation(f"These weights have no gradient: {', '.join(unused)}.")


def kernels(subject: Subject) -> None:
    """Fused kernels give the results and the weights' gradients of plain torch, also without a single pair."""
    _assert_same(predict(subject.model, *MIXED), predict(subject.plain, *MIXED), EXACT, "with fused kernels")

    alone = STRUCTURES["one atom"]  # a model may rightly give it no energy, so only the difference tells anything
    difference = predict(subject.model, alone).energy - predict(subject.plain, alone).energy
    assert_vanishes(difference, what="change in one atom's energy with fused kernels")

    gradients = weight_gradients(subject.model, *MIXED)
    for name, plain in weight_gradients(subject.plain, *MIXED).items():  # `used_weights` holds that none is zero
        allowed = EXACT * max(1, np.abs(plain).max())
        assert_vanishes(gradients[name] - plain, allowed, f"change in the gradient of {name} with fused kernels")


def float32(subject: Subject) -> None:
    """Float32 is precise, even 500 Å from the origin, and leaves no rounded constant in a model that is cast up."""
    far = [displaced(atoms, 500) for atoms in MIXED]
    _assert_same(predict(subject.single, *far), predict(subject.plain, *far), FLOAT32_ERROR, "in float32")

    cast, atoms = copy.deepcopy(subject.single).double(), STRUCTURES["molecule"]
    turned = predict(cast, transformed(atoms, ROTATION)).forces
    assert_close(turned, predict(cast, atoms).forces @ ROTATION.T, what="forces under rotation after model.double()")


def tables(subject: Subject) -> None:
    """A frozen float32 model, whose radial networks are splines, is as precise."""
    frozen = freeze(subject.single)
    _assert_same(predict(frozen, *MIXED), predict(subject.plain, *MIXED), FLOAT32_ERROR, "with spline tables")


def calculator(subject: Subject) -> None:
    """A calculator with all its defaults stays right as the atoms move, also once it replays a tape."""
    ase_calculator, atoms = Calculator(subject.single), STRUCTURES["linked round a cell"]
    # The steps are so small that the pairs stay, and so large that a stale result would show.
    steps = [rattled(atoms, seed, width=0.01) for seed in range(TAPE_CALLS)]
    found_energies, found_forces = [], []
    for step in steps:
        found_forces.append(ase_calculator.get_forces(step))
        found_energies.append(ase_calculator.get_potential_energy(step))
    expected = predict(subject.plain, *steps)
    assert_close(found_energies, expected.energy, FLOAT32_ERROR, "energy from the calculator")
    assert_close(np.concatenate(found_forces), expected.forces, FLOAT32_ERROR, "forces from the calculator", floor=0)
    last_stress = voigt_6_to_full_3x3_stress(ase_calculator.get_stress(steps[-1]))
    assert_close(last_stress, expected.stress[-1], CANCELLATION * FLOAT32_ERROR, "stress from the calculator", floor=0)


def model_file(subject: Subject) -> None:
    """A model that is saved and loaded gives the same results."""
    _assert_same(predict(_reloaded(subject.model), *MIXED), predict(subject.model, *MIXED), EXACT, "after loading")


def _reloaded(model: ForceField) -> ForceField:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        save(model, path)
        return load(path)


def _assert_same(found: Results, expected: Results, tolerance: float, route: str) -> None:
    __tracebackhide__ = True
    assert_close(found.energy, expected.energy, tolerance, f"energy {route}")
    assert_close(found.forces, expected.forces, tolerance, f"forces {route}", floor=0)
    assert_close(found.stress, expected.stress, CANCELLATION * tolerance, f"stress {route}", floor=0)
