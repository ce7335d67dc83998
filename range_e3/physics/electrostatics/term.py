"""The electrostatic term: from the atoms' last features to charges and dipoles, and from those to an energy."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backbones import Edges
from backbones.activations import Silu
from backbones.linear import Affine, Linear
from data_lmdb import Batch
from range_e3.constants import constant
from range_e3.physics.coulomb import COULOMB_CONSTANT, CoulombPlan, CoulombSum, plan_sums
from range_e3.physics.electrostatics.bonds import Bonds
from range_e3.physics.electrostatics.conservation import conserved
from range_e3.physics.electrostatics.electronegativity import first_charge
from range_e3.physics.electrostatics.options import ElectrostaticOptions

HIDDEN = 32  # channels
QUIET_START = 0.1  # of the last weights, so that training begins with the charges of the elements
CHARGE_UNIT = 0.2  # e, of the network's numbers
FAINT = 0.1  # the charges that join a trained model then have a hundredth of their energy
LOG_BOUND = 3.0  # of an affinity, and of a polarisability in Å³


class Polarised(NamedTuple):
    """The atoms' charges and dipoles, and their energy."""

    energy: Tensor  # [atoms] eV, float64
    carried: Tensor  # [atoms, 1] e, float64; an atom's charge, but for what its neighbours have passed to it
    passed: Tensor  # [pairs, 1] e, from the second atom of each pair to the first
    dipoles: Tensor  # [atoms, 3] e Å, with the induced ones
    edges: Edges


class Electrostatics(nn.Module):
    """E = (k / 2ε∞) Σ_i [q_i φ(r_i) + u_i · ∇φ(r_i) - α_i |∇φ(r_i)|² / ε∞], with the potential φ of the others.

    Args:
        options: With no open one.
        channels: Of an atom's scalars.
        atomic_numbers: Of the model's elements.
        cutoff: Of the pairs, in Å.
    """

    def __init__(
        self, options: ElectrostaticOptions, channels: int, atomic_numbers: Sequence[int], cutoff: float
    ) -> None:
        super().__init__()
        self.options = options
        self.reach = options.charge_reach or inf
        self.first_charges = [first_charge(number) for number in atomic_numbers]
        self.element_charges = nn.Parameter(torch.zeros(len(atomic_numbers)))
        self.hidden = nn.Sequential(Affine(channels, HIDDEN), Silu(HIDDEN))
        self.readout = Linear(HIDDEN, 3, start=QUIET_START)  # c̃, and the logarithms of affinity and polarisability
        self.bonds = Bonds(channels, cutoff, options.atomic_dipoles, start=QUIET_START)
        self.coulomb = CoulombSum()

    def become_faint(self) -> None:
        """For a warm start: shrink all charges and dipoles. At zero the energy would have no slope to learn from."""
        with torch.no_grad():
            first = constant(self.first_charges, like=self.element_charges)
            self.element_charges.copy_((FAINT - 1) * first / CHARGE_UNIT)
            self.readout.weight.mul_(FAINT)
            self.bonds.radial_weights.mul_(FAINT)

    def plan(self, batch: Batch) -> CoulombPlan:
        """How to sum Coulomb's law for `batch`: the plan that it has, if that is for this model."""
        width, dtype = self.options.smearing, self.element_charges.dtype
        if isinstance(batch.plan, CoulombPlan) and (batch.plan.width, batch.plan.dtype) == (width, dtype):
            return batch.plan
        return plan_sums(batch, width, dtype)

    def forward(
        self,
        scalars: Tensor,  # [atoms, channels] after the last exchange, so masters can move charge
        species: Tensor,  # [atoms]
        edges: Edges,
        batch: Batch,
    ) -> Polarised:
        options = self.options
        own_charge, logarithms = self.readout(self.hidden(scalars)).split([1, 2], dim=1)
        affinity, polarisability = torch.exp(LOG_BOUND * torch.tanh(logarithms / LOG_BOUND)).split(1, dim=1)
        carried = self._carried_charges(own_charge, affinity, species, batch)
        bonds = self.bonds(scalars, edges)

        multipoles = torch.cat([carried.to(scalars.dtype) + bonds.charges, bonds.dipoles], dim=1)
        potentials = self.coulomb(multipoles, batch, self.plan(batch))
        twice_the_energy = (multipoles * potentials).sum(1)
        dipoles = bonds.dipoles
        if options.induction:
            slope = potentials[:, 1:]
            induced = -polarisability * slope / options.permittivity
            twice_the_energy = twice_the_energy + (induced * slope).sum(1)
            dipoles = dipoles + induced
        energy = twice_the_energy.double() * (COULOMB_CONSTANT / (2 * options.permittivity))
        return Polarised(energy, carried, bonds.passed, dipoles, edges)

    def _carried_charges(self, own: Tensor, affinity: Tensor, species: Tensor, batch: Batch) -> Tensor:  # [atoms, 1]
        """c_i in float64, from the element's charge and the network's `own` number for each atom."""
        of_elements = constant(self.first_charges, like=own) + CHARGE_UNIT * self.element_charges
        proposed = of_elements.index_select(0, species)[:, None]
        if self.options.charge_transfer:
            proposed = proposed + CHARGE_UNIT * own
        fragments = None if self.reach == inf or batch.pairs is None else batch.pairs.fragments
        return conserved(proposed.double(), affinity.double(), batch, fragments)
