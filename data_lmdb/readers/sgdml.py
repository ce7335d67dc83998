"""The npz layout of sGDML, MD17 and MD22: z, R, E and F, in kcal/mol and Å unless e_unit and r_unit say otherwise."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from data_lmdb import spellings
from data_lmdb.checks import check_atom_count
from data_lmdb.errors import InputError, located
from data_lmdb.readers.frame import Frame
from data_lmdb.readers.npz_arrays import ArchivedArray, archived_arrays

_KEPT_CONSTANTS = ("name", "theory", "e_unit", "r_unit", *spellings.CHARGE, *spellings.SPIN)
_NEVER_PER_FRAME = ("z", "lattice", "perms")


def read_frames(path: Path) -> Iterator[Frame]:
    try:
        with ZipFile(path) as archive, located(str(path)):
            yield from _frames(path, archived_arrays(archive))
    except InputError:
        raise
    except (BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"{path} is damaged or not an npz archive ({error}). Copy or save it again.") from None


def _frames(path: Path, stored: dict[str, ArchivedArray]) -> Iterator[Frame]:
    count, atoms = _check_layout(stored)
    stored = {key: array for key, array in stored.items() if not array.dtype.hasobject}
    constants = {
        key: _plain(array.load())
        for key, array in stored.items()
        if array.shape in ((), (1,)) and key.lower() in _KEPT_CONSTANTS
    }
    energy_unit, length_unit = str(constants.pop("e_unit", "kcal/mol")), str(constants.pop("r_unit", "Angstrom"))
    # sGDML keeps its cell vectors in columns.
    cell = stored["lattice"].load().T if "lattice" in stored else np.zeros((3, 3))
    streams = {
        key: array.rows()
        for key, array in stored.items()
        if array.shape[:1] == (count,) and key not in _NEVER_PER_FRAME and key.lower() not in ("e_unit", "r_unit")
    }
    all_numbers = stored["z"].rows() if len(stored["z"].shape) == 2 else [stored["z"].load()] * count

    for index, numbers in enumerate(all_numbers):
        values = {key: next(stream) for key, stream in streams.items()}
        real = numbers != 0  # molecules of different sizes are padded with element 0
        per_atom = [
            key
            for key, value in values.items()
            if value.shape == (atoms, 3) and not any(word in key.lower() for word in ("stress", "virial"))
        ]
        arrays = {key: values.pop(key)[real] for key in per_atom}
        yield Frame(
            place=f"{path}, structure {index}",
            numbers=numbers[real],
            positions=arrays.pop("R"),
            cell=cell,
            pbc=np.full(3, "lattice" in stored),
            info=constants | {key: _plain(value) for key, value in values.items()},
            arrays=arrays,
            energy_unit=energy_unit,
            length_unit=length_unit,
            energy_spellings=("e", *spellings.ENERGY),
            forces_spellings=("f", *spellings.FORCES),
        )


def _check_layout(stored: dict[str, ArchivedArray]) -> tuple[int, int]:
    """The numbers of structures and of atoms, on which the arrays must agree."""
    if "z" not in stored or "R" not in stored or len(stored["R"].shape) != 3:
        found = ", ".join(f"{key} {array.shape}" for key, array in stored.items()) or "no arrays"
        raise InputError(
            f"it holds {found}, but the sGDML layout needs z (atoms,) and R (structures, atoms, 3), "
            "with labels in E and F. Save it in that layout, or as extended xyz."
        )
    count, atoms, _ = stored["R"].shape
    check_atom_count(atoms)
    vectors = [(count, atoms, 3)]
    layout: dict[str, list[Any]] = {"z": [(atoms,), (count, atoms)], "R": vectors, "lattice": [(3, 3)]}
    layout |= dict.fromkeys(spellings.matching_keys(stored, ("f", *spellings.FORCES)), vectors)
    layout |= dict.fromkeys(spellings.matching_keys(stored, ("e", *spellings.ENERGY)), [(count,), (count, 1)])
    for key, array in stored.items():
        if key in layout and (array.shape not in layout[key] or array.dtype.kind not in "iuf"):
            raise InputError(
                f"{key} has shape {array.shape} and type {array.dtype}, but {count} structures of {atoms} atoms "
                f"need numbers of shape {layout[key][0]}. Save the file again."
            )
    return count, atoms


def _plain(value: np.ndarray) -> Any:
    """A one-element array as a Python scalar; any other unchanged."""
    if value.size != 1:
        return value
    scalar = value.item()
    return scalar.decode(errors="replace") if isinstance(scalar, bytes) else scalar
