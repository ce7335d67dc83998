"""Carry out a plan: the potential and its slope at every atom of a batch."""

from math import ceil, pi

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from data_lmdb import Batch
from range_e3.physics.coulomb.box import Box, periodic_vectors
from range_e3.physics.coulomb.mesh import mesh_sum
from range_e3.physics.coulomb.pairs import LANES, PairSum
from range_e3.physics.coulomb.plan import CoulombPlan, Group

COULOMB_CONSTANT = 14.399645  # e² / 4πε0, eV Å


class CoulombSum(nn.Module):
    """φ(r_i) = Σ_j (q_j + u_j · ∇_j) g(|r_i - r_j|), over all other atoms j of a structure and all periodic images.

    It has no weights. The energy is COULOMB_CONSTANT / 2 · Σ_i (q_i φ + u_i · ∇φ), which is `multipoles · potentials`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.pair_sum = PairSum()

    def forward(
        self,
        multipoles: Tensor,  # [atoms, 4] the charge q in e, and the dipole u in e Å
        batch: Batch,
        plan: CoulombPlan,
    ) -> Tensor:  # [atoms, 4] the potentials: φ in e / Å, and ∇φ in e / Å²
        potentials = torch.zeros_like(multipoles)
        for group in plan.groups:
            members = _members(group, batch)
            atoms, is_real = _table_of_atoms(group, members, batch)
            positions = batch.positions.index_select(0, atoms).view(len(members), -1, 3)
            sources = (multipoles.index_select(0, atoms) * is_real).view(len(members), -1, 4)
            found = self._of_group(positions, sources, batch.cell.index_select(0, members), group, plan.width)
            potentials = potentials.index_add(0, atoms, found.flatten(0, 1) * is_real)
        return potentials

    def _of_group(
        self,
        positions: Tensor,  # [structures, atoms, 3] Å
        multipoles: Tensor,  # [structures, atoms, 4]
        cell: Tensor,  # [structures, 3, 3] Å
        group: Group,
        width: float,  # σ, Å
    ) -> Tensor:  # like `multipoles`
        mesh = group.mesh
        if mesh is None:
            return self.pair_sum(positions, multipoles, width, None)
        box = Box(periodic_vectors(cell, group.periodic_axes), mesh.open_lengths)
        potentials = mesh_sum(positions, multipoles, box, mesh)
        if not group.by_pairs:
            return potentials

        # Ewald's split: the mesh had wider Gaussians, and the difference has a short range.
        narrow = self.pair_sum(positions, multipoles, width, box)
        wide = self.pair_sum(positions, multipoles, mesh.width, box)
        potentials = potentials + (narrow - wide)
        if box.periodic_axes < 3:
            return potentials
        # The pairs have no background, so the mean of their potential over the cell is taken off.
        charge_density = multipoles[:, :, :1].sum(1, keepdim=True) / box.volume.to(narrow.dtype)[:, None, None]
        mean = 2 * pi * (mesh.width**2 - width**2) * charge_density
        return potentials - pad(mean, (0, 3))


def _members(group: Group, batch: Batch) -> Tensor:  # [structures of the group]
    device = batch.sizes.device
    if len(group.structures) == len(batch):  # a GPU's host would wait for the copy of a list
        return torch.arange(len(batch), device=device)
    return torch.tensor(group.structures, device=device)


def _table_of_atoms(group: Group, members: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:  # [rows], [rows, 1]
    """The atoms of each of the `members` in turn, all filled up to one length with their last, and which are real."""
    length = LANES * ceil(group.atoms / LANES) if group.by_pairs else group.atoms
    places = torch.arange(length, device=members.device)
    sizes = batch.sizes.index_select(0, members)[:, None]
    ends = batch.sizes.cumsum(0).index_select(0, members)[:, None]
    atoms = torch.minimum(ends - sizes + places, ends - 1)
    return atoms.flatten(), (places < sizes).view(-1, 1)
