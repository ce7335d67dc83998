"""Each backbone against an oracle that takes nothing from it but the weights, by their names in a model file.

NequIP is compared with stored results of the nequip package. The others are compared with their papers' equations,
written out atom by atom. test_mace_import.py compares MACE with mace-torch too.
"""

import json
from math import exp, log, pi, sqrt
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from e3nn import o3

import range_e3
from data_lmdb import InputError, Structure, collate

CUTOFF, FUNCTIONS, CHANNELS, LAYERS, ELEMENTS = 3.0, 6, 4, 3, [1, 6, 8]
NEIGHBOURS = 20  # what an untrained model takes for their mean number
ORDERS = torch.arange(FUNCTIONS, dtype=torch.float64)
NEQUIP = json.loads((Path(__file__).parent / "references" / "nequip.json").read_text())


def unit_variance_gain(function):
    """1 / √E[f(z)²] for a standard normal z."""
    z, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(100))
    return (weights @ function(z) ** 2 / weights.sum()).item() ** -0.5


def ssp(x):
    return torch.logaddexp(x, torch.zeros_like(x)) - log(2)


SILU_GAIN = unit_variance_gain(torch.nn.functional.silu)
SSP_GAIN = round(unit_variance_gain(ssp), 4)  # model files rely on these digits


def silu(x):
    return SILU_GAIN * x * torch.sigmoid(x)


def cosine(r):
    return (1 + torch.cos(pi * r / CUTOFF)) / 2


class Weights:
    """The part of a state dict under one prefix."""

    def __init__(self, state, prefix=""):
        self.state, self.prefix = state, prefix

    def __getitem__(self, name):
        return Weights(self.state, f"{self.prefix}{name}.")

    def get(self, name):
        return self.state[self.prefix + name]

    def linear(self, x):
        return x @ self.get("weight") / sqrt(x.shape[-1])

    def affine(self, x):
        return self.linear(x) + self.get("bias")

    def two_layers(self, x):
        return self[2].affine(silu(self[0].affine(x)))

    def of_elements(self, x, species):  # [atoms, ..., channels]
        matrices = self.get("weight").unflatten(0, (len(ELEMENTS), -1))[species]
        return torch.einsum("n...a,nab->n...b", x, matrices) / sqrt(len(ELEMENTS) * x.shape[-1])


def sum_at_atoms(messages, pairs):
    totals = {}
    for (i, *_), message in zip(pairs, messages, strict=True):
        totals[i] = totals.get(i, 0) + message
    return torch.stack([totals[i] for i in sorted(totals)])


def schnet(weights, x, species, pairs):
    def dense(part, x, gain=1.0):
        return SSP_GAIN * part[2].affine(ssp(gain * part[0].affine(x)))

    spacing = CUTOFF / (FUNCTIONS - 1)
    for number in range(LAYERS):
        layer, messages = weights["layers"][number], []
        for _, j, _, r in pairs:
            gaussians = torch.exp(-((r - ORDERS * spacing) ** 2) / (2 * spacing**2))
            W = dense(layer["filter"], gaussians, sqrt(FUNCTIONS)) * cosine(r)
            messages.append(layer["before"].linear(x[j]) * W / sqrt(NEIGHBOURS))
        x = x + dense(layer["after"], sum_at_atoms(messages, pairs))
    return dense(weights["output"], x)


def painn(weights, s, species, pairs):
    v = s.new_zeros(len(s), 3, CHANNELS)
    for number in range(LAYERS):
        layer, to_s, to_v = weights["layers"][number], [], []
        phi = layer["phi"].two_layers(s) / sqrt(NEIGHBOURS)
        for _, j, vector, r in pairs:
            W = layer["filter"].affine(torch.sin((ORDERS + 1) * pi * r / CUTOFF) / r) * cosine(r)
            scalar, along, *through = (phi[j] * W).split(CHANNELS)
            to_s.append(scalar)
            to_v.append(-vector[:, None] / r * sqrt(3) * along + sum(gate * v[j] for gate in through))
        s, v = s + sum_at_atoms(to_s, pairs), v + sum_at_atoms(to_v, pairs)
        Uv, Vv = layer["mix"].linear(v).split(CHANNELS, dim=2)
        norm = (Vv.square().sum(1) + 1e-4).sqrt()
        a = (layer["gates"].two_layers(torch.cat([s, norm], dim=1)) / 4).split(CHANNELS, dim=1)
        s, v = s + a[0] + a[1] * (Uv * Vv).sum(1), v + a[-1][:, None] * Uv
    return weights["output"].two_layers(s)


