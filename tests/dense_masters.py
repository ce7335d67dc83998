"""The default masters as docs/method.md states them: dense NumPy, loops and brute force, with none of the product."""

from itertools import product

import numpy as np
import torch
from ase.data import covalent_radii
from e3nn import o3


def silu(x):
    return x / (1 + np.exp(-x))


def soft_root(x):
    return x / (1 + x**2) ** 0.25


def all_pairs(atoms, radius):
    """(i, j, vector) for both orders of each pair within the radius, which may be a matrix over the atoms."""
    radii, radius = np.broadcast_to(radius, (len(atoms), len(atoms)))[:, :, None], np.max(radius)
    heights = 1 / np.linalg.norm(np.linalg.pinv(atoms.cell.array * atoms.pbc[:, None]), axis=0).clip(1e-9)
    counts = np.ceil((radius + np.ptp(atoms.positions, axis=0).sum()) / heights).astype(int) * atoms.pbc
    cells = np.array(list(product(*(range(-n, n + 1) for n in counts)))) @ atoms.cell.array
    vectors = atoms.positions[None, :, None] - atoms.positions[:, None, None] + cells
    lengths = np.linalg.norm(vectors, axis=-1)
    return [(i, j, vectors[i, j, n]) for i, j, n in np.argwhere((lengths > 0) & (lengths < radii))]


def walk_fragments(atoms, cutoff):
    """Each atom's fragment and its position with that fragment whole, and whether each fragment is endless."""
    pairs, fragment, whole, endless = all_pairs(atoms, cutoff), np.full(len(atoms), -1), atoms.positions.copy(), []
    for start in range(len(atoms)):
        if fragment[start] < 0:
            fragment[start], waiting = len(endless), [start]
            endless.append(False)
            while waiting:
                atom = waiting.pop()
                for _, j, vector in (pair for pair in pairs if pair[0] == atom):
                    if fragment[j] < 0:
                        fragment[j], whole[j] = fragment[atom], whole[atom] + vector
                        waiting.append(j)
                    endless[-1] |= bool(np.abs(whole[atom] + vector - whole[j]).max() > 1e-6)
    return fragment, whole, np.array(endless)


def laplacian(links, count):
    matrix = np.zeros((count, count))
    for A, B, g, _ in links:
        matrix[A, A] += g
        matrix[A, B] -= g
    return matrix


class DenseGeometry:
    """Γ, and u_i / ρ and e_i of each atom. For molecules, lengths are in sums of two covalent radii."""

    def __init__(self, atoms, cutoff, reach, molecules=False):
        radii = covalent_radii[atoms.numbers]
        unit = radii + radii[:, None] if molecules else np.ones((len(atoms), len(atoms)))
        cutoff = max(cutoff, reach / 1.5)
        fragment, whole, endless = walk_fragments(atoms, cutoff * unit)
        member = np.eye(len(endless))[fragment]
        n = member.sum(0)
        own_offsets = whole - (member.T @ whole / n[:, None])[fragment]
        links = []  # in both orders, with the vector from centroid to centroid
        for i, j, vector in all_pairs(atoms, reach * unit):
            A, B, between = fragment[i], fragment[j], own_offsets[i] + vector - own_offsets[j]
            if A != B or not (endless[A] or np.abs(between).max() < 1e-6):
                t = (np.linalg.norm(vector) / unit[i, j] - cutoff) / (reach - cutoff)
                links.append((A, B, (1 - t) ** 4 / (t**4 + 1e-12), between))
        self.fragment, self.member = fragment, member
        self.gamma = np.linalg.inv(np.diag(n) + laplacian(links, len(n)))

        # Each centroid moves by d, as far as its links pull it.
        finite, f, pull = np.flatnonzero(~endless), np.zeros(len(n)), np.zeros((len(n), 3))
        f[finite] = np.linalg.solve((np.diag(n) + laplacian(links, len(n)))[np.ix_(finite, finite)], n[finite])
        pulling = [(A, B, g * f[A] * f[B], between) for A, B, g, between in links]
        for A, _, g, between in pulling:
            pull[A] += g * between
        d = np.linalg.solve(np.diag(n) + laplacian(pulling, len(n)), pull)
        u = own_offsets - d[fragment]
        m = member.T @ ((u**2).sum(1) + 1)
        for A, B, g, between in pulling:
            m[A] += g * ((between + d[B] - d[A]) ** 2).sum() / 2
        inverse_radius = np.zeros(len(n))
        x = 1 / np.linalg.solve((np.diag(m) + laplacian(links, len(n)))[np.ix_(finite, finite)], n[finite])
        inverse_radius[finite] = (x + np.maximum(x - 1e4, 0) ** 3 / 1e8) ** -0.5

        inverse = inverse_radius[fragment, None]
        self.direction = u * inverse
        w = np.sqrt((self.direction**2).sum(1, keepdims=True) / 4 + 0.01)
        gaussians = np.exp(-0.5 * ((w - np.linspace(0, 1, 10)) * 9) ** 2)
        self.encoding = np.hstack([gaussians, 3 * inverse, 9 * inverse**2])


