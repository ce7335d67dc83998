"""The Fourier transform G(k) of g(r) = erf(r / √2σ) / r, on the waves of a mesh.

A mesh repeats in all directions. Along an open one, g is therefore cut off at half of the box, so that no atom feels a
false image. For slabs and wires this follows Rozzi et al., Phys. Rev. B 73, 205119 (2006).
"""

from math import log, pi, sqrt

import numpy as np
import torch
from scipy.special import j0, j1
from torch import Tensor

from range_e3.physics.coulomb.box import Box
from range_e3.physics.coulomb.plan import Mesh

BESSEL_STEP, BESSEL_NODES = 0.15, 80  # of the integral for K_ν(x), which is then exact from x = 0.0004 on


def wave_numbers(shape: tuple[int, ...], like: Tensor) -> list[Tensor]:  # [x, 1, 1], [y, 1] and [z]
    """The periods n of each wave along each vector of the box, in the order of `torch.fft.rfftn`."""
    along_x, along_y = (_centred(points, like) for points in shape[:2])
    along_z = torch.arange(shape[2] // 2 + 1, dtype=like.dtype, device=like.device)
    return [along_x[:, None, None], along_y[:, None], along_z]


def green_function(box: Box, mesh: Mesh, dtype: torch.dtype) -> Tensor:  # [structures or 1, x, y, z] Å²
    """Bulk has 4π exp(-σ² k² / 2) / k², and nothing at k = 0: a uniform background cancels its total charge."""
    dual = box.dual.to(dtype)
    if box.periodic_axes == 0:
        return _of_a_molecule(mesh, like=dual)

    numbers = wave_numbers(mesh.shape, like=dual)
    steps = (2 * pi * dual)[:, :, :, None, None, None].unbind(1)  # each [structures, 3, 1, 1, 1]
    parts = [n * step for n, step in zip(numbers, steps, strict=True)]  # k is their sum
    squared = (parts[0] + parts[1] + parts[2]).square().sum(1)
    is_uniform = (numbers[0] == 0) & (numbers[1] == 0) & (numbers[2] == 0)
    bulk = torch.exp(squared * (-0.5 * mesh.width**2)) * (4 * pi) / (squared + is_uniform)
    if box.periodic_axes == 3:
        return bulk.masked_fill(is_uniform, 0)

    radius = box.open_lengths[0] / 2
    if box.periodic_axes == 2:
        cut_off = bulk * _slab_factor(parts[0] + parts[1], numbers, radius)
        return cut_off.masked_fill(is_uniform, -2 * pi * radius**2)
    cut_off = bulk * _wire_factor(steps[0].norm(dim=1), numbers[0], mesh.shape, radius)
    return cut_off.masked_fill(is_uniform, -pi * radius**2 * (2 * log(radius) - 1))


def _of_a_molecule(mesh: Mesh, like: Tensor) -> Tensor:  # [1, x, y, z]
    """g itself on the points of the mesh, each at its nearest image, and then transformed (Hockney's method)."""
    spacings = [length / points for length, points in zip(mesh.open_lengths, mesh.shape, strict=True)]
    x, y, z = (_centred(points, like) * spacing for points, spacing in zip(mesh.shape, spacings, strict=True))
    distance = (x[:, None, None] ** 2 + y[:, None] ** 2 + z**2).sqrt().clamp(min=1e-9 * mesh.width)
    g = torch.erf(distance / (sqrt(2) * mesh.width)) / distance
    return torch.fft.rfftn(g).real[None] * float(np.prod(spacings))


def _slab_factor(
    in_plane: Tensor,  # [structures, 3, x, y, 1] k∥
    numbers: list[Tensor],  # from `wave_numbers`
    radius: float,  # R, Å
) -> Tensor:  # [structures, x, y, z]
    """1 - exp(-|k∥| R) cos(k_z R), for a cut at |z| = R. A charged sheet then has the potential -2π |z| Q / area."""
    is_flat = (numbers[0] == 0) & (numbers[1] == 0)
    length = (in_plane.square().sum(1) + is_flat).sqrt() * ~is_flat  # √0 has no slope
    cosine = 1 - 2 * (numbers[2] % 2)  # k_z R = π n_z
    return 1 - torch.exp(-radius * length) * cosine


def _wire_factor(
    step: Tensor,  # [structures, 1, 1, 1] 2π / period
    along: Tensor,  # [x, 1, 1] the periods n along the wire
    shape: tuple[int, ...],
    radius: float,  # R, Å
) -> Tensor:  # [structures, x, y, z]
    """1 + k⊥R J_1(k⊥R) K_0(x) - J_0(k⊥R) x K_1(x), with x = |k∥| R, for a cut on a cylinder.

    Where k∥ = 0, K_0 stands for -ln(R / 1 Å). A charged line then has the potential -2 ln(distance / 1 Å) Q / period.
    """
    x = radius * step * along.abs()
    k0, k1 = _bessel_k(x)
    k0 = k0.masked_fill(along == 0, -log(radius))
    x_k1 = (x * k1).masked_fill(along == 0, 1)

    _, n_y, n_z = wave_numbers(shape, like=torch.empty(0, dtype=torch.float64))
    across = pi * torch.hypot(n_y, n_z).numpy()  # k⊥R
    return 1 + x.new_tensor(across * j1(across)) * k0 - x.new_tensor(j0(across)) * x_k1


def _bessel_k(x: Tensor) -> tuple[Tensor, Tensor]:  # all of one shape
    """K_0 and K_1, from K_ν(x) = ∫ exp(-x cosh t) cosh νt dt over t > 0. torch's own have no derivatives."""
    cosh = torch.cosh(BESSEL_STEP * (torch.arange(BESSEL_NODES, dtype=x.dtype, device=x.device) + 0.5))
    terms = BESSEL_STEP * torch.exp(-x[..., None] * cosh)
    return terms.sum(-1), (terms * cosh).sum(-1)


def _centred(points: int, like: Tensor) -> Tensor:  # [points]
    """0, 1, 2, ..., -2, -1."""
    numbers = torch.arange(points, dtype=like.dtype, device=like.device)
    return numbers - points * (numbers > points // 2)
