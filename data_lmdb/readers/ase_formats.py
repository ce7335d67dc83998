"""Whatever else ASE reads: trajectories, databases and the output of electronic-structure codes, in eV and Å."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import ase.db
import ase.io
import numpy as np
from ase import Atoms

from data_lmdb.errors import InputError
from data_lmdb.readers.frame import Frame, columns_of

_ROWS_PER_QUERY = 256  # ASE holds all rows of a query in memory


def read_frames(path: Path, kind: str) -> Iterator[Frame]:
    index = 0
    try:
        # Absolute, because ASE takes a name that starts with postgres or mysql for the address of a server.
        for atoms in _images(path.absolute(), kind):
            yield _frame(f"{path}, structure {index}", atoms)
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
    database, last = ase.db.connect(path, use_lock_file=False, serial=True), 0
    while rows := list(database.select(f"id>{last}", sort="id", limit=_ROWS_PER_QUERY)):
        for row in rows:
            atoms = row.toatoms()
            atoms.info = {**row.data, **row.key_value_pairs}
            yield atoms
        last = rows[-1].id


def _frame(place: str, atoms: Atoms) -> Frame:
    info, arrays = {}, columns_of(atoms)
    # The calculator's own results, because get_forces() zeroes the force on a fixed atom.
    results = atoms.calc.results if atoms.calc else {}
    for key in {"energy", "forces", "stress"} & results.keys():
        stored = atoms.info.get(key, atoms.arrays.get(key, results[key]))
        if np.shape(stored) == np.shape(results[key]) and not np.allclose(stored, results[key], rtol=0, atol=1e-5):
            raise InputError(f"{place}: its own {key} and its calculator's disagree. Remove one of them.")
    for key, value in (atoms.info | results).items():
        is_stress = "stress" in key.lower() or "virial" in key.lower()
        if isinstance(value, np.ndarray) and value.shape == (len(atoms), 3) and not is_stress:
            arrays[key] = value
        else:
            info[key] = value
    return Frame(
        place=place,
        numbers=arrays.pop("numbers"),
        positions=arrays.pop("positions"),
        cell=atoms.cell.array,
        pbc=atoms.pbc,
        info=info,
        arrays=arrays,
        energy_unit="eV",
        length_unit="Angstrom",
    )