def dense_block(weights, heads, geometry, h, environment, H):
    """One exchange. h [atoms, channels]; environment {l: [atoms, 2 l + 1, channels]}; H [fragments, masters, width].

    Returns the new h, what the atoms' tensors gain by degree, the new H, and α [fragments, masters, atoms, heads].
    """
    fragment, e = geometry.fragment, geometry.encoding
    he = np.hstack([h, e])

    def linear(name, x):
        return x @ weights[f"{name}.weight"] / np.sqrt(x.shape[-1])

    def layer_norm(name, x):
        normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def split(x):
        return x.reshape(*x.shape[:-1], heads, -1)

    def per_head(name, x):
        matrices = weights[f"{name}.weight"]
        return np.einsum("...hc,hcd->...hd", split(x), matrices).reshape(x.shape) / np.sqrt(matrices.shape[1])

    def score(name, x):
        return split(weights[f"{name}.scores.weight"][0] * silu(x)).sum(-1) / np.sqrt(x.shape[-1] / heads)

    def by_channel(attention, channels):
        return attention.repeat(channels // heads, axis=-1)

    s = score("aggregate", linear("aggregate.query", H)[fragment] + linear("aggregate.key", he)[:, None])
    alpha = np.einsum("Ai,iIh->AIih", geometry.gamma[:, fragment], np.exp(5 * np.tanh(s / 5)))
    alpha /= alpha.sum(2, keepdims=True)
    pooled = np.einsum("AIic,ic->AIc", by_channel(alpha, H.shape[-1]), linear("aggregate.value", he))

    T, probes, invariants = {}, {}, []
    for l, A in environment.items():
        gates = linear("tensors.gates", he).reshape(len(h), 2, 2, len(environment), -1)[:, :, :, l - 1, None]
        gates = 4 * np.tanh(gates / 4)
        solid = o3.spherical_harmonics(l, torch.tensor(geometry.direction), False, "component").numpy()[:, :, None]
        irrep = f"{l}{'eo'[l % 2]}"
        source, probes[l] = (
            (1 + gates[:, role, 0]) * part + gates[:, role, 1] * solid
            for role, part in enumerate(np.split(linear(f"tensors.project.maps.{irrep}", A), 2, axis=-1))
        )
        T[l] = np.einsum("AIic,imc->AImc", by_channel(alpha, source.shape[-1]), source)
        invariants.append(np.arcsinh((T[l] * linear(f"tensors.partner.maps.{irrep}", T[l])).sum(2)))
    if T:
        pooled = pooled + linear("tensors.to_masters", np.concatenate(invariants, axis=-1))
    H = H + soft_root(pooled) + silu(layer_norm("master_norm", pooled))

    to_masters = linear("broadcast.query", he)[:, None] + per_head("broadcast.key", H)[fragment]
    s = score("broadcast", np.concatenate([to_masters, linear("broadcast.own_key", h)[:, None]], axis=1))
    beta = np.exp(2 * np.tanh(s / 2))
    beta /= beta.sum(1, keepdims=True)
    wide = by_channel(beta, H.shape[-1])
    m = (1 + linear("broadcast.factor", e)) * (wide[:, :-1] * per_head("broadcast.value", H)[fragment]).sum(1)
    m += wide[:, -1] * linear("broadcast.own_value", h)

    fields = {l: np.einsum("iIc,iImc->imc", by_channel(beta[:, :-1], T[l].shape[-1]), T[l][fragment]) for l in T}
    fields = {l: field / np.sqrt(1 + (field**2).mean(1, keepdims=True)) for l, field in fields.items()}
    if T:
        overlaps = np.hstack([(fields[l] * probes[l]).sum(1) / np.sqrt(2 * l + 1) for l in T])
        m += linear("tensors.to_atoms", np.arcsinh(overlaps))
    added = {1: linear("tensors.write_back.maps.1o", fields[1])} if T else {}
    return h + linear("output", soft_root(m) + silu(layer_norm("atom_norm", linear("hidden", m)))), added, H, alpha
