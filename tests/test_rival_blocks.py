"""Ewald message passing and Neural P3M against direct sums."""

from itertools import product

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule

import range_e3
from data_lmdb import InputError, Structure, collate, open_data
from range_e3.long_range.p3m.block import MeshConvolution
from range_e3.long_range.p3m.mesh import PADDING, SHARPNESS, SOFTENING, mesh_pairs

CELL = np.array([[3.9, 0.1, 0.2], [0.7, 4.6, -0.1], [0.3, -0.6, 5.1]])


def ethanol(**options):
    atoms = molecule("CH3CH2OH", **options)
    atoms.rattle(0.1, seed=1)
    return atoms


def batch_of(*structures):
    return collate([Structure.from_atoms(atoms) for atoms in structures])


def principal_coordinates(atoms):
    centred = atoms.positions - atoms.positions.mean(0)
    return centred @ np.linalg.svd(centred)[2].T


@pytest.mark.parametrize(("cutoff", "waves"), [(0.6, 61), (0.4, 16), (0.2, 3)])
def test_wave_vectors_on_the_sphere_are_kept(build, cutoff, waves):
    assert len(build(long_range="ewald", ewald_cutoff=cutoff).long_range.open_orders) == waves


@torch.no_grad()
def test_ewald_messages_are_the_direct_pair_sum(build):
    ewald = build(long_range="ewald", ewald_orders=(1, 2, 1)).long_range
    structures = [ethanol(), ethanol(cell=CELL, pbc=True)[:5], molecule("CH3CHO")]
    z = torch.randn(21, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    block = ewald.blocks["0"]
    found = block.messages(z, ewald.start(batch_of(*structures), None, None)).numpy()
    up = block.up.weight.numpy() / 8**0.5

    expected = []
    for atoms, own in zip(structures, z.split([9, 5, 7]), strict=True):
        if atoms.pbc.any():
            r, damping = atoms.positions, np.ones(len(atoms))
            k = np.array(list(product((-1, 0, 1), range(-2, 3), (-1, 0, 1)))[:22]) @ atoms.cell.reciprocal() * 2 * np.pi
            down = ewald.cell_filter.numpy()
        else:
            r = principal_coordinates(atoms)
            damping = np.sinc(0.2 * r / 2 / np.pi).prod(1)
            k = 0.2 * np.array([n for n in product(range(-3, 4), repeat=3) if n > (0, 0, 0) and np.dot(n, n) <= 9])
            u = np.linalg.norm(k, axis=1, keepdims=True) / 0.7
            basis = np.exp(-0.5 * ((u - np.linspace(0, 1, 48)) * 47) ** 2) * (1 - 21 * u**5 + 35 * u**6 - 15 * u**7)
            down = basis @ ewald.open_filter.weight.numpy()
        cosines = np.cos((r[:, None] - r[None]) @ k.T)
        expected.append(0.01 * np.einsum("i,j,kc,jc,ijk->ic", damping, damping, down @ up, own.numpy(), cosines))
    np.testing.assert_allclose(found, np.concatenate(expected), rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("mesh", [(4, 3, 2), (3, 1, 5)])
@torch.no_grad()
def test_the_mesh_operator_is_a_direct_circular_convolution(mesh):
    convolution = MeshConvolution(mesh, 3).double()
    pbc = torch.tensor([[True] * 3, [False] * 3, [True, False, True]])
    u = torch.randn(3, *mesh, 3, dtype=torch.float64)
    expected, points = torch.zeros_like(u), list(np.ndindex(mesh))
    for structure, p, q in product(range(3), points, points):
        mirrors = list(product(*([1] if periodic else [1, -1] for periodic in pbc[structure])))
        kernel = sum(convolution.weight[tuple(np.multiply(signs, np.subtract(p, q)) % mesh)] for signs in mirrors)
        expected[structure][p] += u[structure][q] @ kernel * convolution.scale / len(mirrors) ** 0.5
    torch.testing.assert_close(convolution(u, pbc), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("periodic", [False, True])
def test_mesh_pairs_match_brute_force(periodic):
    atoms, mesh, cutoff = ethanol(cell=CELL, pbc=periodic), (4, 3, 2), 4.5 if periodic else 2.0
    fractions = (np.array(list(np.ndindex(mesh))) + 0.5) / mesh
    if periodic:
        r, points = atoms.positions, np.concatenate([fractions + n for n in product(range(-3, 4), repeat=3)]) @ CELL
    else:
        r = principal_coordinates(atoms)
        high, low = (sign * (np.log(np.exp(sign * SHARPNESS * r).sum(0)) / SHARPNESS + PADDING) for sign in (1, -1))
        points = low + fractions * (high - low)
    found = mesh_pairs(batch_of(Atoms("O"), atoms), mesh, cutoff)
    for atom, distances in enumerate(np.linalg.norm(r[:, None] - points, axis=2), start=1):
        expected = np.sort(np.sqrt(distances[distances < cutoff] ** 2 + SOFTENING))
        np.testing.assert_allclose(found.distance[found.atom == atom].sort().values, expected, rtol=1e-12)
    assert set(found.point[found.atom > 0].tolist()) == set(range(24, 48))


@pytest.mark.parametrize("block", ["ewald", "p3m"])
def test_a_rival_block_can_be_attached_to_a_trained_model_without_changing_it(build, block):
    local, batch = build(long_range="none"), batch_of(ethanol())
    attached = range_e3.attach_masters(local, long_range=block)
    for found, expected in zip(attached(batch)[:2], local(batch)[:2], strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "options", [{"mesh": (3, 3)}, {"mesh": (3, 0, 3)}, {"mesh": (99, 99, 99)}, {"ewald_orders": (0, 0, 0)}], ids=str
)
def test_impossible_grids_are_refused(options):
    with pytest.raises(InputError, match="three numbers that make a grid"):
        range_e3.ModelConfig(long_range="p3m" if "mesh" in options else "ewald", **options)


def test_training_gives_a_long_cell_a_mesh_that_reaches_every_atom(run, shared, tmp_path):
    path, small = shared / "data/aumgo/input.data", ["--model.backbone", "schnet", "--model.channels", 4]
    flags = ["--model.long_range", "p3m", "--model.cutoff", 3, "--train.epochs", 1, "--train.fused", "false"]
    assert run("train", "--data.train", path, "--out", tmp_path, *small, *flags)[0] == 0
    mesh, batch = range_e3.load(tmp_path).config.mesh, collate(open_data(path))
    assert mesh == (3, 3, 7) and len(mesh_pairs(batch, mesh, 4.0).atom.unique()) == len(batch.numbers)
