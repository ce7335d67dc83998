"""Coulomb's law for given charges and dipoles, against Madelung's constants, torch-pme and direct sums."""

from itertools import product

import numpy as np
import pytest
import torch
import torchpme
from ase import Atoms
from ase.build import bulk
from scipy.special import erf

from backbones.kernels import set_fused
from data_lmdb import InputError
from range_e3.physics.coulomb import CoulombSum, plan, plan_sums
from range_e3.testing.structures import ROTATION, STRUCTURES, displaced, transformed, water_box
from range_e3.testing.subject import batch_of

WIDTH = 1.25
SHAPES = ["molecule", "wire", "slab", "slab without a third vector", "crystal"]


def potentials(multipoles, *structures, width=WIDTH, dtype=torch.float64, fused=True):
    batch, coulomb = batch_of(*structures), CoulombSum()
    set_fused(coulomb, fused)
    return coulomb(torch.tensor(multipoles, dtype=dtype), batch, plan_sums(batch, width, dtype)).numpy()


def way(atoms, dtype=torch.float64):
    (group,) = plan_sums(batch_of(atoms), WIDTH, dtype).groups
    mesh = [] if group.mesh is None else ["exact" if group.mesh.is_exact else "spline"]
    return " and ".join(["pairs"] * group.by_pairs + mesh)


def random_multipoles(atoms, charge=0.0, dipoles=0.3, seed=0):
    multipoles = np.random.default_rng(seed).normal(size=(len(atoms), 4)) * [0.5, dipoles, dipoles, dipoles]
    multipoles[:, 0] += (charge - multipoles[:, 0].sum()) / len(atoms)
    return multipoles


def energy(multipoles, atoms, **options):
    return 0.5 * np.sum(multipoles * potentials(multipoles, atoms, **options))


def direct_energy(multipoles, atoms, images=0):
    """Each dipole is two charges, a small step apart. The sum takes so many images along each periodic vector."""
    step = 1e-3
    shift = step * multipoles[:, 1:] / 2
    sites = np.concatenate([atoms.positions, atoms.positions + shift, atoms.positions - shift]).astype(np.longdouble)
    charges = np.concatenate([multipoles[:, 0], np.full(len(atoms), 1 / step), np.full(len(atoms), -1 / step)])
    owner = np.tile(np.arange(len(atoms)), 3)
    cells = np.array(list(product(*(range(-images * periodic, images * periodic + 1) for periodic in atoms.pbc))))
    r = np.linalg.norm(sites[:, None] - sites + (cells @ atoms.cell.array)[:, None, None], axis=-1)
    r[~cells.any(1)[:, None, None] & (owner[:, None] == owner)] = np.inf
    return float(0.5 * np.sum(np.outer(charges, charges) * erf(r.astype(float) / (2**0.5 * WIDTH)) / r))


def boxed(atoms, length):
    return Atoms(atoms.numbers, atoms.positions, cell=length * np.eye(3), pbc=True)


@pytest.fixture
def only(monkeypatch):
    """Make one way of summing the cheapest."""

    def choose(name):
        monkeypatch.setattr(plan, "ALWAYS_BY_PAIRS", 0)
        if name != "pairs and exact":
            monkeypatch.setattr(plan, "PAIR_COST", np.inf)
        monkeypatch.setattr(plan, *{"spline": ("EXACT_COST", np.inf)}.get(name, ("SPLINE_COST", np.inf)))

    return choose


@pytest.mark.parametrize(
    ("crystal", "constant"),
    [(bulk("NaCl", "rocksalt", 5.64), 1.747564594633), (bulk("CsCl", "cesiumchloride", 4.12), 1.762674773071)],
    ids=["NaCl", "CsCl"],
)
@pytest.mark.parametrize("width", [0.3, 0.1])
def test_ionic_crystals_have_their_madelung_constants(crystal, constant, width):
    ions = np.array([[1.0, 0, 0, 0], [-1.0, 0, 0, 0]])
    nearest = crystal.get_distance(0, 1, mic=True)
    assert -energy(ions, crystal, width=width) * nearest == pytest.approx(constant, abs=1e-10)


