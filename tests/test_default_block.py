"""The default masters against a dense statement of their equations."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from dense_masters import DenseGeometry, dense_block
from e3nn.o3 import Irreps

from backbones import SCALAR, LayerOutput
from backbones.base import VECTOR
from backbones.kernels import set_fused
from data_lmdb import Structure, collate, find_pairs
from range_e3 import ModelConfig
from range_e3.long_range import Range
from range_e3.long_range.masters import network
from range_e3.long_range.masters.encoding import Encoding
from range_e3.long_range.masters.placement import Placement
from range_e3.long_range.masters.recording import recorded_attention

CUTOFF, REACH = 2.6, 4.6  # fragments join within 3.07 Å


def molecules(places, **box):
    atoms = Atoms(**box)
    for name, place in zip(("H2O", "CH4", "CO", "H2O", "H2"), places, strict=False):
        atoms += Atoms(molecule(name).numbers, molecule(name).positions + place)
    atoms.rattle(0.05)
    return atoms


def wrapped(atoms):
    atoms.wrap()
    return atoms


STRUCTURES = {
    "one molecule": molecules([[0, 0, 0]]),
    "a chain, and one far away": molecules([[0, 0, 0], [4.6, 0, 0], [9, 1, 0], [30, 0, 0]]),
    "breaking bonds": Atoms(
        "OHOCC", [[0, 0, 0], [1.4, 0, 0], [2.85, 0.2, 0], [0, 4, 0], [2.2, 4, 0]], cell=[4.5, 9, 9], pbc=True
    ),
    "a ring": molecules([[0, 0, 0], [4.7, 0, 0], [2, 4.6, 0]]),
    "near its image": wrapped(molecules([[0, 0, 0]], cell=[[4.0, 0, 0], [1, 5.4, 0], [0, 1, 4.2]], pbc=True)),
    "linked round the cell": wrapped(molecules([[0, 0, 0], [4.7, 0, 0]], cell=[9.2, 20, 20], pbc=True)),
    "all but endless": molecules([[0, 0, 0]], cell=[3.11, 0, 0], pbc=[True, False, False]),
    "beside a wire": Atoms("C2", [[0, -4.4, 0], [1.4, -4.4, 0.3]], cell=[9, 0, 0], pbc=[1, 0, 0])
    + Atoms("C2", [[4, -4.4, 0], [6.5, -4.3, 0]])
    + molecules([[0, 0, 0], [4.6, 0.8, 0]]),
}


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize(
    ("degree", "fused", "dense", "bonded"),
    [(0, True, True, False), (2, True, False, False), (2, False, True, False), (2, True, True, True)],
)
def test_two_exchanges_follow_the_equations(monkeypatch, name, degree, fused, dense, bonded):
    if not dense:
        monkeypatch.setattr(network, "LARGEST_DENSE_GROUP", 0)
    torch.manual_seed(0)
    atoms, sizes = STRUCTURES[name], {"masters": 3, "heads": 2, "master_channels": 8, "tensor_channels": 4}
    sizes["encode_molecules"] = bonded
    config = ModelConfig(cutoff=CUTOFF, reach=REACH, master_degree=degree, solid_harmonics=True, encoding=True, **sizes)
    irreps = Irreps("5x1o + 5x2e")
    backbone = SimpleNamespace(layer_irreps=[Irreps("6x0e + 7x1o")] * 2, environment_irreps=[irreps] * 2)
    of_the_data = {"mean_neighbours": 20.0, "atom_range": (1, 1)}
    masters = Range(config.block_options, backbone=backbone, cutoff=CUTOFF, **of_the_data).double()
    set_fused(masters.requires_grad_(False), fused)
    for weight in masters.parameters():
        weight.normal_(std=1.5)  # large enough for the bounds on the scores to matter
    batch = collate([Structure.from_atoms(atoms)])
    batch = replace(batch, pairs=find_pairs(batch, CUTOFF, reach=REACH, molecules=bonded))
    assert (batch.pairs.fragments.links is None) == (name == "one molecule")
    assert (batch.pairs.fragments.endless is not None) == (name in ("beside a wire", "breaking bonds"))

    def same(found, expected):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8)

    geometry, state = DenseGeometry(atoms, CUTOFF, REACH), masters.start(batch, None, {})
    if bonded:
        placed = DenseGeometry(atoms, 1.35, 1.65, molecules=True)
        geometry.encoding, geometry.direction = placed.encoding, placed.direction
    same(state.encoding, geometry.encoding)
    H = state.masters.numpy()
    for layer in range(2):
        features = {SCALAR: torch.randn(len(atoms), 1, 6).double(), VECTOR: torch.randn(len(atoms), 3, 7).double()}
        environment = {irrep: torch.randn(len(atoms), irrep.dim, 5).double() for _, irrep in irreps}
        with recorded_attention(masters) as attention:
            found, state = masters.exchange(layer, {}, LayerOutput(features, environment), state)

        weights = {key: value.numpy() for key, value in masters.blocks[str(layer)].state_dict().items()}
        used = {irrep.l: value.numpy() for irrep, value in environment.items() if irrep.l <= degree}
        h, added, H, alpha = dense_block(weights, 2, geometry, features[SCALAR][:, 0].numpy(), used, H)
        same(state.masters, H)
        same(found[SCALAR][:, 0], h)
        same(found[VECTOR], features[VECTOR].numpy() + added.get(1, 0))
        same(attention[layer].mean_alpha(), np.einsum("A,AIih->iIh", geometry.member.mean(0), alpha))


def test_centroid_shells_follow_their_equation_and_vanish_in_a_wire():
    options = ModelConfig(centroid_shells=5, reach=4.5, encoding=True, cutoff=3).block_options
    distance = np.array([[0.0], [0.64], [1.3], [7]])
    offsets, radii = torch.tensor(distance * [0.6, 0, 0.8]), np.array([4.0, np.inf])
    placement = Placement(offsets.repeat(2, 1), torch.tensor(1 / radii[:, None]))
    found, _ = Encoding(options)(placement, torch.tensor([0] * 4 + [1] * 4), torch.float64)
    d, centres = np.hypot(distance, 0.1), 0.5 * np.arange(5)
    expected = (np.exp(-4.5 * (d - centres) ** 2) + np.exp(-4.5 * (d + centres) ** 2)) / (1 + 4**2 / 900)
    np.testing.assert_allclose(found[:4], np.hstack([expected, [[3 / 4, 9 / 16]] * 4]), atol=1e-14)
    assert not found[4:].any()
