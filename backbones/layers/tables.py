"""Replace a backbone's radial networks by tables of splines, for inference."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.interpolate import make_lsq_spline
from torch import Tensor, nn

from backbones.base import Backbone
from backbones.kernels import Kernel, set_fused
from backbones.layers.embedding import Embedding
from backbones.layers.pairs import RadialTable
from backbones.layers.spline import DEGREE

INTERVALS = (32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)  # tried in turn
SAMPLES = 3  # in each interval
TOLERANCE = 5e-6  # of the slope's error at any distance from NEAREST up, against the RMS slope
NEAREST = 0.6  # Å; networks vary wildly below any bond length, and a finer table for that would only add rounding
STEP = 1e-6  # of the central differences that check the slope, in cutoffs

Radial = Callable[[np.ndarray], Sequence[np.ndarray]]
"""From u = distance / cutoff [points] to the values of each radial network, [points, its weights], in float64."""


def tabulate(backbone: Backbone) -> bool:
    """In place, with the fewest intervals that meet the tolerance. If none do, it changes nothing and returns False."""
    names = backbone.radial_networks()
    if not names:
        return False
    embedding = embedding_of(backbone)
    basis = RadialBasis(embedding)
    networks = [exact_copy(backbone.get_submodule(name)) for name in names]

    def radial(u: np.ndarray) -> list[np.ndarray]:
        inputs = basis(u)
        return [network(inputs).numpy() for network in networks]

    tables = fit_tables(radial, basis)
    if tables is None:
        return False
    for name, table in zip(names, tables, strict=True):
        coefficients = torch.from_numpy(table).to(embedding.weight).contiguous()
        backbone.set_submodule(name, RadialTable(coefficients))
    embedding.intervals = len(tables[0]) - DEGREE
    return True


def embedding_of(backbone: Backbone) -> Embedding:
    """A backbone with radial networks has exactly one."""
    (embedding,) = (module for module in backbone.modules() if isinstance(module, Embedding))
    return embedding


def exact_copy(network: nn.Module) -> nn.Module:
    """On the CPU, in float64 and without gradients."""
    twin = copy.deepcopy(network).to("cpu", torch.float64).requires_grad_(False)
    set_fused(twin, False)  # too little work to compile for
    return twin


class RadialBasis:
    """That of an `embedding`, as a float64 function of u = distance / cutoff."""

    def __init__(self, embedding: Embedding) -> None:
        self.geometry, self.gain = embedding.geometry, embedding.radial_gain
        self.nearest = min(NEAREST / embedding.cutoff, 0.5)
        self.kernel = exact_copy(Kernel(replace(self.geometry, degree=0)))

    def __call__(self, u: np.ndarray, mean_radius: Tensor | None = None) -> Tensor:  # [points] → [points, functions]
        vectors = torch.from_numpy(np.outer(u, [1.0, 0.0, 0.0]))
        return self.kernel(vectors=vectors, mean_radius=mean_radius)["basis"] * self.gain

    def envelope(self, u: np.ndarray) -> np.ndarray:  # [points] → [points, 1]
        """The factor of the basis that falls to zero at the cutoff, or 1 if the harmonics carry that."""
        return self.geometry.basis_factor(1 - u[:, None])


def fit_tables(radial: Radial, basis: RadialBasis) -> list[np.ndarray] | None:  # each [intervals + DEGREE, weights]
    """One for each network, with the fewest intervals that meet the tolerance in all of them. None if none do."""
    for intervals in INTERVALS:
        tables = _fit(radial, basis, intervals)
        if tables is not None:
            return tables
    return None


def _fit(radial: Radial, basis: RadialBasis, intervals: int) -> list[np.ndarray] | None:
    """R(u) ≈ envelope(u) Σ_k c_k B_k(u) by least squares; None as soon as a network's slope is off.

    The envelope stays outside the spline, so that the weights still vanish exactly at the cutoff.
    """
    knots = np.arange(-DEGREE, intervals + DEGREE + 1) / intervals
    samples = (np.arange(SAMPLES * intervals) + 0.5) / (SAMPLES * intervals)
    # Two checks in each interval, neither on a sample.
    checks = (np.arange(int(2 * intervals * basis.nearest), 2 * intervals) + 0.4) / (2 * intervals)
    above, below = checks + STEP, checks - STEP

    tables = []
    for values in radial(np.concatenate([samples, above, below])):
        at_samples, at_checks = np.split(values, [len(samples)])
        at_above, at_below = np.split(at_checks, 2)
        spline = make_lsq_spline(samples, at_samples / basis.envelope(samples), knots, DEGREE)
        rise = at_above - at_below
        fitted_rise = spline(above) * basis.envelope(above) - spline(below) * basis.envelope(below)
        worst_square = np.square(fitted_rise - rise).mean(1).max()
        if not worst_square <= TOLERANCE**2 * np.square(rise).mean():
            return None
        tables.append(spline.c)
    return tables
