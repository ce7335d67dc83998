"""One suite for every backbone with every long-range block."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from scipy.spatial.transform import Rotation

from backbones.kernels import set_fused
from data_lmdb import InputError, Structure, collate

BACKBONES = {
    "mace": {"backbone": "mace", "zbl": True},
    "mace-deep": {"backbone": "mace", "layers": 3, "hidden_degree": 2, "correlation": 2},
    "nequip": {"backbone": "nequip", "layers": 3},
    "nequip-parity": {"backbone": "nequip", "layers": 5, "hidden_degree": 1, "edge_degree": 1, "parity": True},
    "painn": {"backbone": "painn", "layers": 3, "radial_functions": 6, "channels": 8},  # 4 can saturate its readout
    "schnet": {"backbone": "schnet", "radial_functions": 6},
    "so3krates": {"backbone": "so3krates", "backbone_heads": 2, "radial_functions": 6},
}
BLOCKS = {
    "none": {"long_range": "none"},
    "smooth": {},
    "molecules": {"encode_molecules": True},
    "whole": {"reach": "inf", "size_gate": True},
    "paper": {"range_variant": "paper"},
    "degree-1": {"master_degree": 1},
    "degree-2": {"master_degree": 2},
    "degree-3": {"master_degree": 3},
    "cell-waves": {"master_degree": 2, "periodic_encoding": True, "solid_harmonics": True},
    "ewald": {"long_range": "ewald", "ewald_orders": (2, 1, 1), "ewald_residuals": 1},
    "p3m": {"long_range": "p3m", "mesh": (4, 3, 2), "mesh_cutoff": 3.5},
}
RIVALS = ("ewald", "p3m")
# Every backbone meets the main blocks, and the equivariant ones meet every kind of master.
MAIN = ("none", "smooth", "degree-2", *RIVALS)
MODELS = [
    (backbone, block)
    for backbone in BACKBONES
    for block in BLOCKS
    if (backbone in ("mace", "nequip") or block in MAIN if "-" not in backbone else block not in RIVALS)
]
ROTATION = Rotation.from_rotvec([0.3, -1.1, 0.7]).as_matrix()


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def model(request, build):
    backbone, block = request.param
    model = build(**BACKBONES[backbone] | BLOCKS[block])
    if getattr(model.long_range, "gate", None):  # as after training on several sizes
        model.long_range.gate.smallest, model.long_range.gate.largest = 3, 40
    return model


def rattled(atoms, seed=0):
    atoms.positions += np.random.default_rng(seed).normal(scale=0.1, size=(len(atoms), 3))
    return atoms


def crystal(pbc=True):
    """Triclinic, and so small that atoms see their own images."""
    cell = [[2.9, 0.1, 0.2], [0.7, 3.6, -0.1], [0.3, -0.6, 4.1]]
    fractions = [[0.1, 0.1, 0.05], [0.5, 0.3, 0.3], [0.2, 0.6, 0.55], [0.8, 0.8, 0.7]]
    return Atoms("COHH", scaled_positions=fractions, cell=cell, pbc=pbc)


def flat_slab():
    atoms = crystal([True, True, False])
    atoms.cell[2] = 0
    return atoms


def linked(**box):
    """Three molecules, with gaps between the cutoff and the masters' reach."""
    places = {"H2O": [0, 0, 0], "CO": [3.6, 0.3, 0], "CH4": [8.0, 0, 0.4]}
    return rattled(sum((displaced(molecule(name), place) for name, place in places.items()), Atoms(**box)))


GENERAL = {
    "linked": linked,
    "linked round a cell": lambda: linked(cell=[[12.3, 0, 0], [1, 5.3, 0], [0.5, 1, 9]], pbc=True),
    "molecule": lambda: rattled(molecule("CH3CH2OH")),
    "crystal": crystal,
    "slab": lambda: crystal([True, True, False]),
    "wire": lambda: crystal([True, False, False]),
}
SYMMETRIC = {
    "atom on the centroid": lambda: molecule("CH4"),
    "linear": lambda: molecule("CO2"),
    "C60": lambda: molecule("C60"),
    "cubic": lambda: bulk("C", "diamond", a=3.57, cubic=True),
    "one-atom fcc": lambda: bulk("C", "fcc", a=2.9),
}
SPARSE = {"one atom": lambda: Atoms("O"), "no edges": lambda: Atoms("OHC", [[0, 0, 0], [4, 0, 0], [1, 5, 1]])}
EVERY = GENERAL | SYMMETRIC | SPARSE | {"slab without a third vector": flat_slab}


def has_no_frame(model, make):
    """Equal principal moments leave the axes of Ewald MP and of the mesh arbitrary."""
    return model.config.long_range in RIVALS and make in (SYMMETRIC["atom on the centroid"], SYMMETRIC["C60"])


def each(structures):
    return pytest.mark.parametrize("make", structures.values(), ids=list(structures))


def named(*names):
    return {name: EVERY[name] for name in names}


