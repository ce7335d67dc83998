"""SchNet, PaiNN and SO3krates against their papers' equations, written out atom by atom."""

from math import log, pi

import numpy as np
import pytest
import torch
from ase.build import molecule
from e3nn import o3

from backbones.activations import SILU_GAIN
from backbones.painn import NORM_FLOOR
from backbones.schnet import SOFTPLUS_GAIN
from data_lmdb import InputError, Structure, collate

CUTOFF, FUNCTIONS, CHANNELS = 3.0, 6, 4
ATOMS = molecule("CH3CH2OH")
POSITIONS = torch.tensor(ATOMS.positions)
PAIRS = [
    (i, j, POSITIONS[j] - POSITIONS[i], float(ATOMS.get_distance(i, j)))
    for i in range(len(ATOMS))
    for j in range(len(ATOMS))
    if 0 < ATOMS.get_distance(i, j) < CUTOFF
]
ORDERS = torch.arange(FUNCTIONS, dtype=torch.float64)


def dense(layer, values):
    return values @ layer.weight * layer.scale + (layer.bias * layer.gain if hasattr(layer, "bias") else 0)


def mlp(network, values, activation=lambda x: SILU_GAIN * x * torch.sigmoid(x)):
    return dense(network[2], activation(dense(network[0], values)))


def ssp(values):
    return torch.log(0.5 * torch.exp(values) + 0.5)


def cosine(distance):
    return (1 + np.cos(pi * distance / CUTOFF)) / 2


def schnet(network, x):
    for layer in network.layers:
        sent, summed = dense(layer.before, x), torch.zeros_like(x)
        for i, j, _, r in PAIRS:
            spacing = CUTOFF / (FUNCTIONS - 1)
            gaussians = torch.exp(-((r - ORDERS * spacing) ** 2) / (2 * spacing**2))
            summed[i] += sent[j] * mlp(layer.filter, gaussians, ssp) * cosine(r)
        x = x + mlp(layer.after, summed, ssp)
    return mlp(network.output, x, ssp)


def painn(network, s):
    v = s.new_zeros(len(s), 3, CHANNELS)
    for layer in network.layers:
        phi, s, received = mlp(layer.phi, s), s.clone(), torch.zeros_like(v)
        for i, j, vector, r in PAIRS:
            W = dense(layer.filter, torch.sin((ORDERS + 1) * pi * r / CUTOFF) / r) * cosine(r)
            to_s, along, *through = (phi[j] * W).split(CHANNELS)
            s[i] += to_s
            received[i] += -vector[:, None] / r * 3**0.5 * along + sum(gate * v[j] for gate in through)
        v = v + received
        Uv, Vv = dense(layer.mix, v).split(CHANNELS, dim=2)
        a = mlp(layer.gates, torch.cat([s, (Vv.square().sum(1) + NORM_FLOOR).sqrt()], dim=1)).split(CHANNELS, dim=1)
        s, v = s + a[0] + a[1] * (Uv * Vv).sum(1), v + a[-1][:, None] * Uv
    return mlp(network.output, s)


def so3krates(network, x):
    def invariant(chi):
        return torch.stack([chi[..., :3].square().sum(-1) / 3**0.5, chi[..., 3:].square().sum(-1) / 5**0.5], dim=-1)

    def by_head(linear, values):
        return values @ torch.block_diag(*linear.weight) * linear.scale

    def alpha(branch, i, j, r):
        beta = (2 / FUNCTIONS * (1 - np.exp(-CUTOFF))) ** -2
        centres = torch.linspace(np.exp(-CUTOFF), 1, FUNCTIONS, dtype=torch.float64)
        w = mlp(branch.radial, torch.exp(-beta * (np.exp(-r) - centres) ** 2) * network.embedding.radial_gain)
        if branch.spherical is not None:
            w = w + mlp(branch.spherical, invariant(chi[j] - chi[i]))
        return cosine(r) * (by_head(branch.query, x[i]) * w * by_head(branch.key, x[j])).view(2, -1).sum(1)

    chi, sizes = x.new_zeros(len(x), 8), torch.tensor([3, 5])
    for layer in network.layers:
        x = layer.norm(x)
        new_x, new_chi = x.clone(), chi.clone()
        for i, j, vector, r in PAIRS:
            new_x[i] += alpha(layer.feature_branch, i, j, r).repeat_interleave(2) * by_head(layer.value, x[j])
            Y = o3.spherical_harmonics([1, 2], vector, normalize=True, normalization="integral")
            new_chi[i] += alpha(layer.geometry_branch, i, j, r).repeat_interleave(sizes) * Y
        x = layer.norm(new_x)
        mixed = dense(layer.exchange, torch.cat([x, invariant(new_chi)], dim=1))
        x = x + mixed[:, :CHANNELS]
        if not layer.last:
            chi = new_chi * (1 + mixed[:, CHANNELS:].repeat_interleave(sizes, dim=1))
    return mlp(network.output, x)


@pytest.mark.parametrize("equations", [schnet, painn, so3krates])
@torch.no_grad()
def test_energy_follows_the_published_equations(build, equations):
    options = {"layers": 3, "radial_functions": FUNCTIONS, "backbone_heads": 2, "long_range": "none"}
    model = build(backbone=equations.__name__, **options)
    embedded = model.backbone.embedding.weight[np.searchsorted([1, 6, 8], ATOMS.numbers), 0] / 3**0.5
    found = model.energy(collate([Structure.from_atoms(ATOMS)]))
    assert found.item() == pytest.approx(equations(model.backbone, embedded).sum().item(), rel=1e-10)


def test_shifted_softplus_keeps_unit_variance():
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    variance = weights @ (np.logaddexp(0, z) - log(2)) ** 2 / weights.sum()
    assert SOFTPLUS_GAIN**2 * variance == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("options", [{"channels": 32}, {"channels": 6}, {"edge_degree": 0}])
def test_so3krates_explains_channels_that_its_heads_cannot_share(build, options):
    with pytest.raises(InputError, match="Choose channels that both divide"):
        build(backbone="so3krates", **{"edge_degree": 3} | options)
