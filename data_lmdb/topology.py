"""What beads have beside their types. Each structure carries it as metadata, so shards and xyz files keep it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_lmdb.errors import InputError
from data_lmdb.structure import Metadata

_BONDS, _MASSES, _TEMPERATURE = "bead_bonds", "bead_masses", "bead_temperature"


class Topology(NamedTuple):
    """The bonds and masses of a molecule of beads, and the temperature of its data."""

    bonds: tuple[tuple[int, int], ...]  # each once, the lower bead first
    masses: tuple[float, ...]  # [beads] Da
    temperature: float  # K, at which the data was sampled

    @classmethod
    def checked(cls, bonds: Sequence, masses: Sequence, temperature: float, beads: int) -> "Topology":
        """From a user's values for a molecule of so many `beads`."""
        try:
            pairs = np.array(bonds, dtype=float).reshape(len(bonds), 2)
            daltons = np.array(masses, dtype=float)
            kelvin = float(temperature)
        except (TypeError, ValueError):
            raise InputError("bonds must be pairs of bead indices, masses numbers and temperature a number.") from None
        if not np.isin(pairs, np.arange(beads)).all() or (pairs[:, 0] == pairs[:, 1]).any():
            raise InputError(f"each bond must join two different beads, counted from 0 to {beads - 1}.")
        if daltons.shape != (beads,) or not ((daltons > 0) & np.isfinite(daltons)).all():
            raise InputError(f"there must be a positive mass in Da for each of the {beads} beads.")
        if not 0 < kelvin < np.inf:
            raise InputError(f"the temperature is {temperature}, but must be a positive number of kelvin.")
        unique = sorted({(int(min(pair)), int(max(pair))) for pair in pairs})
        return cls(tuple(unique), tuple(daltons.tolist()), kelvin)

    def metadata(self) -> Metadata:
        """With separators that ASE does not take for those of an array."""
        bonds = "".join(f"{first}-{second};" for first, second in self.bonds) or ";"
        return {_BONDS: bonds, _MASSES: "".join(f"{mass!r};" for mass in self.masses), _TEMPERATURE: self.temperature}

    @staticmethod
    def key(metadata: Metadata) -> tuple[str, ...]:
        """Equal for equal topologies, and much cheaper than parsing them."""
        missing = [name for name in (_BONDS, _MASSES, _TEMPERATURE) if name not in metadata]
        if missing:
            raise InputError(f"it holds beads, but no {missing[0]}. Describe the arrays in a bead file (.yaml).")
        return tuple(str(metadata[name]) for name in (_BONDS, _MASSES, _TEMPERATURE))

    @classmethod
    def from_key(cls, key: tuple[str, ...], beads: int) -> "Topology":
        """From what `key` gave for a molecule of so many `beads`."""
        bonds, masses = (re.findall(r"[^;]+", text) for text in key[:2])
        return cls.checked([bond.split("-") for bond in bonds], masses, key[2], beads)  # type: ignore[arg-type]
