"""Factors from the units of a file to eV and Å."""

from ase import units

from data_lmdb.errors import InputError

_ENERGY = {
    ("eV",): 1.0,
    ("meV",): 1e-3,
    ("Hartree", "Ha", "Eh"): units.Hartree,
    ("Rydberg", "Ry"): units.Rydberg,
    ("kcal/mol",): units.kcal / units.mol,
    ("kJ/mol",): units.kJ / units.mol,
}
_LENGTH = {("Angstrom", "Ang", "A", "Å"): 1.0, ("Bohr", "a0"): units.Bohr, ("nm",): 10.0}


def energy_factor(unit: str) -> float:
    """One of this unit in eV."""
    return _factor(unit, _ENERGY, "energy")


def length_factor(unit: str) -> float:
    """One of this unit in Å."""
    return _factor(unit, _LENGTH, "length")


def _factor(unit: str, table: dict[tuple[str, ...], float], quantity: str) -> float:
    for names, factor in table.items():
        if unit.strip().lower() in map(str.lower, names):
            return factor
    choices = ", ".join(names[0] for names in table)
    raise InputError(f"the {quantity} unit {unit!r} is unknown. Give --{quantity}-unit as one of {choices}.")
