"""The pictures of the attention analysis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from ase.data import covalent_radii
from scipy.spatial import KDTree

from data_lmdb import Structure
from data_lmdb.species import is_bead
from range_e3.report.plots import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOISE = 1e-10  # eV/Å²; a smaller response is rounding error


def plot_on_atoms(structure: Structure, vectors: np.ndarray, layers: Sequence[int], step: str) -> Figure:
    """`vectors` [blocks, heads, atoms] as colours, on the plane of the structure's two longest axes."""
    centred = structure.positions - structure.positions.mean(0)
    depth, y, x = (centred @ np.linalg.eigh(centred.T @ centred)[1]).T
    radii, order = covalent_radii[np.where(is_bead(structure.numbers), 6, structure.numbers)], np.argsort(depth)
    close = KDTree(centred).query_pairs(2.4 * radii.max(), output_type="ndarray")
    bonds = close[np.linalg.norm(centred[close[:, 0]] - centred[close[:, 1]], axis=1) < 1.2 * radii[close].sum(1)]
    gaps = np.full((len(bonds), 1), np.nan)
    blocks, heads, atoms = vectors.shape
    figure, axes = new_figure(heads, 3.2, float(np.clip(3.0 * (np.ptp(y) + 2) / (np.ptp(x) + 2), 1.2, 3)) + 0.4, blocks)
    relative = vectors * atoms**0.5
    for axis, (block, head) in zip(axes, np.ndindex(blocks, heads), strict=True):
        axis.plot(np.c_[x[bonds], gaps].ravel(), np.c_[y[bonds], gaps].ravel(), color="0.6", linewidth=1, zorder=0)
        sizes = radii[order] * min(150, 15_000 / (np.ptp(x) + 2) ** 2)
        dots = axis.scatter(x[order], y[order], sizes, relative[block, head, order], vmin=0, vmax=relative.max())
        axis.set(title=f"layer {layers[block]}, head {head}", aspect="equal", xticks=[], yticks=[])
        axis.margins(0.1)
    figure.colorbar(dots, ax=axes, label=f"{step}: leading vector (1 = even)")
    return figure


def plot_singular_values(values: dict[str, np.ndarray], layers: Sequence[int]) -> Figure:
    """`values` [structures, blocks, heads, masters] for each step: a line for each head."""
    figure, axes = new_figure(len(values))
    for axis, (step, found) in zip(axes, values.items(), strict=True):
        ranks = np.arange(1, found.shape[-1] + 1)
        for block, ratios in enumerate((found / found[..., :1]).mean(0)):
            axis.plot(ranks, ratios.T, "o-", color=f"C{block}", linewidth=1)[0].set_label(f"layer {layers[block]}")
        axis.set(title=step, xlabel="rank", ylabel="singular value / the largest", xticks=ranks, ylim=(0, 1.05))
    axes[-1].legend()
    return figure


def plot_gate(sizes: np.ndarray, gate: np.ndarray) -> Figure:  # [sizes], [sizes, masters]
    figure, (axis,) = new_figure(1)
    for master, weights in enumerate(gate.T):
        axis.plot(sizes, weights, "-" if len(sizes) > 1 else "o", label=f"master {master}")
    axis.set(xlabel="atoms", ylabel="gate λ", yscale="log")
    axis.legend()
    return figure


def plot_response(distances: np.ndarray, norms: np.ndarray, cutoff: float, layers: int) -> Figure:
    figure, (axis,) = new_figure(1, width=5.5)
    axis.plot(distances, norms.clip(min=NOISE), ".", markersize=2, alpha=0.4)
    axis.axvline(cutoff, color="k", linestyle=":", label="cutoff")
    if (reach := 2 * layers * cutoff) < distances.max(initial=0):
        axis.axvline(reach, color="k", linestyle="--", label="farthest reach of the backbone's forces")
    axis.set(xlabel="distance (Å)", ylabel="|∂F_i / ∂r_j| (eV/Å²)", yscale="log")
    axis.legend()
    return figure
