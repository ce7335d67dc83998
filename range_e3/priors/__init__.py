"""The fixed terms of a coarse-grained model, which keep beads together and apart where the data is silent."""

from range_e3.priors.energy import prior_energy
from range_e3.priors.fitting import PriorFit
from range_e3.priors.terms import Molecule, Priors

__all__ = ["Molecule", "PriorFit", "Priors", "prior_energy"]