@pytest.mark.parametrize(
    ("cell", "places", "constant"),
    [
        ([[6, 0, 0], [0, 0, 0], [0, 0, 0]], [[0, 0, 0], [3, 0, 0]], 2 * np.log(2)),
        ([[3, 3, 0], [3, -3, 0], [0, 0, 0]], [[0, 0, 0], [3, 0, 0]], 1.615542626713),
    ],
    ids=["chain", "square sheet"],
)
def test_so_do_a_chain_and_a_sheet_of_ions(cell, places, constant):
    atoms = transformed(Atoms("NaCl", places, cell=cell, pbc=np.any(cell, axis=1)), ROTATION)
    ions = np.array([[1.0, 0, 0, 0], [-1.0, 0, 0, 0]])
    assert -energy(ions, atoms, width=0.3) * 3 == pytest.approx(constant, abs=1e-10)


@pytest.mark.parametrize("charge", [0, 2])
@pytest.mark.parametrize("stretch", [1, 9])
def test_a_triclinic_cell_has_the_potentials_of_torch_pme(charge, stretch):
    atoms = STRUCTURES["crystal"].copy()
    atoms.cell *= stretch
    assert way(atoms) == ("exact" if stretch == 1 else "pairs and exact")
    multipoles = random_multipoles(atoms, charge, dipoles=0)
    # Its sum over waves alone, with no pairs, is that of Gaussians. It halves the potential, and its background is
    # that of point charges.
    ewald = torchpme.EwaldCalculator(torchpme.CoulombPotential(smearing=WIDTH), lr_wavelength=0.45)
    no_pairs = torch.zeros(0, 2, dtype=torch.int64), torch.zeros(0, dtype=torch.float64)
    geometry = torch.tensor(atoms.cell.array), torch.tensor(atoms.positions)
    expected = 2 * ewald(torch.tensor(multipoles[:, :1]), *geometry, *no_pairs).numpy()[:, 0]
    expected += 2 * np.pi * WIDTH**2 * charge / atoms.cell.volume
    np.testing.assert_allclose(potentials(multipoles, atoms)[:, 0], expected, atol=1e-9)


def test_dipoles_in_a_cell_have_the_energy_of_torch_pme():
    atoms = STRUCTURES["crystal"]
    multipoles = random_multipoles(atoms) * [0, 1, 1, 1]
    ewald = torchpme.CalculatorDipole(torchpme.PotentialDipole(smearing=WIDTH), lr_wavelength=0.45)
    no_pairs = torch.zeros(0, 2, dtype=torch.int64), torch.zeros(0, 3, dtype=torch.float64)
    dipoles = torch.tensor(multipoles[:, 1:])
    slopes = 2 * ewald(dipoles, torch.tensor(atoms.cell.array), torch.tensor(atoms.positions), *no_pairs)
    np.testing.assert_allclose(potentials(multipoles, atoms)[:, 1:], slopes, atol=1e-9)


@pytest.mark.parametrize("fused", [True, False])
def test_a_molecule_has_the_energy_of_a_direct_sum(fused):
    atoms = STRUCTURES["linked"] + displaced(STRUCTURES["molecule"], [0, 5, 0])
    multipoles = random_multipoles(atoms, charge=1)
    assert energy(multipoles, atoms, fused=fused) == pytest.approx(direct_energy(multipoles, atoms), abs=1e-7)


@pytest.mark.parametrize(("name", "powers"), [("wire", (2, 3)), ("slab", (1, 2, 3))])
def test_wires_and_slabs_have_the_limit_of_direct_sums(name, powers):
    atoms = STRUCTURES[name]
    multipoles = random_multipoles(atoms)
    images = 10 * np.arange(1, len(powers) + 2)
    remainders = (images[:, None] + 0.5) ** -np.array([0.0, *powers])
    limit = np.linalg.solve(remainders, [direct_energy(multipoles, atoms, count) for count in images])[0]
    assert energy(multipoles, atoms) == pytest.approx(limit, abs=2e-5)


