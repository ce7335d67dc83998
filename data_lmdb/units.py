"""Factors from the units of a file to eV and Å."""

import re
from functools import cache

from ase import units

from data_lmdb.errors import InputError
from data_lmdb.labels import Label

# By their names, the first of which is the one that messages give.
_ENERGY = {
    ("eV",): 1.0,
    ("meV",): 1e-3,
    ("Hartree", "Ha", "Eh"): units.Hartree,
    ("Rydberg", "Ry"): units.Rydberg,
    ("kcal/mol",): units.kcal / units.mol,
    ("kJ/mol",): units.kJ / units.mol,
}
_LENGTH = {("Angstrom", "Ang", "A", "Å"): 1.0, ("Bohr", "a0"): units.Bohr, ("nm",): 10.0}


@cache
def energy_factor(unit: str) -> float:
    """One of this unit in eV."""
    return _factor(unit, _ENERGY, "energy")


@cache
def length_factor(unit: str) -> float:
    """One of this unit in Å."""
    return _factor(unit, _LENGTH, "length")


def own_unit_factor(label: Label, unit: str) -> float:
    """One of a label's own units, such as Debye or e*Bohr for the dipole, in the label's `unit`."""
    letters = re.sub(r"[\W_]", "", unit.lower())
    if letters not in label.own_units:
        choices = f"Give one of {', '.join(label.own_units)}."
        advice = choices if label.own_units else "Its unit follows from --energy-unit and --length-unit."
        raise InputError(f"the unit {unit!r} is unknown for {label.name}. {advice}")
    return label.own_units[letters]


def is_one_system(energy_in_ev: float, length_in_angstrom: float) -> bool:
    """Whether these are ASE's units or atomic units. Each of those systems fixes the unit of every other quantity."""
    return (energy_in_ev, length_in_angstrom) in ((1.0, 1.0), (units.Hartree, units.Bohr))


def _factor(unit: str, table: dict[tuple[str, ...], float], quantity: str) -> float:
    for names, factor in table.items():
        if unit.strip().lower() in map(str.lower, names):
            return factor
    choices = ", ".join(names[0] for names in table)
    raise InputError(f"the {quantity} unit {unit!r} is unknown. Give --{quantity}-unit as one of {choices}.")
