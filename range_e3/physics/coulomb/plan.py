"""Choose how to sum each structure's potential: over its pairs, on a mesh, or on both. This runs on the host.

pairs         for a molecule. The cost grows as N².
exact mesh    Ewald's sum over all waves that count, for a cell of up to some hundred atoms.
spline mesh   particle-mesh Ewald, for anything larger. The cost grows as N log N.
both          for a few atoms in a large cell: the mesh sums wider Gaussians, and the pairs the difference.
"""

from collections import defaultdict
from math import ceil, hypot, inf, log, prod, sqrt
from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import next_fast_len

from data_lmdb import Batch, InputError
from data_lmdb.batch import Geometry
from range_e3.physics.coulomb.box import open_directions
from range_e3.physics.coulomb.stencils import SPLINE_ORDER

NEGLIGIBLE = {torch.float32: 1e-6, torch.float64: 1e-13}  # a Gaussian ends where it has fallen to this
SPLINE_POINTS = 2.0  # along one σ
LENGTH_STEP = 2 ** (1 / 8)  # open lengths are powers of this, so that moving atoms seldom change the plan
SMALL = 64  # atoms; smaller structures share one group
ALWAYS_BY_PAIRS = 2_000  # atoms of a molecule

# Rough times for the potential and its derivatives on a CPU, in ns. They only decide among the ways.
PAIR_COST = 13.0  # for each ordered pair
POINT_COST = 35.0  # for each point of a mesh
EXACT_COST = 1.3  # for each atom and point of an exact mesh
SPLINE_COST = 6_000.0  # for each atom on a spline mesh
PRICE_OF_EXACTNESS = {torch.float32: 1.0, torch.float64: 20.0}  # an exact way may cost so many spline meshes
MOST_COST = 2e10


class Mesh(NamedTuple):
    """A mesh that fills a `Box`."""

    shape: tuple[int, ...]  # points along each of the box's vectors
    open_lengths: tuple[float, ...]  # Å, of the box
    width: float  # Å, the σ that the mesh sums
    is_exact: bool  # otherwise atoms meet it through splines


class Group(NamedTuple):
    """Structures that are alike enough to be summed together."""

    structures: tuple[int, ...]  # their places in the batch
    atoms: int  # of the largest
    periodic_axes: tuple[int, ...]
    by_pairs: bool
    mesh: Mesh | None


class CoulombPlan(NamedTuple):
    """For Gaussians of this `width` σ (Å), to the precision of this `dtype`. It holds no tensor."""

    width: float
    dtype: torch.dtype
    groups: tuple[Group, ...]


class _Extent(NamedTuple):
    """The largest sizes among the structures of a group, and the smallest height, in Å."""

    atoms: int
    periodic: list[float]  # of the periodic cell vectors
    open: list[float]  # between the outermost atoms, along each open direction
    height: float  # between two lattice planes, or the period of a wire


def plan_sums(batch: Batch, width: float, dtype: torch.dtype) -> CoulombPlan:
    """The cheapest way for each structure of `batch`. One that is too large for any is refused."""
    alike: dict[tuple, dict[int, Geometry]] = defaultdict(dict)
    for index, geometry in enumerate(batch.geometries()):
        axes = tuple(np.flatnonzero(geometry.pbc).tolist())
        sizes = [max(len(geometry.positions), SMALL), *(hypot(*geometry.cell[axis]) for axis in axes)]
        octaves = tuple(int(size).bit_length() for size in sizes)
        alike[axes, octaves][index] = geometry

    groups = []
    for (axes, _), members in alike.items():
        atoms = max(len(geometry.positions) for geometry in members.values())
        by_pairs, mesh = True, None
        if axes or atoms > ALWAYS_BY_PAIRS:
            by_pairs, mesh = _cheapest(_extent(list(members.values()), axes, atoms), width, dtype)
        groups.append(Group(tuple(members), atoms, axes, by_pairs, mesh))
    return CoulombPlan(width, dtype, tuple(groups))


