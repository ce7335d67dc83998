"""Replace a backbone's radial networks by splines, for inference."""

import copy

import numpy as np
import torch
from scipy.interpolate import make_lsq_spline
from torch import nn

from backbones.base import Backbone
from backbones.kernels import Kernel
from backbones.layers.embedding import Embedding
from backbones.layers.pairs import RadialTable
from backbones.layers.spline import DEGREE

INTERVALS = (32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)  # tried in turn
SAMPLES = 3  # in each interval
TOLERANCE = 5e-6  # of the slope's error at any distance from NEAREST up, against the RMS slope
NEAREST = 0.6  # Å; networks vary wildly below any bond length, and a finer table for that would only add rounding
STEP = 1e-6  # of the central differences that check the slope, in cutoffs


def tabulate(backbone: Backbone) -> bool:
    """In place, with the fewest intervals that meet the tolerance. If none does, nothing changes."""
    names = backbone.radial_networks()
    if not names:
        return False
    (embedding,) = (module for module in backbone.modules() if isinstance(module, Embedding))
    exact = [_ExactRadial(embedding, backbone.get_submodule(name)) for name in names]
    for intervals in INTERVALS:
        tables: list[np.ndarray] = []
        while len(tables) < len(names) and (table := exact[len(tables)].fit(intervals)) is not None:
            tables.append(table)
        if len(tables) == len(names):
            for name, table in zip(names, tables, strict=True):
                backbone.set_submodule(name, RadialTable(torch.from_numpy(table).to(embedding.weight).contiguous()))
            embedding.intervals = intervals
            return True
    return False


class _ExactRadial:
    """A radial network as a float64 function of u = distance / cutoff."""

    def __init__(self, embedding: Embedding, network: nn.Module) -> None:
        self.geometry, self.gain = embedding.exact, embedding.radial_gain
        self.nearest = min(NEAREST / embedding.cutoff, 0.5)
        self.kernel, self.network = Kernel(self.geometry), copy.deepcopy(network).to("cpu", torch.float64)
        for module in (self.kernel, *self.network.modules()):
            if isinstance(module, Kernel):
                module.fused = False  # too little work to compile for

    def __call__(self, u: np.ndarray) -> np.ndarray:  # [points] → [points, weights]
        with torch.no_grad():
            basis = self.kernel(vectors=torch.from_numpy(np.outer(u, [1.0, 0.0, 0.0])))["basis"]
            return self.network(basis * self.gain).numpy()

    def fit(self, intervals: int) -> np.ndarray | None:  # [intervals + DEGREE, weights]
        """The envelope stays outside the spline, so that the weights still vanish exactly at the cutoff."""

        def factor(u: np.ndarray) -> np.ndarray:
            return self.geometry.basis_factor(1 - u[:, None])

        u = (np.arange(SAMPLES * intervals) + 0.5) / (SAMPLES * intervals)
        knots = np.arange(-DEGREE, intervals + DEGREE + 1) / intervals
        spline = make_lsq_spline(u, self(u) / factor(u), knots, DEGREE)

        between = (np.arange(int(2 * intervals * self.nearest), 2 * intervals) + 0.4) / (2 * intervals)
        up, down = between + STEP, between - STEP
        rise = self(up) - self(down)
        error = spline(up) * factor(up) - spline(down) * factor(down) - rise
        return spline.c if np.square(error).mean(1).max() <= TOLERANCE**2 * np.square(rise).mean() else None
