"""Replace a backbone's radial networks by tables of splines, for inference."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from scipy.interpolate import make_lsq_spline
from torch import nn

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


def tabulate(backbone: Backbone) -> bool:
    """In place, with the fewest intervals that meet the tolerance. If none do, it changes nothing and returns False."""
    names = backbone.radial_networks()
    if not names:
        return False
    (embedding,) = (module for module in backbone.modules() if isinstance(module, Embedding))
    functions = [_RadialFunction(embedding, backbone.get_submodule(name)) for name in names]
    for intervals in INTERVALS:
        tables = _fit_all(functions, intervals)
        if tables is None:
            continue
        for name, table in zip(names, tables, strict=True):
            coefficients = torch.from_numpy(table).to(embedding.weight).contiguous()
            backbone.set_submodule(name, RadialTable(coefficients))
        embedding.intervals = intervals
        return True
    return False


class _RadialFunction:
    """A radial network with its basis, as a float64 function of u = distance / cutoff."""

    def __init__(self, embedding: Embedding, network: nn.Module) -> None:
        self.geometry, self.gain = embedding.geometry, embedding.radial_gain
        self.nearest = min(NEAREST / embedding.cutoff, 0.5)
        self.kernel = Kernel(self.geometry)
        self.network = copy.deepcopy(network).to("cpu", torch.float64)
        for module in (self.kernel, self.network):
            set_fused(module, False)  # too little work to compile for

    def __call__(self, u: np.ndarray) -> np.ndarray:  # [points] → [points, weights]
        vectors = torch.from_numpy(np.outer(u, [1.0, 0.0, 0.0]))
        with torch.no_grad():
            return self.network(self.kernel(vectors=vectors)["basis"] * self.gain).numpy()

    def fit(self, intervals: int) -> np.ndarray | None:  # [intervals + DEGREE, weights]
        """R(u) ≈ envelope(u) Σ_k c_k B_k(u) by least squares; None if its slope is off.

        The envelope stays outside the spline, so that the weights still vanish exactly at the cutoff.
        """
        samples = (np.arange(SAMPLES * intervals) + 0.5) / (SAMPLES * intervals)
        knots = np.arange(-DEGREE, intervals + DEGREE + 1) / intervals
        spline = make_lsq_spline(samples, self(samples) / self._envelope(samples), knots, DEGREE)

        # Two checks in each interval, neither on a sample.
        checks = (np.arange(int(2 * intervals * self.nearest), 2 * intervals) + 0.4) / (2 * intervals)
        above, below = checks + STEP, checks - STEP
        rise = self(above) - self(below)
        fitted_rise = spline(above) * self._envelope(above) - spline(below) * self._envelope(below)
        worst_square = np.square(fitted_rise - rise).mean(1).max()
        return spline.c if worst_square <= TOLERANCE**2 * np.square(rise).mean() else None

    def _envelope(self, u: np.ndarray) -> np.ndarray:
        return self.geometry.basis_factor(1 - u[:, None])


def _fit_all(functions: Sequence[_RadialFunction], intervals: int) -> list[np.ndarray] | None:
    """None as soon as one misses the tolerance."""
    tables = []
    for function in functions:
        table = function.fit(intervals)
        if table is None:
            return None
        tables.append(table)
    return tables
