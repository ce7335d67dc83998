"""The HDF5 layout of AQM and QM7-X: file[molecule][conformer][key], in eV and Å."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from data_lmdb.errors import InputError, located
from data_lmdb.labels import LABELS
from data_lmdb.readers.checks import check_atom_count
from data_lmdb.readers.raw import QM7X_SPELLINGS, RawStructure, holds_vectors, unwrapped

_LAYOUT = "The layout of AQM and QM7-X is expected: file[molecule][conformer] with atNUM and atXYZ."


def read_raw(path: Path) -> Iterator[RawStructure]:
    """The conformers of a file. The names of molecule and conformer become metadata."""
    with h5py.File(path, "r", locking=False) as file:  # cluster file systems often have no locks
        for index, (molecule, conformer, group) in enumerate(_conformers(path, file)):
            place = f"{path}, structure {index} ({molecule}/{conformer})"
            with located(place):
                raw = _raw_structure(place, group, {"molecule": molecule, "conformer": conformer})
            yield raw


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


def _raw_structure(place: str, group: h5py.Group, names: dict[str, str]) -> RawStructure:
    stored = dict(_members(group, h5py.Dataset))
    if "atNUM" not in stored or "atXYZ" not in stored:
        raise InputError(f"it holds {', '.join(stored) or 'nothing'}. {_LAYOUT}")
    atoms = stored["atNUM"].size or 0
    check_atom_count(atoms)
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
    # Only what could be a label or metadata is loaded, since a header may claim any size.
    label_sizes = {label.size(atoms) for label in LABELS.values()}
    info, arrays, unread = {}, {}, []
    for key, dataset in stored.items():
        is_numeric = dataset.dtype.kind in "iuf"
        if dataset.size == 1:
            info[key] = unwrapped(np.asarray(dataset[()]))
        elif is_numeric and dataset.size in label_sizes:
            value = dataset[()]
            if holds_vectors(key, value, atoms):
                arrays[key] = value
            else:
                info[key] = value
        else:
            unread.append(key)
    return RawStructure(
        place=place,
        numbers=numbers,
        positions=arrays.pop("atXYZ"),
        cell=np.zeros((3, 3)),
        pbc=np.zeros(3, dtype=bool),
        info=info | names,
        arrays=arrays,
        energy_unit="eV",
        length_unit="Angstrom",
        spellings=QM7X_SPELLINGS,
        unread=tuple(unread),
    )
