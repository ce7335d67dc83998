"""What an atom's number stands for: an element, or a type of coarse-grained bead."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols

from data_lmdb.errors import InputError

FIRST_BEAD, BEAD_TYPES = 1000, 1000  # bead type t has the number 1000 + t
BEAD_COLUMN = "bead_type"  # in ASE and in xyz files a bead is the dummy element X, with its type in this column


def is_bead(numbers: Any) -> Any:
    """Whether a number, or each of an array, stands for a bead."""
    return numbers >= FIRST_BEAD


def is_known(numbers: Any) -> Any:
    """Whether a number, or each of an array, stands for an element or a bead."""
    is_element = (numbers >= 1) & (numbers < len(chemical_symbols))
    return is_element | (is_bead(numbers) & (numbers < FIRST_BEAD + BEAD_TYPES))


def symbol_of(number: int) -> str:
    """As in O, or bead3."""
    return f"bead{number - FIRST_BEAD}" if is_bead(number) else chemical_symbols[number]


def number_of(symbol: str) -> int:
    """The reverse of `symbol_of`."""
    return FIRST_BEAD + int(symbol[4:]) if symbol.startswith("bead") else atomic_numbers[symbol]


def bead_numbers(types: Any) -> np.ndarray:
    """The numbers that stand for these bead types."""
    listed = types.tolist() if isinstance(types, np.ndarray) else types
    if not (isinstance(listed, list) and listed and all(type(t) is int and 0 <= t < BEAD_TYPES for t in listed)):
        raise InputError(f"bead types must be whole numbers from 0 to {BEAD_TYPES - 1}, one for each bead.")
    return FIRST_BEAD + np.array(listed, dtype=np.int64)


def numbers_of(atomic: np.ndarray, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """The reverse of `new_atoms`. Real elements stay what they are, even with a column that maps them to beads."""
    return bead_numbers(columns[BEAD_COLUMN]) if BEAD_COLUMN in columns and not atomic.any() else atomic.copy()


def new_atoms(numbers: np.ndarray, **more: Any) -> Atoms:
    """ASE's form of these elements or beads. `more` goes to its constructor."""
    if not is_bead(numbers).any():
        return Atoms(numbers=numbers, **more)
    atoms = Atoms(numbers=np.zeros_like(numbers), **more)
    atoms.set_array(BEAD_COLUMN, numbers - FIRST_BEAD)
    return atoms
