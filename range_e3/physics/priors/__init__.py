"""The fixed terms of a coarse-grained model, which keep beads together and apart where the data is silent."""

from range_e3.physics.priors.energy import prior_energy
from range_e3.physics.priors.fitting import PriorFit
from range_e3.physics.priors.terms import Molecule, Priors

__all__ = ["Molecule", "PriorFit", "Priors", "prior_energy"]