def batch_of(*structures):
    return collate([Structure.from_atoms(atoms) for atoms in structures])


def predict(model, *structures):
    return [tensor.numpy() for tensor in model(batch_of(*structures), stress=True)]


def energies(model, structures):
    with torch.no_grad():
        return model.energy(batch_of(*structures)).numpy()


def assert_close(found, expected, tolerance=1e-10):
    assert np.isfinite(found).all()
    assert np.abs(found - expected).max() <= tolerance * max(1, np.abs(expected).max())


def transformed(atoms, matrix):
    return Atoms(atoms.numbers, atoms.positions @ matrix.T, cell=atoms.cell.array @ matrix.T, pbc=atoms.pbc)


def displaced(atoms, step):
    atoms = atoms.copy()
    atoms.positions += step
    return atoms


@each(EVERY)
@pytest.mark.parametrize("matrix", [ROTATION, -np.eye(3)], ids=["rotation", "inversion"])
def test_rotation_and_inversion(model, make, matrix):
    energy, forces, stress = predict(model, make())
    found = predict(model, transformed(make(), matrix))
    if has_no_frame(model, make):
        assert all(np.isfinite(result).all() for result in found)
        return
    assert_close(found[0], energy)
    if model.config.range_variant == "smooth" or make not in SYMMETRIC.values():  # the published encoding has kinks
        assert_close(found[1], forces @ matrix.T)
        assert_close(found[2], matrix @ stress @ matrix.T)


@each(GENERAL)
def test_translation_and_permutation(model, make):
    atoms = make()
    order = np.roll(np.arange(len(atoms))[::-1], 1)
    energy, forces, stress = predict(model, atoms)
    shift, fixed_mesh = np.array([31.7, -8.3, 12.9]), model.config.long_range == "p3m" and atoms.pbc.any()
    if fixed_mesh:  # along a periodic direction, only whole mesh steps leave it unchanged
        lattice = atoms.cell.array[atoms.pbc]
        shift += (np.array([7, -2, 5]) / model.config.mesh)[atoms.pbc] @ lattice - shift @ np.linalg.pinv(
            lattice
        ) @ lattice
    found = predict(model, displaced(atoms[order], shift))
    assert_close(found[0], energy)
    assert_close(found[1], forces[order])
    if not fixed_mesh or atoms.pbc.all():  # a slab's net force on its mesh has a lever arm
        assert_close(found[2], stress)
    assert np.abs(forces).max() > 1e-4
    assert (np.abs(forces.sum(0)).max() < 1e-10 * max(1, np.abs(forces).max())) != fixed_mesh


@each(EVERY)
def test_forces_are_the_gradient(model, make):
    if model.config.range_variant == "paper" and make in SYMMETRIC.values() or has_no_frame(model, make):
        assert np.isfinite(predict(model, make())[1]).all()  # the published encoding has kinks there
        return
    atoms, step = make(), 1e-6
    directions = np.random.default_rng(1).normal(size=(3, len(atoms), 3))
    up, down = (energies(model, [displaced(atoms, sign * step * d) for d in directions]) for sign in (1, -1))
    assert_close((directions * predict(model, atoms)[1]).sum((1, 2)), (down - up) / (2 * step), 1e-6)


@each(named("crystal", "slab", "wire", "cubic", "linked round a cell"))
def test_stress_is_the_strain_derivative(model, make):
    atoms, step = make(), 1e-6
    strains = [(unit + unit.T) / 2 for unit in np.eye(9).reshape(9, 3, 3)]
    up, down = (energies(model, [transformed(atoms, np.eye(3) + sign * step * s) for s in strains]) for sign in (1, -1))
    assert_close(predict(model, atoms)[2].ravel() * atoms.cell.volume, (up - down) / (2 * step), 1e-6)


def test_forces_jump_in_the_published_block_only(model):
    """Along this path pairs cross the cutoff and the atom farthest from the centroid changes."""
    atoms = rattled(molecule("CH3CH2OH"))
    path = np.zeros((len(atoms), 3))
    path[3], path[7] = 0.7 * atoms.positions[3] / np.linalg.norm(atoms.positions[3]), [0.3, 0.3, -0.2]

    # A continuous force changes less and less over the worst part of ever shorter intervals; a jump stays.
    low, high, largest = -0.5, 1.0, []
    for points in (129, *[17] * 6):
        times = np.linspace(low, high, points)
        forces = predict(model, *(displaced(atoms, time * path) for time in times))[1].reshape(points, -1)
        kinks = np.abs(np.diff(forces, n=6 if points > 17 else 2, axis=0)).max(1)
        worst = kinks.argmax()
        low, high = times[worst], times[worst + points - len(kinks)]
        largest.append(kinks[worst] / np.abs(forces).max())
    assert (largest[-1] > 1e-6) == (model.config.range_variant == "paper"), largest


def test_a_structure_ignores_the_rest_of_its_batch(model):
    structures = [make() for name, make in EVERY.items() if name != "C60"]
    alone = [predict(model, atoms) for atoms in structures]
    for kind, together in enumerate(predict(model, *structures)):
        assert_close(together, np.concatenate([result[kind] for result in alone]))


