"""How a data file is to be read."""

from dataclasses import dataclass

from data_lmdb.errors import InputError
from data_lmdb.units import energy_factor, length_factor


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    energy_key: str | None = None
    """Key of the energy, or 'none' to read no energies. By default the usual spellings are tried."""

    forces_key: str | None = None
    """Key of the forces, or 'none' to read no forces. By default the usual spellings are tried."""

    stress_key: str | None = None
    """Key of the stress (a virial if the key contains 'virial'), or 'none'. By default the usual spellings."""

    energy_unit: str | None = None
    """The file's energy unit: eV, meV, Hartree, Rydberg, kcal/mol or kJ/mol. By default that of its format."""

    length_unit: str | None = None
    """The file's length unit: Angstrom, Bohr or nm. By default that of its format."""

    ignore_cell: bool = False
    """Treat every structure as a molecule: no cell, no periodicity, no stress."""

    relative_to: tuple[str, ...] = ()
    """Metadata keys whose values, in the file's energy unit, are subtracted from the energy: [energyA,energyB]."""

    def __post_init__(self) -> None:
        if self.energy_unit is not None:
            energy_factor(self.energy_unit)
        if self.length_unit is not None:
            length_factor(self.length_unit)
        keys = (self.relative_to,) if isinstance(self.relative_to, str) else tuple(self.relative_to)
        if len(set(keys)) < len(keys):
            raise InputError(f"relative_to is {list(keys)}, which would subtract a key twice. Name each key once.")
        object.__setattr__(self, "relative_to", keys)


DEFAULT_OPTIONS = ReadOptions()
