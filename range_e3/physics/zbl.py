"""Screened nuclear repulsion (Ziegler, Biersack, Littmark, 1985), which keeps atoms apart where data is silent."""

from typing import NamedTuple

import torch
from ase.data import covalent_radii
from torch import Tensor

from backbones import Edges
from backbones.layers.geometry import envelope
from range_e3.constants import constant


class ScreeningTerm(NamedTuple):
    """One term c exp(-d x) of the screening function."""

    weight: float  # c
    decay: float  # d


class ZblConstants(NamedTuple):
    """Those of the equation in `zbl_energy`."""

    coulomb: float  # e² / (4 π ε0), eV Å
    length: float  # a, Å
    exponent: float  # p
    screening: tuple[ScreeningTerm, ...]


FORMS = {
    "universal": ZblConstants(
        coulomb=14.399645,
        length=0.46850,
        exponent=0.23,
        screening=(
            ScreeningTerm(weight=0.18175, decay=3.19980),
            ScreeningTerm(weight=0.50986, decay=0.94229),
            ScreeningTerm(weight=0.28022, decay=0.40290),
            ScreeningTerm(weight=0.02817, decay=0.20162),
        ),
    ),
    "mace": ZblConstants(  # mace-torch's, with about half the screening length
        coulomb=14.3996,
        length=0.4543 * 0.529,
        exponent=0.3,
        screening=(
            ScreeningTerm(weight=0.1818, decay=3.2),
            ScreeningTerm(weight=0.5099, decay=0.9423),
            ScreeningTerm(weight=0.2802, decay=0.4028),
            ScreeningTerm(weight=0.02817, decay=0.2016),
        ),
    ),
}


def zbl_energy(
    numbers: Tensor,  # [atoms] the nuclear charges Z
    edges: Edges,  # each pair once
    cutoff: float,  # Å, of the edges
    constants: ZblConstants,
    envelope_power: int,
    scale: float,  # a factor of the whole
) -> Tensor:  # [atoms] eV
    """Half of each pair's repulsion for each of its atoms.

        E_ij = (e² / 4πε0) Z_i Z_j / r · Σ_n c_n exp(-d_n x) · f(r / R_ij),    x = r (Z_i^p + Z_j^p) / a

    The envelope f fades it out at R_ij, which is the sum of the two covalent radii, or the cutoff if that is less.
    """
    distance = edges.vectors.norm(dim=-1)
    pair_numbers = torch.stack([numbers[edges.first], numbers[edges.second]])  # [2, pairs]
    charges = pair_numbers.to(distance.dtype)

    reduced_distance = distance * (charges**constants.exponent).sum(0) / constants.length
    screening = sum(term.weight * torch.exp(-term.decay * reduced_distance) for term in constants.screening)

    radii = constant(covalent_radii, like=distance)[pair_numbers]
    fade_distance = radii.sum(0).clamp(max=cutoff)
    fade = envelope(torch.relu(1 - distance / fade_distance), envelope_power)

    half = 0.5 * scale * constants.coulomb * charges.prod(0) / distance * screening * fade
    return distance.new_zeros(len(numbers)).index_add(0, edges.first, half).index_add(0, edges.second, half)
