"""The HDF5 layout of AQM and QM7-X: file[molecule][conformer][key], in eV and Å."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from data_lmdb import spellings
from data_lmdb.checks import check_atom_count
from data_lmdb.errors import InputError, located
from data_lmdb.readers.frame import Frame, plain

_LAYOUT = "The layout of AQM and QM7-X is expected: file[molecule][conformer] with atNUM and atXYZ."


def read_frames(path: Path) -> Iterator[Frame]:
    with h5py.File(path, "r", locking=False) as file:  # cluster file systems often have no locks
        for index, (molecule, conformer, group) in enumerate(_conformers(path, file)):
            place = f"{path}, structure {index} ({molecule}/{conformer})"
            with located(place):
                frame = _frame(place, group, {"molecule": molecule, "conformer": conformer})
            yield frame


def _conformers(path: Path, file: h5py.File) -> Iterator[tuple[str, str, h5py.Group]]:
    with located(str(path)):
        for molecule, conformers in _members(file, h5py.Group):
            for conformer, group in _members(conformers, h5py.Group):
                yield molecule, conformer, group


def _members(group: h5py.Group, kind: type) -> Iterator[tuple[str, Any]]:
    for name in group:
        member = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
        # Either could make a downloaded file read another file of this machine.
        if member is None or (isinstance(member, h5py.Dataset) and (member.external or member.is_virtual)):
            raise InputError(f"{name} is a link or is stored in another file. Save the file with its data inside.")
        if not isinstance(member, kind):
            raise InputError(f"{member.name} is not a {kind.__name__.lower()}. {_LAYOUT}")
        yield name, member


def _frame(place: str, group: h5py.Group, names: dict[str, str]) -> Frame:
    stored = dict(_members(group, h5py.Dataset))
    if "atNUM" not in stored or "atXYZ" not in stored:
        raise InputError(f"it holds {', '.join(stored) or 'nothing'}. {_LAYOUT}")
    check_atom_count(atoms := stored["atNUM"].size or 0)
    shapes = {"atNUM": (atoms,), "atXYZ": (atoms, 3), "totFOR": (atoms, 3)}
    for key, dataset in stored.items():
        if key in shapes and (dataset.shape != shapes[key] or dataset.dtype.kind not in "iuf"):
            raise InputError(
                f"{key} has shape {dataset.shape} and type {dataset.dtype}, but {atoms} atoms need numbers of shape "
                f"{shapes[key]}. Save the file again."
            )
        if key == "ePBE0+MBD" and dataset.size != 1:
            raise InputError(f"{key} has shape {dataset.shape}, where one number is expected. Save the file again.")
    numbers = stored.pop("atNUM")[()]
    arrays = {key: data[()] for key, data in stored.items() if data.shape == (atoms, 3) and data.dtype.kind in "iuf"}
    return Frame(
        place=place,
        numbers=numbers,
        positions=arrays.pop("atXYZ"),
        cell=np.zeros((3, 3)),
        pbc=np.zeros(3, dtype=bool),
        info={key: plain(np.asarray(data[()])) for key, data in stored.items() if data.size == 1} | names,
        arrays=arrays,
        energy_unit="eV",
        length_unit="Angstrom",
        energy_spellings=spellings.QM7X_ENERGY,
        forces_spellings=spellings.QM7X_FORCES,
    )
