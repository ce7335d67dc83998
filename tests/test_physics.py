"""The installed physics suite on the built-in models, and the laws that hold for some of them only."""

from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms
from small_models import BACKBONES, small

from range_e3.testing import Exemption, PhysicsSuite, Subject, assert_close, perturb
from range_e3.testing.routes import MIXED
from range_e3.testing.structures import (
    PERIODIC,
    ROTATION,
    STRUCTURES,
    SYMMETRIC,
    apart,
    displaced,
    rattled,
    transformed,
)
from range_e3.testing.subject import batch_of, predict, weight_gradients

BLOCKS = {
    "none": {"long_range": "none"},
    "smooth": {},
    "molecules": {"encode_molecules": True},
    "long_reach": {"reach": 7.0},
    "whole": {"reach": "inf", "size_gate": True},
    "paper": {"range_variant": "paper"},
    "degree_1": {"master_degree": 1},
    "degree_2": {"master_degree": 2},
    "shells": {"centroid_shells": 6},
    "degree_3": {"master_degree": 3},
    "cell_waves": {"master_degree": 2, "periodic_encoding": True, "solid_harmonics": True},
    "ewald": {"long_range": "ewald", "ewald_orders": (2, 1, 1), "ewald_residuals": 1},
    "p3m": {"long_range": "p3m", "mesh": (4, 3, 2), "mesh_cutoff": 3.5},
    "charges": {"long_range": "none", "electrostatics": True, "induction": False},
    "induced": {"master_degree": 1, "electrostatics": True},
    "screened": {"electrostatics": True, "permittivity": 1.8, "smearing": 0.9, "atomic_dipoles": False},
}
# Each network meets no block, invariant masters, equivariant masters and both rivals.
GRID = {
    "mace": ("none", "smooth", "paper", "ewald", "p3m", "screened"),
    "octupole_mace": ("long_reach",),
    "deep_mace": ("degree_2",),
    "density_mace": ("smooth",),
    "nonlinear_mace": ("degree_1",),
    "nequip": ("none", "molecules", "cell_waves", "ewald", "p3m"),
    "parity_nequip": ("degree_3",),
    "painn": ("none", "whole", "degree_1", "ewald", "p3m", "induced"),
    "schnet": ("none", "smooth", "degree_2", "ewald", "p3m", "charges"),
    "so3krates": ("none", "shells", "degree_2", "ewald", "p3m"),
}
RIVALS = ("*-ewald", "*-p3m")
WITHOUT_FRAGMENTS = ("*-whole", "*-paper", "*-cell_waves")
EXEMPTIONS = [
    Exemption(
        checks=("additivity", "vacuum"),
        models=(*WITHOUT_FRAGMENTS, *RIVALS),
        reason="The block's reach is infinite: it looks at the structure as a whole.",
    ),
    Exemption(
        checks="supercell",
        models=("*-cell_waves", *RIVALS),
        match="energy|no point of the",
        reason="The encoding, the filters or the mesh belong to the cell.",
    ),
    Exemption(
        checks="cell_choice",
        models=RIVALS,
        structures=("crystal", "slab*", "linked round a cell"),
        reason="The filters and the mesh follow the periodic cell vectors.",
    ),
    Exemption(
        checks="balance",
        models=RIVALS,
        structures="diamond",
        reason="The filters and the mesh have less symmetry than a cubic cell.",
    ),
    Exemption(
        checks=("rotation", "inversion", "forces"),
        models=RIVALS,
        structures=("methane", "cube"),
        reason="Equal principal moments leave the axes arbitrary, and nearly equal ones are refused.",
    ),
    Exemption(
        checks=("translation", "balance"),
        models="*-p3m",
        structures=(*PERIODIC, "one-atom fcc"),
        reason="Along a periodic direction the mesh stays where it is, and pulls on the atoms.",
    ),
    Exemption(
        checks="continuity",
        models="*-paper",
        reason="The published block has LeakyReLU, and scales its encoding by the largest distance.",
    ),
    Exemption(
        checks=("rotation", "inversion"),
        models="*-paper",
        structures=SYMMETRIC,
        match="^forces",
        reason="The published encoding has a kink where atoms tie for the largest distance.",
    ),
    Exemption(
        checks="forces",
        models="*-paper",
        structures=("methane", "cube"),
        reason="Central differences miss that kink's mean slope where more than two atoms tie.",
    ),
    Exemption(
        checks="supercell",
        models="*-paper",
        structures=("slab", "wire"),
        match="^forces",
        reason="The copies of an atom tie for the largest distance.",
    ),
]


class TestBuiltInModels(PhysicsSuite):
    models = {
        f"{backbone}-{block}": small(**BACKBONES[backbone], **BLOCKS[block])
        for backbone, blocks in GRID.items()
        for block in blocks
    }
    exemptions = EXEMPTIONS

    @staticmethod
    def prepare(model):
        perturb(model)
        if getattr(model.long_range, "gate", None):  # as after training on several sizes
            model.calibration = replace(model.calibration, atom_range=[3, 40])
            model.long_range.gate.smallest, model.long_range.gate.largest = 3, 40


def subject_of(name):
    return TestBuiltInModels.subject(name)


def models_with(*blocks):
    return pytest.mark.parametrize("name", [name for name in TestBuiltInModels.models if name.endswith(blocks)])


