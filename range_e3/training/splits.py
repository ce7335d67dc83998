"""The training, validation and test sets of a run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols

from data_lmdb import (
    InputError,
    ReadOptions,
    Structure,
    Subset,
    fingerprint,
    load_indices,
    open_data,
    random_split,
    select,
    sizes_of,
    split_by,
)
from range_e3.training.config import DataConfig

SETS = ("train", "valid", "test")


class Splits(NamedTuple):
    train: Subset
    valid: Subset
    test: Subset  # may be empty
    isolated_energies: dict[int, float]  # by atomic number; may be empty

    def sets(self) -> list[tuple[str, Subset]]:
        return [(name, getattr(self, name)) for name in SETS]

    def fingerprint(self) -> str:
        return " ".join([*(fingerprint(data) for _, data in self.sets()), repr(sorted(self.isolated_energies.items()))])


def load_splits(config: DataConfig) -> Splits:
    source = _open(config.train, config)
    # MACE's convention: isolated atoms travel in the training file, marked by their config_type.
    lone = [index for index in np.flatnonzero(sizes_of(source) == 1) if _marked_as_isolated(source[index])]
    isolated = _energies([source[index] for index in lone], config.train)
    if config.isolated_atoms:
        only_energy = replace(config.read_options, forces_key="none", stress_key="none", relative_to=())
        options = ReadOptions() if Path(config.isolated_atoms).is_dir() else only_energy
        isolated |= _energies(open_data(config.isolated_atoms, options), config.isolated_atoms)

    free, marked, sets = np.setdiff1d(np.arange(len(source)), lone), _marked_sets(source), {}
    for name in ("test", "valid"):
        if path := getattr(config, name):
            data = _open(path, config)
            chosen = _chosen(name, config, data, np.arange(len(data)))
            sets[name] = Subset(data, np.arange(len(data)) if chosen is None else chosen)
        else:
            chosen = _chosen(name, config, source, free)
            sets[name] = Subset(source, np.intersect1d(free, marked[name]) if chosen is None else chosen)
            free = np.setdiff1d(free, sets[name].indices)
    chosen = _chosen("train", config, source, free)
    free = np.setdiff1d(free, np.union1d(marked["valid"], marked["test"])) if chosen is None else chosen
    if not len(free):
        raise InputError(f"No structure of {config.train} is left to train on. Check the options that split it.")
    if not sets["valid"]:
        free, held_out = _split_off(source, free, config)
        sets["valid"] = Subset(source, held_out)
    return Splits(Subset(source, free), sets["valid"], sets["test"], isolated)


def _open(path: str, config: DataConfig) -> Sequence[Structure]:
    """Keys and units are for the run's files. Shards refuse them only if there is no file that they could be for."""
    paths = filter(None, (config.train, config.valid, config.test, config.isolated_atoms))
    if Path(path).is_dir() and not all(Path(other).is_dir() for other in paths):
        return open_data(path, ReadOptions(ignore_cell=config.ignore_cell, relative_to=config.relative_to))
    return open_data(path, config.read_options)


def _chosen(name: str, config: DataConfig, data: Sequence[Structure], free: np.ndarray) -> np.ndarray | None:
    """The free structures that this set's saved indices and condition pick; None if it has neither."""
    saved, condition = getattr(config, f"{name}_indices"), getattr(config, f"{name}_where")
    if saved:
        indices = load_indices(saved, len(data))
        if len(taken := np.setdiff1d(indices, free)):
            raise InputError(f"{saved} names structure {taken[0]}, which another set has taken. Keep the sets apart.")
        free = np.sort(indices)
    if condition and not len(free := np.intersect1d(free, select(data, condition))):
        raise InputError(f"No free structure meets {name}_where, {condition!r}.")
    return free if saved or condition else None


def _marked_sets(data: Sequence[Structure]) -> dict[str, np.ndarray]:
    """Structures may name their own set under the metadata key `split`, as those of the named data sets do."""
    marks = np.zeros(0)
    if any(data[index].metadata.get("split") in SETS for index in (0, -1)):
        marks = np.fromiter((SETS.index(m) if (m := s.metadata.get("split")) in SETS else 0 for s in data), np.int8)
    return {name: np.flatnonzero(marks == number) for number, name in enumerate(SETS)}


def _split_off(source: Sequence[Structure], free: np.ndarray, config: DataConfig) -> tuple[np.ndarray, np.ndarray]:
    """At random, except that the only structures with some element stay in training."""
    data = Subset(source, free)
    if config.split_by:
        rest, chosen = split_by(data, config.split_by, config.valid_fraction, config.split_seed)
        return free[rest], free[chosen]
    rest, chosen = random_split(len(free), config.valid_fraction, config.split_seed)
    unseen = {number for index in chosen for number in data[index].numbers.tolist()}
    for index in rest:
        if not (unseen := unseen.difference(data[index].numbers.tolist())):
            break
    if unseen:
        needed = np.array([not unseen.isdisjoint(data[index].numbers.tolist()) for index in chosen])
        rest, chosen = np.union1d(rest, chosen[needed]), chosen[~needed]
    if not len(chosen):
        raise InputError("There is no validation data. Give data.valid, or a larger data.valid_fraction.")
    return free[rest], free[chosen]


def _marked_as_isolated(structure: Structure) -> bool:
    return str(structure.metadata.get("config_type")).lower().replace("_", "") == "isolatedatom"


def _energies(atoms: Sequence[Structure], path: str) -> dict[int, float]:
    energies: dict[int, float] = {}
    for structure in atoms:
        if len(structure.numbers) != 1 or structure.energy is None:
            raise InputError(f"{path}: an isolated atom must be a structure of one atom with an energy.")
        number = int(structure.numbers[0])
        if energies.setdefault(number, structure.energy) != structure.energy:
            raise InputError(f"{path} gives two energies for an isolated {chemical_symbols[number]}. Keep one.")
    return energies
