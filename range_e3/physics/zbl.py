"""Screened nuclear repulsion (Ziegler, Biersack, Littmark, 1985), which keeps atoms apart where data is silent."""

import torch
from ase.data import covalent_radii
from torch import Tensor

from backbones import Edges
from backbones.layers.geometry import envelope
from range_e3.constants import constant

COULOMB = 14.399645  # e² / (4 π ε0), eV Å
SCREENING_LENGTH = 0.46850  # Å
SCREENING = ((0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162))  # weight, decay


def zbl_energy(
    numbers: Tensor,  # [atoms]
    edges: Edges,
    cutoff: float,
) -> Tensor:  # [atoms] eV
    """Each pair's repulsion, faded out at the sum of its covalent radii and shared between its atoms."""
    distance = edges.vectors.norm(dim=-1)
    pair = torch.stack([numbers[edges.first], numbers[edges.second]])
    charges = pair.to(distance.dtype)
    reduced = distance * (charges**0.23).sum(0) / SCREENING_LENGTH
    screening = sum(weight * torch.exp(-decay * reduced) for weight, decay in SCREENING)
    reach = constant(covalent_radii, distance)[pair].sum(0).clamp(max=cutoff)
    half = 0.5 * COULOMB * charges.prod(0) / distance * screening * envelope(torch.relu(1 - distance / reach), 6)
    return distance.new_zeros(len(numbers)).index_add(0, edges.first, half).index_add(0, edges.second, half)