@models_with("p3m")
@pytest.mark.parametrize("structure", ["crystal", "slab", "wire"])
def test_a_mesh_keeps_translations_by_its_own_steps_and_along_open_directions(name, structure):
    subject, atoms = subject_of(name), STRUCTURES[structure]
    lattice, anywhere = atoms.cell.array[atoms.pbc], np.array([31.7, -8.3, 12.9])
    across = anywhere - anywhere @ np.linalg.pinv(lattice) @ lattice
    along = (np.array([7, -2, 5]) / BLOCKS["p3m"]["mesh"])[atoms.pbc] @ lattice
    found, expected = predict(subject.model, displaced(atoms, across + along)), subject.results(structure)
    assert_close(found.energy, expected.energy)
    assert_close(found.forces, expected.forces)
    if atoms.pbc.all():  # a slab's net force on its mesh has a lever arm
        assert_close(found.stress, expected.stress)


@models_with("whole", "paper", "cell_waves", "ewald")
def test_an_infinite_reach_couples_molecules_far_apart(name):
    (left, right), model = apart(25), subject_of(name).model
    before, after = (predict(model, left + other).forces[:3] for other in (right, rattled(right, seed=1)))
    assert np.abs(after - before).max() > 1e-6


@pytest.mark.parametrize("backbone", ["mace", "nequip", "painn", "schnet", "so3krates"])
def test_default_masters_are_more_precise_in_float32_than_the_suite_asks(backbone):
    subject, atoms = Subject(small(**BACKBONES[backbone])), STRUCTURES["molecule"]
    single, double = predict(subject.single, displaced(atoms, 500)), predict(subject.plain, atoms)
    assert_close(single.energy, double.energy, 1e-5)
    assert_close(single.forces, double.forces, 2e-5, floor=0)


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": False},
        {"size_gate": True},
        {"bounded_scores": False, "direct_path": False},
        {"self_loop": False},
        {"masters": 1},
        {"masters": 1, "self_loop": False},
        {"range_layers": [0]},
        {"range_layers": [1], "range_variant": "paper", "residual": True},
        {"smooth_radius": False, "encoded_values": False},
        {"master_degree": 2, "masters": 1, "self_loop": False, "encoding": False},
        {"master_degree": 2, "tensor_write_back": False, "range_variant": "paper"},
        {"master_degree": 3, "edge_degree": 0},
        {"layers": 1},
        {"hidden_degree": 0, "correlation": 1},
        {"hidden_degree": 3, "edge_degree": 1, "layers": 3},
        {"edge_degree": 0},
        {"backbone": "nequip", "hidden_degree": 3, "edge_degree": 1, "layers": 3, "parity": True},
        {"charge_input": True, "spin_input": True},
        {"backbone": "painn", "layers": 1, "master_degree": 1},
        {"backbone": "so3krates", "layers": 1, "edge_degree": 1, "master_degree": 3},
        {"backbone": "schnet", "range_variant": "paper"},
        {"long_range": "p3m", "range_layers": [0]},
        {"first_residual": False, "envelope_power": 3, "readout_channels": 3},
        {"interaction": "density", "late_envelope": True, "radial_functions": 2, "bessel_frequencies": (0.9, 2.2)},
        {"interaction": "nonlinear", "edge_degree": 0, "layers": 1},
        {"smooth_scores": False, "absolute_lengths": False, "residual": False},
        {"long_range": "ewald", "ewald_cutoff": 0.9, "ewald_spacing": 0.3},
    ],
    ids=str,
)
def test_every_other_option_keeps_invariance_and_leaves_no_parameter_unused(build, options):
    model, atoms = build(fused=False, **options), STRUCTURES["molecule"]
    assert_close(predict(model, transformed(atoms, -ROTATION)).forces, predict(model, atoms).forces @ -ROTATION.T)
    structures = MIXED if options.get("long_range") == "ewald" else [atoms]  # it has filters for cells too
    gradients = weight_gradients(model, *structures)
    assert [name for name, gradient in gradients.items() if np.abs(gradient).max() < 1e-12] == []


def test_an_atom_alone_has_exactly_its_given_energy_and_leaves_smoothly(build):
    model = build()
    model.calibration = replace(
        model.calibration, reference_energies=[-13.6, -1e3, -2e3], binding_energies=[-3, -7, -5]
    )
    dimers = [Atoms("OH", [[0, 0, 0], [0, 0, distance]]) for distance in (3.5, 2.9999, 2.5, 2.5 + 1e-6, 2.5 - 1e-6)]
    model.calibration = replace(model.calibration, state_energies=[7, 2, 0.5])
    energy, forces, _ = predict(model, Atoms("H", info={"spin": 2}), *dimers)
    assert energy[:2].tolist() == [-13.6, -2013.6]
    assert abs(energy[2] + 2013.6) < 1e-8 and abs(energy[3] + 2013.6) > 0.1
    assert_close(forces[6, 2], (energy[5] - energy[4]) / 2e-6, 1e-6)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu(build):
    model, batch = build(zbl=True), batch_of(*MIXED)
    expected = model(batch, stress=True)
    for found, wanted in zip(model.cuda()(batch.to("cuda"), stress=True), expected, strict=True):
        assert_close(found.cpu().numpy(), wanted.numpy())
