"""What tensors add to masters. test_physics.py holds them to the symmetries."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from e3nn import o3
from torch.utils._python_dispatch import TorchDispatchMode

import range_e3
from backbones import Edges, LayerOutput
from data_lmdb import InputError, Structure, collate
from range_e3.analysis.additivity import additivity_errors
from range_e3.long_range.masters.aggregate import Alpha
from range_e3.long_range.masters.cell_waves import cell_waves
from range_e3.long_range.masters.sharing import Sharing
from range_e3.long_range.masters.tensors import MasterTensors


def batch_of(*structures):
    return collate([Structure.from_atoms(atoms) for atoms in structures])


def twisted(angle):
    """Two CH2 groups on one axis, too far apart to share an edge."""
    left, right = (Atoms("CH2", [[0, 0, z], [0.9, 0, 1.1 * z], [-0.9, 0, 1.1 * z]]) for z in (-6, 6))
    right.rotate(angle, "z")
    return left + right


@pytest.mark.parametrize("backbone", ["mace", "nequip"])
@pytest.mark.parametrize("degree", [0, 1, 2, 3])
def test_a_twist_between_distant_groups_needs_degree_two(build, backbone, degree):
    model = build(backbone=backbone, master_degree=degree, reach="inf")
    energy = model(batch_of(twisted(0), twisted(70), twisted(180))).energy
    assert abs(energy[2] - energy[0]) < 1e-12
    assert abs(energy[1] - energy[0]) > 1e-6 if degree >= 2 else abs(energy[1] - energy[0]) < 1e-12


@pytest.mark.parametrize("bounded", [False, True])
def test_tensors_follow_their_equations(bounded):
    torch.manual_seed(0)
    options = {"masters": 3, "heads": 2, "tensor_channels": 6, "master_channels": 8, "solid_harmonics": True}
    config = range_e3.ModelConfig(master_degree=2, bounded_tensors=bounded, **options).block_options
    irreps = o3.Irreps("5x1o + 5x2e")
    block = MasterTensors(config, o3.Irreps("4x0e + 7x1o"), irreps, 0, 5.0, 1.0, 1.0).double()
    structure = torch.tensor([0, 0, 0, 1, 1])
    sharing = Sharing(batch_of(molecule("H2O"), molecule("CO")), None)
    shapes = [(5, 4), (5, 3), (5, 3, 2), (5, 4, 2), (2, 3, 1), (5, 3, 7)]
    scalars, direction, alpha, beta, gate, vectors = (torch.randn(shape).double() for shape in shapes)
    environment = {irrep: torch.randn(5, irrep.dim, 5).double() for _, irrep in irreps}
    vector = irreps[0].ir

    atoms = block.describe_atoms(LayerOutput({}, environment), scalars, scalars, direction, Edges(None, None, None))
    tensors, to_masters = block.aggregate(atoms, Alpha(alpha, torch.ones(2 * 3, 2).double(), sharing))
    features, to_atoms = block.broadcast(atoms, beta, tensors, gate, structure, {vector: vectors})

    gates, products, overlaps, fields = block.gates(scalars).reshape(5, 2, 2, 2, 6), [], [], []
    gates = 4 * torch.tanh(gates / 4) if bounded else gates
    alpha, beta, member = alpha.repeat_interleave(3, 2), beta.repeat_interleave(3, 2), torch.eye(2).double()[structure]
    for n, (irrep, projected) in enumerate(block.project(environment).items()):
        solid = o3.spherical_harmonics(irrep.l, direction, False, "component")[:, :, None]
        source, probe = (
            (1 + gates[:, None, role, 0, n]) * part + gates[:, None, role, 1, n] * solid
            for role, part in enumerate(projected.chunk(2, dim=2))
        )
        pooled = torch.einsum("is,iIc,imc->sImc", member, alpha, source)
        products.append((pooled * block.partner.maps[str(irrep)](pooled)).sum(2).asinh())
        field = torch.einsum("is,sI,iIc,sImc->imc", member, gate[..., 0], beta[:, :3], pooled)
        fields.append(field / (1 + field.square().mean(1, keepdim=True)).sqrt() if bounded else field)
        overlap = (fields[-1] * probe).sum(1) / irrep.dim**0.5
        overlaps.append(overlap.asinh() if bounded else overlap)
        torch.testing.assert_close(tensors[irrep], pooled)
    torch.testing.assert_close(to_masters, block.to_masters(torch.cat(products, -1)))
    torch.testing.assert_close(to_atoms, block.to_atoms(torch.cat(overlaps, -1)))
    torch.testing.assert_close(features[vector], vectors + block.write_back.maps["1o"](fields[0]))


def test_what_tensors_add_stays_small_however_large_the_features_grow():
    """Powers of them would multiply from layer to layer, until a long run overflows."""
    torch.manual_seed(0)
    config = range_e3.ModelConfig(master_degree=2, solid_harmonics=True).block_options
    irreps = o3.Irreps("5x1o + 5x2e")
    block = MasterTensors(config, o3.Irreps("4x0e + 7x1o"), irreps, 0, 5.0, 1.0, 1.0)
    huge, vector = 1e6, irreps[0].ir
    scalars = huge * torch.randn(3, 4)
    local = LayerOutput({}, {irrep: huge * torch.randn(3, irrep.dim, 5) for _, irrep in irreps})
    alpha = Alpha(torch.rand(3, 2, 4), torch.ones(2, 4), Sharing(batch_of(molecule("H2O")), None))

    atoms = block.describe_atoms(local, scalars, scalars, torch.randn(3, 3), Edges(None, None, None))
    tensors, to_masters = block.aggregate(atoms, alpha)
    beta, fragment = torch.rand(3, 3, 4), torch.zeros(3, dtype=torch.int64)
    features, to_atoms = block.broadcast(atoms, beta, tensors, None, fragment, {vector: torch.zeros(3, 3, 7)})
    assert features[vector].abs().max() < 10
    assert to_atoms.abs().max() < 200
    assert to_masters.abs().max() < 200


class Elements(TorchDispatchMode):
    """Counts the numbers that all operations produce."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self.count += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


