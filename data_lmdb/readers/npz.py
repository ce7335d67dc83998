"""Arrays in an npz archive with one row per structure: sGDML, MD17 and MD22, repacked QM7-X, or ASE's names."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np

from data_lmdb import spellings
from data_lmdb.errors import InputError, located
from data_lmdb.labels import LABELS
from data_lmdb.readers.checks import check_atom_count
from data_lmdb.readers.npz_arrays import ArchivedArray, archived_arrays
from data_lmdb.readers.raw import QM7X_SPELLINGS, RawStructure, holds_vectors, unwrapped


class _Layout(NamedTuple):
    numbers: str  # the key of that array
    positions: str
    energy_unit: str  # unless e_unit says otherwise; lengths are in Å unless r_unit does
    spellings: Mapping[str, tuple[str, ...]]  # by label, beside its usual ones

    def keys_of(self, name: str, keys: Iterable[str]) -> list[str]:
        """Those of the keys that spell a label."""
        return spellings.matching_keys(keys, (*self.spellings.get(name, ()), *LABELS[name].spellings))


_SGDML = _Layout("z", "R", "kcal/mol", {"energy": ("e",), "forces": ("f",)})
_LAYOUTS = (_SGDML, _Layout("atNUM", "atXYZ", "eV", QM7X_SPELLINGS), _Layout("atomic_numbers", "positions", "eV", {}))
_GEOMETRY = ("lattice", "cell", "pbc")
_KEPT_CONSTANTS = ("name", "theory", "e_unit", "r_unit", *spellings.CHARGE, *spellings.SPIN)
_NEVER_METADATA = (*_GEOMETRY, "perms", "e_unit", "r_unit")


def read_raw(path: Path) -> Iterator[RawStructure]:
    """The structures of an archive in any of the layouts, one row at a time."""
    with _opened(path) as archived:
        yield from _structures(path, archived)


def count_structures(path: Path) -> int:
    """From the arrays' headers, without unpacking them."""
    with _opened(path) as archived:
        count, _ = _check_shapes(archived, _find_layout(archived))
    return count


@contextmanager
def _opened(path: Path) -> Iterator[dict[str, ArchivedArray]]:
    try:
        with ZipFile(path) as archive, located(str(path)):
            yield archived_arrays(archive)
    except InputError:
        raise
    except (BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise InputError(f"{path} is damaged or not an npz archive ({error}). Copy or save it again.") from None


def _structures(path: Path, archived: dict[str, ArchivedArray]) -> Iterator[RawStructure]:
    layout = _find_layout(archived)
    count, atoms = _check_shapes(archived, layout)
    stored = {key: array for key, array in archived.items() if not array.dtype.hasobject}  # objects would be pickles
    constants = {
        key: unwrapped(array.load())
        for key, array in stored.items()
        if array.shape in ((), (1,)) and key.lower() in _KEPT_CONSTANTS
    }
    energy_unit = str(constants.pop("e_unit", layout.energy_unit))
    length_unit = str(constants.pop("r_unit", "Angstrom"))
    streams = {
        key: array.rows()
        for key, array in stored.items()
        if array.shape[:1] == (count,) and key != layout.numbers and key.lower() not in _NEVER_METADATA
    }
    read = {layout.numbers, *_GEOMETRY, *streams}
    unread = tuple(key for key, array in archived.items() if key not in read and array.shape not in ((), (1,)))
    all_numbers = _per_structure(stored[layout.numbers], 1)
    cells = _cells(stored)
    pbcs = _per_structure(stored["pbc"], 1) if "pbc" in stored else None

    for index in range(count):
        numbers, cell = next(all_numbers), next(cells)
        occupied = numbers != 0  # molecules of different sizes are padded with element 0
        info, arrays = dict(constants), {}
        for key, stream in streams.items():
            value = next(stream)
            if holds_vectors(key, value, atoms):
                arrays[key] = value[occupied]
            else:
                info[key] = unwrapped(value)
        yield RawStructure(
            place=f"{path}, structure {index}",
            numbers=numbers[occupied],
            positions=arrays.pop(layout.positions),
            cell=cell,
            pbc=np.full(3, cell.any()) if pbcs is None else next(pbcs).astype(bool),
            info=info,
            arrays=arrays,
            energy_unit=energy_unit,
            length_unit=length_unit,
            spellings=layout.spellings,
            unread=unread,
            occupied=occupied,
        )


def _cells(stored: dict[str, ArchivedArray]) -> Iterator[np.ndarray]:  # each [3, 3]
    if "lattice" in stored:  # sGDML keeps its cell vectors in columns
        return repeat(stored["lattice"].load().T)
    return _per_structure(stored["cell"], 2) if "cell" in stored else repeat(np.zeros((3, 3)))


def _per_structure(array: ArchivedArray, dimensions: int) -> Iterator[np.ndarray]:
    """An array that is given once for all structures, or once for each."""
    return repeat(array.load()) if len(array.shape) == dimensions else array.rows()


def _find_layout(stored: dict[str, ArchivedArray]) -> _Layout:
    for layout in _LAYOUTS:
        if layout.numbers in stored and layout.positions in stored and len(stored[layout.positions].shape) == 3:
            if "lattice" in stored and layout is not _SGDML:
                raise InputError("its lattice may have vectors in rows or in columns. Save them as the rows of `cell`.")
            return layout
    found = ", ".join(f"{key} {array.shape}" for key, array in stored.items()) or "no arrays"
    raise InputError(
        f"it holds {found}, but the sGDML layout needs z (atoms,) and R (structures, atoms, 3). These may also be "
        "named atNUM and atXYZ, or atomic_numbers and positions. Save it so, or as extended xyz."
    )


def _check_shapes(stored: dict[str, ArchivedArray], layout: _Layout) -> tuple[int, int]:
    """The numbers of structures and of atoms, on which the arrays must agree."""
    count, atoms, _ = stored[layout.positions].shape
    check_atom_count(atoms)
    vectors = [(count, atoms, 3)]
    shapes: dict[str, list[Any]] = {layout.numbers: [(atoms,), (count, atoms)], layout.positions: vectors}
    shapes |= {"lattice": [(3, 3)], "cell": [(3, 3), (count, 3, 3)], "pbc": [(3,), (count, 3)]}
    shapes |= dict.fromkeys(layout.keys_of("forces", stored), vectors)
    shapes |= dict.fromkeys(layout.keys_of("energy", stored), [(count,), (count, 1)])
    for key, array in stored.items():
        kinds = "biu" if key == "pbc" else "iuf"
        if key in shapes and (array.shape not in shapes[key] or array.dtype.kind not in kinds):
            raise InputError(
                f"{key} has shape {array.shape} and type {array.dtype}, but {count} structures of {atoms} atoms "
                f"need numbers of shape {shapes[key][0]}. Save the file again."
            )
    return count, atoms