@each(named("crystal", "slab", "wire", "slab without a third vector", "linked round a cell"))
def test_wrapping_and_the_choice_of_cell_change_nothing(model, make):
    atoms, other = make(), make()
    other.positions += (np.random.default_rng(2).integers(-4, 5, size=(len(atoms), 3)) * atoms.pbc) @ atoms.cell
    if model.config.long_range not in RIVALS:  # their filters and mesh belong to the cell's vectors
        other.cell[1] += other.cell[0]
    for found, expected in zip(predict(model, other), predict(model, atoms), strict=True):
        assert_close(found, expected)


@each(named("crystal", "slab", "wire", "one-atom fcc", "linked round a cell"))
def test_a_supercell_has_the_multiple_of_its_cells_energy(model, make):
    atoms = make()
    repeats = np.where(atoms.pbc, [3, 2, 1], 1)
    energy, forces, stress = predict(model, atoms)
    if model.config.long_range == "p3m" and make is GENERAL["linked round a cell"]:
        with pytest.raises(InputError, match="no point of the"):
            predict(model, atoms.repeat(repeats))
        return
    found = predict(model, atoms.repeat(repeats))
    if model.config.periodic_encoding or model.config.long_range in RIVALS:  # they see the cell itself
        assert abs(found[0] - energy * repeats.prod()) > 1e-6
        return
    assert_close(found[0], energy * repeats.prod())
    if model.config.range_variant == "smooth" or atoms.pbc.all():  # copies tie for the published largest distance
        assert_close(found[1], np.tile(forces, (repeats.prod(), 1)))
        assert_close(found[2], stress)


def weight_gradients(model, *structures):
    model.train()
    try:
        loss = sum(result.square().sum() for result in model(batch_of(*structures), stress=True))
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return dict(zip(dict(model.named_parameters()), gradients, strict=True))
    finally:
        model.eval()


@each(SYMMETRIC | SPARSE)
def test_weight_gradients_are_finite_in_degenerate_structures(model, make):
    assert all(gradient.isfinite().all() for gradient in weight_gradients(model, make()).values())


def test_every_parameter_has_a_gradient(model):
    gradients = weight_gradients(model, GENERAL["molecule"](), crystal())
    assert [name for name, gradient in gradients.items() if gradient.abs().max() < 1e-12] == []


def test_the_plain_path_gives_the_same_numbers(model):
    structures = [GENERAL["molecule"](), crystal(), linked(), Atoms("O")]

    def results():
        return [
            *predict(model, *structures),
            *predict(model, Atoms("O")),
            *weight_gradients(model, *structures).values(),
        ]

    fused = results()
    set_fused(model, False)
    try:
        for found, expected in zip(results(), fused, strict=True):
            assert_close(np.asarray(found), np.asarray(expected))
    finally:
        set_fused(model, True)


@pytest.mark.parametrize("distance", [4.2, 25])
def test_only_long_range_blocks_couple_molecules_beyond_the_cutoff_and_only_within_their_reach(model, distance):
    waters = molecule("H2O") + displaced(transformed(molecule("H2O"), ROTATION), [distance, 0.3, 0])
    bent = waters.copy()
    bent.positions[5] += [0.2, -0.1, 0.1]
    response = np.abs(predict(model, bent)[1][:3] - predict(model, waters)[1][:3]).max()
    coupled = model.config.long_range != "none" and distance < model.long_range.reach
    assert response > 1e-6 if coupled else response < 1e-12


@pytest.mark.parametrize("backbone", ["mace", "nequip", "painn", "schnet", "so3krates"])
def test_float32_is_precise_far_from_the_origin_and_casts_up_exactly(build, backbone):
    model, atoms = build(dtype="float32", **BACKBONES[backbone]), GENERAL["molecule"]()
    single = predict(model, displaced(atoms, 500))
    double = predict(model.double(), atoms)
    assert_close(single[0], double[0], 1e-5)
    assert np.abs(single[1] - double[1]).max() < 2e-5 * np.abs(double[1]).max()
    assert_close(predict(model, transformed(atoms, ROTATION))[1], double[1] @ ROTATION.T)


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
    ],
    ids=str,
)
def test_every_flag_keeps_invariance_and_leaves_no_parameter_unused(build, options):
    model, atoms = build(fused=False, **options), GENERAL["molecule"]()
    assert_close(predict(model, transformed(atoms, -ROTATION))[1], predict(model, atoms)[1] @ -ROTATION.T)
    assert all(gradient.abs().max() > 1e-12 for gradient in weight_gradients(model, atoms).values())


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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(build):
    model, batch = build(zbl=True), batch_of(GENERAL["molecule"](), crystal(), linked())
    expected = model(batch, stress=True)
    for found, wanted in zip(model.cuda()(batch.to("cuda"), stress=True), expected, strict=True):
        assert_close(found.cpu().numpy(), wanted.numpy())
