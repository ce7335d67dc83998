"""The potential at each atom, through a mesh: spread the sources, apply G(k), and gather the result."""

from math import pi, prod, sqrt

import torch
from torch import Tensor

from range_e3.constants import constant
from range_e3.physics.coulomb.box import Box
from range_e3.physics.coulomb.green import green_function, wave_numbers
from range_e3.physics.coulomb.plan import Mesh
from range_e3.physics.coulomb.stencils import ExactStencil, SplineStencil

MESH_AXES = (1, 2, 3)


def mesh_sum(
    positions: Tensor,  # [structures, atoms, 3] Å, float64
    multipoles: Tensor,  # [structures, atoms, 4] q and u
    box: Box,
    mesh: Mesh,
) -> Tensor:  # [structures, atoms, 4] φ and ∇φ
    """φ(r) = Σ_k G(k) exp(i k · r) Σ_j (q_j - i k · u_j) exp(-i k · r_j) / V, less each atom's own part."""
    dtype = multipoles.dtype
    stencil = (ExactStencil if mesh.is_exact else SplineStencil)(positions @ box.dual.mT, mesh.shape, dtype)
    dual = box.dual.to(dtype)
    charges, dipoles = multipoles.split([1, 3], dim=2)
    density = stencil.spread(torch.cat([charges, dipoles @ dual.mT], dim=2))

    x, y, z = (stencil.blur(axis, waves) for axis, waves in enumerate(wave_numbers(mesh.shape, like=dual)))
    points_per_volume = (prod(mesh.shape) / box.volume).to(dtype)[:, None, None, None]
    response = green_function(box, mesh, dtype) * (points_per_volume / (x * y * z) ** 2)
    potential = torch.fft.irfftn(torch.fft.rfftn(density, dim=MESH_AXES) * response, mesh.shape, dim=MESH_AXES)

    values, slopes = stencil.gather(potential).split([1, 3], dim=2)
    with_own_part = torch.cat([values, slopes @ dual], dim=2)
    return with_own_part - multipoles * constant(_own_response(mesh.width), like=multipoles)


def _own_response(width: float) -> list[float]:
    """At its own centre a source has φ = q g(0), and ∇φ = -u g''(0)."""
    at_centre = sqrt(2 / pi) / width
    return [at_centre, *[at_centre / (3 * width**2)] * 3]