def _extent(geometries: list[Geometry], axes: tuple[int, ...], atoms: int) -> _Extent:
    periodic = np.stack([geometry.cell[list(axes)] for geometry in geometries])  # [structures, axes, 3]
    gram = periodic @ periodic.mT
    lengths = np.sqrt(np.linalg.diagonal(gram)).max(0)
    height = (np.linalg.diagonal(np.linalg.inv(gram)) ** -0.5).min(initial=inf)

    thickness = np.zeros(3 - len(axes))
    if len(axes) < 3:
        directions = open_directions(torch.from_numpy(periodic)).numpy()
        for geometry, own_directions in zip(geometries, directions, strict=True):
            thickness = np.maximum(thickness, np.ptp(geometry.positions @ own_directions.T, axis=0))
    return _Extent(atoms, lengths.tolist(), thickness.tolist(), float(height))


def _cheapest(extent: _Extent, width: float, dtype: torch.dtype) -> tuple[bool, Mesh | None]:
    """Whether to sum pairs, and the mesh."""
    tail = sqrt(-2 * log(NEGLIGIBLE[dtype]))  # a Gaussian ends at r = tail σ, and its transform at k = tail / σ
    pair_cost = PAIR_COST * extent.atoms**2
    spline = _spline_mesh(extent, width, tail)
    costs: dict[tuple[bool, Mesh | None], float] = {(False, spline): _cost(spline, extent.atoms)}
    if not extent.periodic:
        costs[True, None] = pair_cost
    else:
        exact = _exact_mesh(extent, width, tail)
        costs[False, exact] = _cost(exact, extent.atoms)
        # Gaussians of this width differ from narrower ones within half a cell only, where an atom has one image.
        widest = _rounded_up(extent.height / (2 * tail)) / LENGTH_STEP
        if widest > width:
            coarse = _exact_mesh(extent, widest, tail)
            costs[True, coarse] = pair_cost + _cost(coarse, extent.atoms)

    affordable = {way: cost for way, cost in costs.items() if cost <= MOST_COST}
    if not affordable:
        sizes = " × ".join(f"{size:.0f}" for size in extent.periodic + extent.open)
        raise InputError(
            f"A structure of {extent.atoms:,} atoms that spans {sizes} Å is too large for the sum of Coulomb's law. "
            "Remove empty space from it, or train with a wider model.smearing."
        )
    if (False, spline) in affordable:
        affordable[False, spline] *= PRICE_OF_EXACTNESS[dtype]
    return min(affordable, key=affordable.__getitem__)


def _cost(mesh: Mesh, atoms: int) -> float:
    points = prod(mesh.shape)
    per_atom = EXACT_COST * points if mesh.is_exact else SPLINE_COST
    return POINT_COST * points + per_atom * atoms


def _exact_mesh(extent: _Extent, width: float, tail: float) -> Mesh:
    """2 n + 1 points hold the waves -n to n."""
    open_lengths = _open_lengths(extent.open, margin=tail * width)
    highest_waves = [ceil(tail / width * length / (2 * np.pi)) for length in (*extent.periodic, *open_lengths)]
    return Mesh(tuple(2 * n + 1 for n in highest_waves), open_lengths, width, is_exact=True)


def _spline_mesh(extent: _Extent, width: float, tail: float) -> Mesh:
    open_lengths = _open_lengths(extent.open, margin=tail * width)
    least_points = [ceil(SPLINE_POINTS * length / width) for length in (*extent.periodic, *open_lengths)]
    shape = tuple(next_fast_len(max(points, SPLINE_ORDER), real=True) for points in least_points)
    return Mesh(shape, open_lengths, width, is_exact=False)


def _open_lengths(thickness: list[float], margin: float) -> tuple[float, ...]:
    """Coulomb's law is cut off at half of each length. Every pair is nearer than that, and every false image farther.

    A wire's is cut off on a cylinder, so both of its lengths follow from the diagonal.
    """
    is_wire = len(thickness) == 2
    spans = [hypot(*thickness)] * 2 if is_wire else thickness
    return tuple(_rounded_up(2 * (span + margin)) for span in spans)


def _rounded_up(length: float) -> float:
    return LENGTH_STEP ** ceil(log(length, LENGTH_STEP))