def so3krates(weights, x, species, pairs):
    """With 2 heads of 2 channels, and the degrees 1 and 2."""

    def invariant(chi):
        return torch.stack([chi[..., :3].square().sum(-1) / sqrt(3), chi[..., 3:].square().sum(-1) / sqrt(5)], dim=-1)

    def by_head(part, x):
        return x @ torch.block_diag(*part.get("weight")) / sqrt(2)

    def norm(layer, x):
        standard = (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True, correction=0) + 1e-5).sqrt()
        return standard * layer["norm"].get("weight") + layer["norm"].get("bias")

    def alpha(branch, i, j, r):
        beta = (2 / FUNCTIONS * (1 - exp(-CUTOFF))) ** -2
        centres = torch.linspace(exp(-CUTOFF), 1, FUNCTIONS, dtype=torch.float64)
        w = branch["radial"].two_layers(torch.exp(-beta * (torch.exp(-r) - centres) ** 2) * sqrt(FUNCTIONS / 2))
        if number > 0:
            w = w + branch["spherical"].two_layers(invariant(chi[j] - chi[i]))
        scores = (by_head(branch["query"], x[i]) * w * by_head(branch["key"], x[j])).view(2, 2).sum(1) / sqrt(2)
        return 0.3 * cosine(r) * scores / sqrt(NEIGHBOURS)

    chi, sizes = x.new_zeros(len(x), 8), torch.tensor([3, 5])
    for number in range(LAYERS):
        layer, to_x, to_chi = weights["layers"][number], [], []
        x = norm(layer, x)
        for i, j, vector, r in pairs:
            to_x.append(alpha(layer["feature_branch"], i, j, r).repeat_interleave(2) * by_head(layer["value"], x[j]))
            Y = o3.spherical_harmonics([1, 2], vector, normalize=True, normalization="component")
            to_chi.append(alpha(layer["geometry_branch"], i, j, r).repeat_interleave(sizes) * Y)
        x, chi = norm(layer, x + sum_at_atoms(to_x, pairs)), chi + sum_at_atoms(to_chi, pairs)
        mixed = layer["exchange"].affine(torch.cat([x, invariant(chi)], dim=1)) / 2
        x = x + mixed[:, :CHANNELS]
        if number < LAYERS - 1:
            chi = chi * (1 + mixed[:, CHANNELS:].repeat_interleave(sizes, dim=1))
    return weights["output"].two_layers(x)


