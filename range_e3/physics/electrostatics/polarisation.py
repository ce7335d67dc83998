"""What can be measured of the charges: the dipole moment P, and the Born charges Z*_iαβ = ∂P_α / ∂r_iβ."""

from collections.abc import Collection
from math import pi

import torch
from torch import Tensor

from data_lmdb import Batch
from range_e3.lattice import Lattice, open_across_vacuum
from range_e3.physics.electrostatics.term import Polarised

CHEAP_LABELS = ("charges", "dipole")
ELECTRIC_LABELS = (*CHEAP_LABELS, "born_charges")  # the last takes three backward passes


class Polarisation:
    """Of the structures of `batch`, whose atoms are `polarised` by a model that `transfers_charge` or not.

        P = Σ_i c_i r_i - Σ_pairs t_ij r_ij + Σ_i u_i

    Atom i carries the charge c_i, and gets t_ij from its neighbour j. Only the first sum needs an origin.
    """

    def __init__(self, polarised: Polarised, batch: Batch, transfers_charge: bool) -> None:
        assert batch.pairs is not None and batch.pairs.fragments is not None
        fragments = batch.pairs.fragments
        self.polarised = polarised
        self.batch = batch
        self.joining = fragments.joining  # Å
        self.transfers_charge = transfers_charge
        self.is_endless = batch.sizes.new_zeros(len(batch), dtype=torch.bool)  # [structures]
        self.has_endless = fragments.endless is not None
        if fragments.endless is not None:
            in_endless = fragments.endless[fragments.of_atom].long()
            self.is_endless = batch.sizes.new_zeros(len(batch)).index_add(0, batch.structure, in_endless) > 0
        self.positions = batch.positions
        if fragments.image is not None:
            self.positions = self.positions + batch.translations(fragments.image)  # each fragment is now whole

    def outputs(self, names: Collection[str], create_graph: bool) -> dict[str, Tensor]:
        """Those of the labels charges, dipole and born_charges that are among `names`."""
        found = {}
        if "charges" in names:
            found["charges"] = self.charges()
        if "dipole" in names:
            found["dipole"] = self.dipole()
        if "born_charges" in names:
            found["born_charges"] = self.born_charges(create_graph)
        return found

    def charges(self) -> Tensor:  # [atoms] e
        """Summed in float64, so that they give the total charge to that precision."""
        edges, passed = self.polarised.edges, self.polarised.passed.double()
        return self.polarised.carried.index_add(0, edges.first, passed).index_add(0, edges.second, -passed)[:, 0]

    def dipole(self) -> Tensor:  # [structures, 3] e Å
        """About the origin, which matters for an ion only. A wire, a slab or bulk has none, and gets NaN."""
        moments = self.polarised.carried * self.positions + self._local_moments()
        dipole = moments.new_zeros(len(self.batch), 3).index_add(0, self.batch.structure, moments)
        return dipole.masked_fill(self.is_endless[:, None], torch.nan)

    def born_charges(self, create_graph: bool) -> Tensor:  # [atoms, 3, 3] e
        """Z*_i = c_i 1 + Σ_j (r_j - r_i) ⊗ ∂c_j/∂r_i + the slope of the local moments.

        Along the periodic directions of an endless structure, r_j - r_i has no single value. There the sum over j is
        taken against the longest wave, and only if the model transfers charge, since c is otherwise constant.
        """
        batch, carried = self.batch, self.polarised.carried
        levers = self.positions.detach()
        if self.has_endless:
            opened = open_across_vacuum(batch, self.joining)
            across = (opened.positions[:, None] @ Lattice(opened).open_projector()[batch.structure])[:, 0]
            levers = torch.where(self.is_endless[batch.structure, None], across, levers)

        moments = (carried * levers + self._local_moments()).sum(0)
        slopes = torch.stack([self._slope(component, create_graph) for component in moments], dim=1)
        born = slopes + carried[:, :, None] * torch.eye(3, device=carried.device)
        if self.has_endless and self.transfers_charge:
            born = born + self._transfer_along_the_cell(opened, create_graph)
        return born

    def _local_moments(self) -> Tensor:  # [atoms, 3] e Å, float64
        edges = self.polarised.edges
        of_pairs = -self.polarised.passed * edges.vectors
        return self.polarised.dipoles.index_add(0, edges.first, of_pairs).double()

    def _transfer_along_the_cell(self, opened: Batch, create_graph: bool) -> Tensor:  # [atoms, 3, 3]
        """Σ_n a_n ⊗ Σ_j sin 2π(s_jn - s_in) ∂c_j/∂r_i / 2π, with the cell vectors a_n and the fractions s along them.

        n counts the directions in which the `opened` batch is periodic. The sum is exact as far as charge moves over
        less than a cell. Its mean is taken off, since no charge flows when all atoms move together.
        """
        batch, carried = self.batch, self.polarised.carried[:, 0]
        lattice = Lattice(opened)
        vectors = (lattice.vectors * self.is_endless[:, None, None])[batch.structure]  # [atoms, n, 3]
        angles = 2 * pi * (lattice.dual[batch.structure] @ opened.positions[:, :, None])  # [atoms, n, 1]
        transfer = carried.new_zeros(len(carried), 3, 3)
        for axis in range(3):
            sine, cosine = angles[:, axis].sin(), angles[:, axis].cos()
            of_sine = self._slope(carried @ sine[:, 0], create_graph)
            of_cosine = self._slope(carried @ cosine[:, 0], create_graph)
            flux = (cosine * of_sine - sine * of_cosine) / (2 * pi)
            transfer = transfer + vectors[:, axis, :, None] * flux[:, None]
        totals = transfer.new_zeros(len(batch), 3, 3).index_add(0, batch.structure, transfer)
        return transfer - (totals / batch.sizes[:, None, None])[batch.structure]

    def _slope(self, value: Tensor, create_graph: bool) -> Tensor:  # [] → [atoms, 3]
        return torch.autograd.grad(value, self.batch.positions, retain_graph=True, create_graph=create_graph)[0]