def test_work_is_linear_in_atoms(build):
    model, counts = build(master_degree=3, fused=False), []
    for waters in (20, 40, 60):
        row = molecule("H2O", cell=[2.5, 9, 9]).repeat((waters, 1, 1))
        with Elements() as elements:
            model(batch_of(row))
        counts.append(elements.count)
    assert counts[2] - counts[1] == pytest.approx(counts[1] - counts[0], rel=0.02)


def test_cell_waves_are_a_pair_sum_over_the_longest_waves():
    cell = np.array([[9.0, 0, 0], [14, 7, 0], [2, -3, 16]])
    atoms = Atoms("H4", np.random.default_rng(0).uniform(-20, 20, (4, 3)), cell=cell, pbc=True)
    orders = np.stack(np.meshgrid(*[np.arange(-12, 13)] * 3), -1).reshape(-1, 3)
    waves = orders[orders.any(1)] @ np.linalg.inv(cell).T
    u = np.linalg.norm(waves, axis=1, keepdims=True) * atoms.cell.volume ** (1 / 3) / 3
    windows = np.exp(-0.5 * (6 * u - np.arange(1, 7)) ** 2) * (1 - 28 * u**6 + 48 * u**7 - 21 * u**8) * (u < 1)
    expected = np.cos(2 * np.pi * (atoms.positions[:, None] - atoms.positions) @ waves.T).mean(1) @ windows / 4
    found = cell_waves(batch_of(molecule("H2"), atoms)).numpy()
    np.testing.assert_allclose(found[2:], expected, atol=1e-10)
    assert not found[:2].any()


@pytest.mark.parametrize("encoded", [False, True])
def test_in_a_box_only_the_periodic_encoding_sees_a_separation(build, encoded):
    def dimer(distance):
        return Atoms("OHOH", [[0, 0, 0], [0, 0, 1], [distance, 0, 0], [distance, 1, 0]], cell=[20] * 3, pbc=True)

    near, far = build(periodic_encoding=encoded)(batch_of(dimer(5), dimer(7))).energy
    assert abs(near - far) > 1e-6 if encoded else abs(near - far) < 1e-12


@pytest.mark.parametrize("backbone", ["mace", "nequip"])
@pytest.mark.parametrize("degree", [0, 2])
def test_attached_masters_begin_as_the_identity(build, backbone, degree):
    local, batch = build(backbone=backbone, long_range="none"), batch_of(molecule("CH3OH"))
    model = range_e3.attach_masters(local, master_degree=degree, heads=2, master_channels=8)
    assert model.config.master_degree == degree and model.long_range.blocks
    assert all(map(torch.equal, model(batch)[:2], local(batch)[:2]))


def test_masters_that_cannot_be_attached_are_refused(build):
    with pytest.raises(InputError, match="already"):
        range_e3.attach_masters(build())
    with pytest.raises(InputError, match="identity"):
        range_e3.attach_masters(build(long_range="none"), range_variant="paper")
    with pytest.raises(InputError, match="channels is 9, but the trained model has 4"):
        range_e3.attach_masters(build(long_range="none"), channels=9)


def test_the_additivity_error_is_that_of_two_molecules_against_their_sum(build):
    water = [Structure.from_atoms(molecule("H2O"))]
    assert additivity_errors(build(long_range="none"), water, gap=3.0).metrics()["energy_rmse"] < 1e-12

    assert additivity_errors(build(), water, gap=4.5).metrics()["energy_rmse"] < 1e-12

    model, pair = build(reach="inf"), molecule("H2O", cell=[10, 0, 0]).repeat((2, 1, 1))
    alone, together = model(batch_of(molecule("H2O"), pair)).energy
    assert additivity_errors(model, water, gap=10.0).metrics()["energy_mae"] == pytest.approx(abs(together - 2 * alone))
