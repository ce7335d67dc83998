"""Coulomb's law for Gaussian charges and dipoles in molecules, wires, slabs and bulk. Nothing here is learned.

Two unit charges at a distance r have the energy g(r) = erf(r / √2σ) / r, times Coulomb's constant. `CoulombSum` gives
each atom the potential of all others. docs/electrostatics.md has the equations.
"""

from range_e3.physics.coulomb.plan import CoulombPlan, plan_sums
from range_e3.physics.coulomb.summation import COULOMB_CONSTANT, CoulombSum

__all__ = ["COULOMB_CONSTANT", "CoulombSum", "CoulombPlan", "plan_sums"]
