"""Whatever else ASE reads: trajectories, databases and the output of electronic-structure codes, in eV and Å."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import ase.db
import ase.io
import numpy as np
from ase import Atoms

from data_lmdb.errors import InputError
from data_lmdb.labels import LABELS
from data_lmdb.readers.raw import RawStructure, columns_of, holds_vectors
from data_lmdb.spellings import AGREEMENT

_ROWS_PER_QUERY = 256  # ASE holds all rows of a query in memory
# Results that are not read, by format. Gaussian prints the dipole in another orientation than ASE takes the atoms in.
_UNRELIABLE = {"gaussian-out": ("dipole",)}


def read_raw(path: Path, kind: str) -> Iterator[RawStructure]:
    """The structures of a file in the format that ASE calls `kind`."""
    index = 0
    try:
        # Absolute, because ASE takes a name that starts with postgres or mysql for the address of a server.
        for atoms in _images(path.absolute(), kind):
            results = atoms.calc.results if atoms.calc else {}
            yield _raw_structure(f"{path}, structure {index}", atoms, results, _UNRELIABLE.get(kind, ()))
            index += 1
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # each of ASE's parsers fails in its own way
        raise InputError(
            f"{path}, structure {index}: ASE cannot read it as {kind} ({type(error).__name__}: {error}). "
            "Check that the file is complete and that its name fits its format."
        ) from None


def _images(path: Path, kind: str) -> Iterator[Atoms]:
    if (kind, path.suffix) in (("db", ".db"), ("json", ".json")):  # ase.io would drop the keys of their rows
        return _rows(path)
    return ase.io.iread(path, ":", kind, parallel=False, do_not_split_by_at_sign=True)


def _rows(path: Path) -> Iterator[Atoms]:
    if path.suffix == ".db":  # ASE would add its tables to a database that is not its own
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
            connection.execute("SELECT id FROM systems LIMIT 1")
    database = ase.db.connect(path, use_lock_file=False, serial=True)
    last = 0
    while True:
        rows = list(database.select(f"id>{last}", sort="id", limit=_ROWS_PER_QUERY))
        if not rows:
            return
        for row in rows:
            atoms = row.toatoms()
            atoms.info = {**row.data, **row.key_value_pairs}
            yield atoms
        last = rows[-1].id


def raw_from_memory(place: str, atoms: Atoms, require_labels: bool) -> RawStructure:
    """Atoms that a program hands over, whose calculator may since have been used on another geometry."""
    if not isinstance(atoms, Atoms):
        raise InputError(f"{place} is a {type(atoms).__name__}. Give a path, a list of Atoms or a list of structures.")
    results = getattr(atoms.calc, "results", {})
    if results and atoms.calc.check_state(atoms):
        if require_labels:
            raise InputError(
                f"{place}: its calculator holds the results of another geometry. Give each Atoms a "
                "SinglePointCalculator of its own, and do not change it afterwards."
            )
        results = {}
    return _raw_structure(place, atoms, results)


def _raw_structure(
    place: str, atoms: Atoms, results: Mapping[str, Any], unreliable: tuple[str, ...] = ()
) -> RawStructure:
    """`results` are the calculator's own, because get_forces() zeroes the force on a fixed atom."""
    info, arrays = {}, columns_of(atoms)
    values = {**atoms.info, **results}
    unread = [key for key in unreliable if key in results]
    for key in results.keys() & LABELS:
        stored = atoms.info.get(key, atoms.arrays.get(key))
        if stored is None or not _differ(stored, results[key]):
            continue
        if LABELS[key].essential:
            raise InputError(f"{place}: its own {key} and its calculator's disagree. Remove one of them.")
        unread.append(key)
    for key in unread:
        values.pop(key, None)
        arrays.pop(key, None)
    for key, value in values.items():
        if holds_vectors(str(key), value, len(atoms)):
            arrays[str(key)] = value
        else:
            info[str(key)] = value
    return RawStructure(
        place=place,
        numbers=arrays.pop("numbers"),
        positions=arrays.pop("positions"),
        cell=atoms.cell.array,
        pbc=atoms.pbc.copy(),
        info=info,
        arrays=arrays,
        energy_unit="eV",
        length_unit="Angstrom",
        unread=tuple(unread),
    )


def _differ(stored: Any, result: Any) -> bool:
    """Whether two values of one shape hold different numbers."""
    stored = np.asarray(stored)
    comparable = stored.shape == np.shape(result) and stored.dtype.kind in "iuf"
    return comparable and not np.allclose(stored, result, rtol=0, atol=AGREEMENT)