def mace(weights, s, species, pairs):
    """With degree 1, where every coupling is a plain product or a dot product over √3."""

    def dot(left, right):
        return (left * right).sum(-2) / sqrt(3)

    v, energy = None, 0
    for number in range(LAYERS):
        layer, to_s, to_v = weights["layers"][number], [], []
        before, radial, after = (layer["interaction"][name] for name in ("before.maps", "radial", "after.maps"))
        for _, j, vector, r in pairs:
            u = r / CUTOFF
            bessel = sqrt(2 / CUTOFF) * torch.sin((ORDERS + 1) * pi * u) / r * (1 - 21 * u**5 + 35 * u**6 - 15 * u**7)
            R = radial[2].linear(silu(radial[0].linear(bessel))).split(CHANNELS)
            Y, s_j = -sqrt(3) * vector[:, None] / r, before["0e"].linear(s[j])
            scalars, vectors = [R[0] * s_j], [R[1] * s_j * Y]
            if v is not None:
                v_j = before["1o"].linear(v[j])
                vectors.append(R[2] * v_j)
                scalars.append(R[3] * dot(v_j, Y))
            to_s.append(torch.cat(scalars, dim=-1))
            to_v.append(torch.cat(vectors, dim=-1))
        A0 = after["0e"].linear(sum_at_atoms(to_s, pairs)) / NEIGHBOURS
        A1 = after["1o"].linear(sum_at_atoms(to_v, pairs)) / NEIGHBOURS

        w, A11 = layer["contraction"].get("weight")[species].unbind(1), dot(A1, A1)
        mix, skip = layer["linear.maps"], layer["skip.linear.maps"]
        m0 = w[0] * A0 + w[1] * A0**2 + w[2] * A11 + w[3] * A0**3 + w[4] * A11 * A0
        s = mix["0e"].linear(m0) + skip["0e"].of_elements(s, species)
        readout = weights["readouts"][number]
        if number == LAYERS - 1:
            return energy + readout[2].linear(silu(readout[0].linear(s)))
        m1 = (w[5] + w[6] * A0 + w[7] * A0**2 + w[8] * A11)[:, None] * A1
        v = mix["1o"].linear(m1) + (0 if v is None else skip["1o"].of_elements(v, species))
        energy = energy + readout[0].linear(s)


@pytest.mark.parametrize(
    ("equations", "options"),
    [(schnet, {}), (painn, {}), (so3krates, {"backbone_heads": 2, "edge_degree": 2}), (mace, {"edge_degree": 1})],
    ids=["schnet", "painn", "so3krates", "mace"],
)
def test_energy_and_forces_follow_the_equations(build, equations, options):
    sizes = {"cutoff": CUTOFF, "channels": CHANNELS, "layers": LAYERS, "radial_functions": FUNCTIONS}
    model = build(ELEMENTS, backbone=equations.__name__, long_range="none", **sizes, **options)
    atoms = molecule("CH3CH2OH")
    positions, pairs = torch.tensor(atoms.positions, requires_grad=True), []
    for i, j in np.ndindex(len(atoms), len(atoms)):
        vector = positions[j] - positions[i]
        if 0 < vector.norm() < CUTOFF:
            pairs.append((i, j, vector, vector.norm()))

    weights, species = Weights(model.state_dict())["backbone"], np.searchsorted(ELEMENTS, atoms.numbers)
    embedded = weights["embedding"].get("weight")[species, 0] / sqrt(len(ELEMENTS))
    energy = equations(weights, embedded, species, pairs).sum()
    (gradient,) = torch.autograd.grad(energy, positions)

    found = model(collate([Structure.from_atoms(atoms)]))
    assert found.energy.item() == pytest.approx(energy.item(), rel=1e-8)
    assert (found.forces + gradient).abs().max() < 1e-8 * gradient.abs().max()


@pytest.mark.parametrize("case", NEQUIP["models"])
def test_nequip_gives_the_results_of_the_nequip_package(case):
    reference = NEQUIP["models"][case]
    options = reference["options"] | {"backbone": "nequip", "long_range": "none"}
    model = range_e3.build_model(ELEMENTS, "float64", fused=case == "default", **options)
    weights = {name: torch.tensor(weight, dtype=torch.float64) for name, weight in reference["weights"].items()}
    model.backbone.load_state_dict(weights)

    found = model(collate([Structure.from_atoms(Atoms(**NEQUIP["structure"], pbc=True))]), stress=True)
    for ours, name in ((found.energy, "total_energy"), (found.forces, "forces"), (found.stress, "stress")):
        theirs = np.array(reference[name])
        assert np.abs(ours.numpy() - theirs).max() < 1e-8 * np.abs(theirs).max()


@pytest.mark.parametrize("options", [{"channels": 32}, {"channels": 6}, {"edge_degree": 0}])
def test_so3krates_explains_channels_that_its_heads_cannot_share(build, options):
    with pytest.raises(InputError, match="Choose channels that both divide"):
        build(backbone="so3krates", **{"edge_degree": 3} | options)
