"""How atoms meet a mesh. An atom at the fractions s of the box has the weight W(s) = X(s_1) Y(s_2) Z(s_3) on a point.

A charge is spread with W and a dipole with its slopes. The potential and its slopes are gathered with the same weights.
"""

from abc import ABC, abstractmethod
from functools import cache
from math import comb, factorial, pi, prod

import numpy as np
import torch
from torch import Tensor

from range_e3.constants import constant

SPLINE_ORDER = 6  # points that an atom touches along each axis; the weights have four continuous derivatives
# Along each axis a weight is taken as its value (0) or its slope (1), which makes a table of [2, 2, 2]. A charge has
# three values, and a dipole's component one slope. These are their places in the flattened table.
MULTIPOLE_PLACES = (0b000, 0b100, 0b010, 0b001)


class Stencil(ABC):
    """The weights of atoms at these `fractions` [structures, atoms, 3] of a mesh with this `shape`.

    In the sums, s is a structure and n an atom, x and y are points, and a, b and c choose the value or the slope along
    the first, second and third axis.
    """

    x: Tensor  # [structures, atoms, 2, points] X and dX / ds_1, on the points that the atom touches along that axis
    y: Tensor
    z: Tensor

    def __init__(self, fractions: Tensor, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.structures, self.atoms, _ = fractions.shape
        self.places = constant(MULTIPOLE_PLACES, like=fractions.new_empty(0, dtype=torch.int64))

    def spread(self, multipoles: Tensor) -> Tensor:  # [structures, atoms, 4] → [structures, *shape]
        """Σ_i q_i W(s_i) + u_i · ∇W(s_i), for dipoles u in fractions of the box."""
        table = multipoles.new_zeros(self.structures, self.atoms, 8).index_copy(2, self.places, multipoles)
        lines = torch.einsum("sncab,snby->sncay", table.unflatten(2, (2, 2, 2)).movedim(4, 2), self.y)
        planes = torch.einsum("sncay,snax->sncxy", lines, self.x)
        return self._spread_along_z(planes.flatten(3))

    def gather(self, potential: Tensor) -> Tensor:  # [structures, *shape] → [structures, atoms, 4]
        """φ and dφ / ds at each atom."""
        planes = self._gather_along_z(potential).unflatten(3, (self.x.shape[3], self.y.shape[3]))
        lines = torch.einsum("sncxy,snby->sncxb", planes, self.y)
        table = torch.einsum("sncxb,snax->snabc", lines, self.x)
        return table.flatten(2).index_select(2, self.places)

    @abstractmethod
    def _spread_along_z(self, planes: Tensor) -> Tensor:  # [structures, atoms, 2, x y] → [structures, *shape]
        """The first of an atom's two `planes` goes with Z, and the second with its slope."""

    @abstractmethod
    def _gather_along_z(self, potential: Tensor) -> Tensor:  # [structures, *shape] → [structures, atoms, 2, x y]
        """The transpose of `_spread_along_z`."""

    @abstractmethod
    def blur(self, axis: int, waves: Tensor) -> Tensor:  # [waves] both
        """The factor by which spreading weakens each of these `waves`, which count periods along that `axis`."""


class ExactStencil(Stencil):
    """X_m(s) = Σ_n cos 2πn (s - m / M) / M, over the waves n that M points hold, for odd M.

    Each atom touches all points, and the transform of the mesh is exactly the structure factor Σ_i q_i exp(-i k · r_i).
    """

    def __init__(self, fractions: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__(fractions, shape)
        in_cell = fractions.remainder(1).to(dtype)
        weights = []
        for axis, points in enumerate(shape):
            frequencies, phases, to_weights = _wave_tables(points, dtype, fractions.device)
            waves = torch.addcmul(phases, in_cell[:, :, axis, None], frequencies).cos()
            weights.append((waves @ to_weights).unflatten(2, (2, points)))
        self.x, self.y, self.z = weights

    def _spread_along_z(self, planes: Tensor) -> Tensor:
        return (planes.flatten(1, 2).mT @ self.z.flatten(1, 2)).view(-1, *self.shape)

    def _gather_along_z(self, potential: Tensor) -> Tensor:
        return (self.z.flatten(1, 2) @ potential.flatten(1, 2).mT).unflatten(1, (self.atoms, 2))

    def blur(self, axis: int, waves: Tensor) -> Tensor:
        return torch.ones_like(waves)


class SplineStencil(Stencil):
    """B-splines, as in particle-mesh Ewald (Essmann et al., J. Chem. Phys. 103, 8577, 1995)."""

    def __init__(self, fractions: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__(fractions, shape)
        device = fractions.device
        in_points = fractions * constant(shape, like=fractions)
        nearest_below = in_points.detach().floor()
        beyond = (in_points - nearest_below).to(dtype)  # t, from 0 to 1
        powers = [torch.ones_like(beyond)]
        for _ in range(1, SPLINE_ORDER):
            powers.append(powers[-1] * beyond)
        by_axis = torch.stack(powers, dim=3).unbind(2)
        self.x, self.y, self.z = (
            (axis_powers @ _spline_table(points, dtype, device)).unflatten(2, (2, SPLINE_ORDER))
            for axis_powers, points in zip(by_axis, shape, strict=True)
        )

        touched = nearest_below.long()[..., None] - torch.arange(SPLINE_ORDER, device=device)
        x, y, z = (touched[:, :, axis] % points for axis, points in enumerate(shape))
        x = x + shape[0] * torch.arange(self.structures, device=device)[:, None, None]
        rows = (x[..., :, None] * shape[1] + y[..., None, :]).flatten(2)
        self.points = (rows[..., :, None] * shape[2] + z[..., None, :]).flatten()  # [structures × atoms × order³]

    def _spread_along_z(self, planes: Tensor) -> Tensor:
        patches = planes.mT @ self.z
        empty_mesh = patches.new_zeros(self.structures * prod(self.shape))
        return empty_mesh.index_add(0, self.points, patches.flatten()).view(-1, *self.shape)

    def _gather_along_z(self, potential: Tensor) -> Tensor:
        patches = potential.flatten().index_select(0, self.points).view(self.structures, self.atoms, -1, SPLINE_ORDER)
        return self.z @ patches.mT

    def blur(self, axis: int, waves: Tensor) -> Tensor:
        """Σ_j X_j cos(2π n d_j / M), for an atom that sits on a point, at the distances d_j from those it touches."""
        points = self.shape[axis]
        on_a_point = _spline_table(points, waves.dtype, waves.device)[0, :SPLINE_ORDER]
        distances = torch.arange(SPLINE_ORDER, dtype=waves.dtype, device=waves.device) - SPLINE_ORDER / 2
        return torch.cos(waves[..., None] * distances * (2 * pi / points)) @ on_a_point


@cache  # for good, since a CUDA graph reads a tensor without keeping it alive
def _wave_tables(points: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """The ω and θ [points] of the waves cos(ω s + θ), and the matrix [points, 2 × points] from them to X and dX / ds.

    The waves are 1, √2 cos 2πn s and √2 sin 2πn s, which are orthonormal on the points.
    """
    numbers = np.arange(points)
    frequencies = 2 * pi * ((numbers + 1) // 2)
    phases = np.where((numbers > 0) & (numbers % 2 == 0), -pi / 2, 0.0)
    squared_norms = np.where(numbers > 0, 2.0, 1.0)[:, None]
    angles = frequencies[:, None] * numbers / points + phases[:, None]  # [waves, points]
    values = squared_norms * np.cos(angles) / points
    # X_m depends on s - m / M, so its slope in s is minus that in the place of the point.
    slopes = squared_norms * frequencies[:, None] * np.sin(angles) / points
    return _as_tensors([frequencies, phases, np.hstack([values, slopes])], dtype, device)


@cache
def _spline_table(points: int, dtype: torch.dtype, device: torch.device) -> Tensor:  # [order, 2 × order]
    """From the powers of t to X and dX / ds. With the order p, the point that lies t + j below an atom has the weight

    Σ_(k ≤ j) (-1)^k C(p, k) (t + j - k)^(p - 1) / (p - 1)!
    """
    order = SPLINE_ORDER
    values = np.zeros((order, order))  # [power of t, j]
    for j in range(order):
        for k in range(j + 1):
            term = np.polynomial.Polynomial([j - k, 1]) ** (order - 1)
            values[:, j] += (-1) ** k * comb(order, k) / factorial(order - 1) * term.coef
    slopes = np.zeros_like(values)
    slopes[:-1] = points * np.polynomial.polynomial.polyder(values)
    return _as_tensors([np.hstack([values, slopes])], dtype, device)[0]


def _as_tensors(arrays: list[np.ndarray], dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    with torch.inference_mode(False):  # autograd must be able to save them, whoever asked first
        return tuple(torch.tensor(array, dtype=dtype, device=device) for array in arrays)
