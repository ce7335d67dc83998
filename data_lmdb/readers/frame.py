"""What every reader yields: one structure under the file's own keys and units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian

from data_lmdb import spellings

OTHER_CONSTRAINTS = "other_constraints"  # a column that is there if ASE found any but fixed coordinates


@dataclass(frozen=True, kw_only=True, eq=False)
class Frame:
    place: str  # file and structure, for messages
    numbers: np.ndarray  # [atoms]
    positions: np.ndarray  # [atoms, 3]
    cell: np.ndarray  # [3, 3]
    pbc: np.ndarray  # [3]
    info: dict[str, Any]  # values of the whole structure
    arrays: dict[str, np.ndarray]  # [atoms, ...] each
    energy_unit: str
    length_unit: str
    energy_spellings: tuple[str, ...] = spellings.ENERGY
    forces_spellings: tuple[str, ...] = spellings.FORCES


def columns_of(atoms: Atoms) -> dict[str, np.ndarray]:
    """Its arrays, and `move_mask` [atoms, 3] if some coordinates are fixed."""
    columns, mobile = dict(atoms.arrays), np.ones((len(atoms), 3), dtype=bool)
    for rule in atoms.constraints:
        if isinstance(rule, FixAtoms | FixCartesian):
            mobile[rule.index] &= ~getattr(rule, "mask", np.True_)
        else:
            columns[OTHER_CONSTRAINTS] = np.ones(len(atoms), dtype=bool)
    return columns | ({} if mobile.all() else {"move_mask": mobile})


def plain(value: np.ndarray) -> Any:
    """A one-element array as a Python scalar; any other unchanged."""
    if value.size != 1:
        return value
    scalar = value.item()
    return scalar.decode(errors="replace") if isinstance(scalar, bytes) else scalar