@pytest.mark.parametrize("name", ["wire", "slab"])
def test_a_charged_wire_or_slab_ignores_how_much_room_the_mesh_leaves(name):
    atoms = STRUCTURES[name]
    multipoles = random_multipoles(atoms, charge=1)
    with_a_far_atom = atoms + Atoms("H", [[0, 15, 20]])
    found = potentials(np.vstack([multipoles, np.zeros(4)]), with_a_far_atom)
    np.testing.assert_allclose(found[:-1], potentials(multipoles, atoms), atol=1e-10)


def test_a_molecule_in_a_growing_box_tends_to_the_open_result():
    atoms = STRUCTURES["molecule"]
    multipoles = random_multipoles(atoms)
    dipole = multipoles[:, 0] @ atoms.positions + multipoles[:, 1:].sum(0)
    for length in (30, 100, 1000):
        difference = energy(multipoles, boxed(atoms, length)) - energy(multipoles, atoms)
        assert difference == pytest.approx(
            -2 * np.pi * dipole @ dipole / (3 * length**3), rel=30 / length**2, abs=1e-13
        )


@pytest.mark.parametrize("name", SHAPES[1:])
def test_the_split_into_pairs_and_mesh_changes_nothing(name, only):
    atoms = STRUCTURES[name].copy()
    atoms.cell *= 9
    atoms.positions += np.random.default_rng(0).integers(-2, 3, (4, 3)) * atoms.pbc @ atoms.cell
    multipoles = random_multipoles(atoms, charge=1)
    assert way(atoms) == "pairs and exact"
    split = potentials(multipoles, atoms)
    only("exact")
    assert way(atoms) == "exact"
    np.testing.assert_allclose(split, potentials(multipoles, atoms), atol=1e-11)


@pytest.mark.parametrize("pbc", [(0, 0, 0), (0, 1, 0), (1, 0, 1), (1, 1, 1)])
def test_the_spline_mesh_has_its_stated_accuracy(pbc, only):
    atoms = transformed(water_box(3), np.eye(3) + np.triu(np.full((3, 3), 0.2), 1))
    atoms.pbc = pbc
    multipoles = random_multipoles(atoms, charge=1)
    exact = potentials(multipoles, atoms)
    only("spline")
    assert way(atoms) == "spline"
    errors = np.linalg.norm(potentials(multipoles, atoms) - exact, axis=0) / np.linalg.norm(exact, axis=0)
    assert errors[0] < 5e-5 and errors[1:].max() < 3e-4


def test_unlike_structures_share_a_batch_in_float32_far_from_the_origin():
    structures = [STRUCTURES[name] for name in [*SHAPES, "one atom", "linked round a cell", "diamond"]]
    structures += [boxed(STRUCTURES["molecule"], 70), boxed(STRUCTURES["linear"], 90)]
    multipoles = [random_multipoles(atoms, charge=1) for atoms in structures]
    expected = np.vstack([potentials(own, atoms) for own, atoms in zip(multipoles, structures, strict=True)])
    far = [displaced(atoms, 500) for atoms in structures]
    np.testing.assert_allclose(potentials(np.vstack(multipoles), *far), expected, atol=1e-10)
    np.testing.assert_allclose(potentials(np.vstack(multipoles), *far, dtype=torch.float32), expected, atol=3e-6)


def test_large_systems_get_the_spline_mesh_and_a_hopeless_one_is_refused():
    water = water_box().repeat(5)
    assert way(water_box(2), torch.float32) == way(water_box()) == "exact"
    assert way(water, torch.float32) == "spline"
    water.pbc = False
    assert way(water, torch.float32) == "spline"
    water = water.repeat((3, 1, 1))
    water.positions[0] += 2000
    with pytest.raises(InputError, match="72,000 atoms that spans .* Å is too large"):
        way(water)
