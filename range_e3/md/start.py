"""What a simulation starts from."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import units
from ase.data import atomic_masses

from data_lmdb import InputError, ReadOptions, Structure, open_data
from data_lmdb.readers import read_with_columns
from data_lmdb.readers.raw import OTHER_CONSTRAINTS
from data_lmdb.species import symbol_of
from data_lmdb.topology import Topology
from range_e3.md.config import MdConfig
from range_e3.model.force_field import ForceField

logger = logging.getLogger(__name__)

MOST_ATOMS = 10_000_000  # in all replicas together
Columns = Mapping[str, np.ndarray]


class Start(NamedTuple):
    structures: list[Structure]  # one for each replica, all of the same atoms
    masses: np.ndarray  # [atoms] Da
    mobile: np.ndarray  # [atoms, 3] false where a coordinate is held
    velocities: list[np.ndarray | None]  # each [atoms, 3] Å/fs; None where they are to be drawn


def read_start(path: str, options: ReadOptions, model: ForceField, config: MdConfig) -> Start:
    """A file's masses, momenta and fixed atoms count. A structure's momenta go to the first replica that takes it."""
    chosen = _chosen(path, options, config)
    first, columns = chosen[0]
    if len(first.numbers) * config.replicas > MOST_ATOMS:
        raise InputError(
            f"{config.replicas} replicas of {len(first.numbers):,} atoms pass the limit of {MOST_ATOMS:,}."
        )
    for structure, _ in chosen:
        if not np.array_equal(structure.numbers, first.numbers):
            raise InputError(
                f"The structures of {path} differ in their atoms. Pick one for all replicas with --frames."
            )
        model.check(structure, path)
    if OTHER_CONSTRAINTS in columns:
        raise InputError(f"{path} has constraints other than fixed atoms. Remove them, or run the dynamics in ASE.")
    if "momenta" not in columns and (unread := [name for name in columns if name.lower().startswith("vel")]):
        logger.warning(
            "The column %s has no known unit, so velocities are drawn anew. ASE's momenta are read.", unread[0]
        )

    stored = np.asarray(columns["masses"], dtype=float) if "masses" in columns else _usual_masses(first, model)
    if stored.shape != first.numbers.shape or not ((stored > 0) & np.isfinite(stored)).all():
        raise InputError(f"{path} must give each atom one positive mass.")
    symbols = [symbol_of(number) for number in first.numbers.tolist()]
    if absent := sorted(config.masses.keys() - set(symbols)):
        raise InputError(f"masses names {absent[0]}, but {path} holds {', '.join(dict.fromkeys(symbols))} only.")
    masses = np.array([config.masses.get(symbol, mass) for symbol, mass in zip(symbols, stored, strict=True)])
    mask = np.reshape(columns.get("move_mask", np.ones(len(masses))), (len(masses), -1))
    if not (mobile := np.broadcast_to(mask != 0, (len(masses), 3)).copy()).any():
        raise InputError(f"Every atom of {path} is fixed.")

    # Rescaled so that a new mass keeps its kinetic energy.
    scale = units.fs / np.sqrt(stored * masses)[:, None]
    given = [found["momenta"] * scale if np.any(found.get("momenta", 0)) else None for _, found in chosen]
    structures = [chosen[replica % len(chosen)][0] for replica in range(config.replicas)]
    unused = {id(structure): velocities for (structure, _), velocities in zip(chosen, given, strict=True)}
    return Start(structures, masses, mobile, [unused.pop(id(structure), None) for structure in structures])


def _chosen(path: str, options: ReadOptions, config: MdConfig) -> list[tuple[Structure, Columns]]:
    if not Path(path).is_file():
        data = open_data(path, options, require_labels=False)
        return [(data[index], {}) for index in _indices(len(data), path, config)]
    unlabelled = replace(options, energy_key="none", forces_key="none", stress_key="none")
    wanted, from_end = set(config.frames or range(config.replicas)), max(-min(config.frames, default=0), 0)
    found, count = {}, 0
    frames = islice(read_with_columns(Path(path), unlabelled), None if from_end else max(wanted) + 1)
    for count, frame in enumerate(frames, start=1):
        found[count - 1] = frame
        if count - 1 - from_end not in wanted:  # a trajectory may not fit in memory
            found.pop(count - 1 - from_end, None)
    return [found[index] for index in _indices(count, path, config)]


def _indices(count: int, path: str, config: MdConfig) -> list[int]:
    if not count or not all(-count <= index < count for index in config.frames):
        raise InputError(f"{path} holds {count} structures, counted from 0. Check the file and --frames.")
    return [index % count for index in config.frames] or list(range(min(count, config.replicas)))


def _usual_masses(structure: Structure, model: ForceField) -> np.ndarray:  # [atoms] Da
    if model.calibration.priors is None:
        return atomic_masses[structure.numbers]
    with suppress(InputError):  # the structure's own, unless it has none that fit it
        return np.array(Topology.from_key(Topology.key(structure.metadata), len(structure.numbers)).masses)
    molecule, copies = model.calibration.priors.match(structure.numbers.tolist())
    return np.tile(molecule.masses, copies)
