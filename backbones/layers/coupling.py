"""The product of two irreps, projected on a third."""

from functools import cache

import numpy as np
import torch
from e3nn import o3

from backbones.kernels import Block, Rows


@cache
def clebsch_gordan(left: int, right: int, degree: int) -> np.ndarray:  # [2 left + 1, 2 right + 1, 2 degree + 1]
    """C = √(2 l + 1) × Wigner's 3j symbol in e3nn's basis. It maps components of unit variance to unit variance."""
    return o3.wigner_3j(left, right, degree, dtype=torch.float64, device="cpu").numpy() * (2 * degree + 1) ** 0.5


def natural_irrep(degree: int) -> o3.Irrep:
    """That of the spherical harmonics, with the parity (-1)^degree."""
    return o3.Irrep(degree, (-1) ** degree)


def coupled_degrees(left: int, right: int) -> range:
    """|l₁ - l₂| to l₁ + l₂."""
    return range(abs(left - right), left + right + 1)


def couple(
    rows: Rows,
    left: Block,  # [2 l₁ + 1]
    right: Block,  # [2 l₂ + 1]
    degree: int,
) -> Block:  # [2 degree + 1]
    """(left ⊗ right)_k = Σ_ij C_ijk left_i right_j, within a formula."""
    return rows.bilinear(clebsch_gordan(len(left) // 2, len(right) // 2, degree), left, right)
