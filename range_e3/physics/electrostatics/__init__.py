"""Learned charges and dipoles under Coulomb's law. docs/electrostatics.md has the equations."""

from range_e3.physics.electrostatics.options import ElectrostaticOptions
from range_e3.physics.electrostatics.polarisation import CHEAP_LABELS, ELECTRIC_LABELS, Polarisation, electric_labels
from range_e3.physics.electrostatics.term import Electrostatics, Polarised

__all__ = [
    "CHEAP_LABELS",
    "ELECTRIC_LABELS",
    "ElectrostaticOptions",
    "Electrostatics",
    "Polarisation",
    "Polarised",
    "electric_labels",
]
