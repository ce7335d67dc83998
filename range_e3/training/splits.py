"""The training, validation and test sets of a run."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_lmdb import (
    InputError,
    ReadOptions,
    Structure,
    Subset,
    fingerprint,
    load_indices,
    marked_sets,
    open_data,
    random_split,
    select,
    sizes_of,
    split_by,
)
from data_lmdb.species import symbol_of
from range_e3.training.config import DataConfig

logger = logging.getLogger(__name__)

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
    source = open_beside(config.train, config)
    # MACE's convention: isolated atoms travel in the training file, marked by their config_type.
    lone = [index for index in np.flatnonzero(sizes_of(source) == 1).tolist() if _marked_as_isolated(source[index])]
    isolated = _energies([source[index] for index in lone], config.train)
    if config.isolated_atoms:
        only_energy = replace(config.read_options, forces_key="none", stress_key="none", relative_to=())
        options = ReadOptions() if Path(config.isolated_atoms).is_dir() else only_energy
        isolated |= _energies(open_data(config.isolated_atoms, options), config.isolated_atoms)

    marks = marked_sets(source, config.train)
    if config.split_by:  # the user asks for another validation set
        marks["valid"] = marks["valid"][:0]
    free, sets = np.setdiff1d(np.arange(len(source)), lone), {}
    outside = {name: path for name in ("test", "valid") if (path := _path_of_its_own(name, config, marks))}
    for name, path in outside.items():
        data = open_beside(path, config)
        own_marks, everything = marked_sets(data, path), np.arange(len(data))
        chosen = _chosen(name, config, data, everything, own_marks)
        sets[name] = Subset(
            data, chosen if chosen is not None else own_marks[name] if len(own_marks[name]) else everything
        )

    # What the options pick comes first, and the marks decide for the rest.
    for name in (name for name in ("test", "valid", "train") if name not in outside):
        if (chosen := _chosen(name, config, source, free, marks)) is not None:
            sets[name], free = Subset(source, chosen), np.setdiff1d(free, chosen)
    for name in ("test", "valid"):
        sets.setdefault(name, Subset(source, np.intersect1d(free, marks[name])))
        free = np.setdiff1d(free, marks[name])
    training = sets["train"].indices if "train" in sets else free
    if not len(training):
        raise InputError(f"No structure of {config.train} is left to train on. Check the options that split it.")
    if not sets["valid"]:
        training, held_out = _split_off(source, training, config)
        sets["valid"] = Subset(source, held_out)
    return Splits(Subset(source, training), sets["valid"], sets["test"], isolated)


def _path_of_its_own(name: str, config: DataConfig, marks: Mapping[str, np.ndarray]) -> str | None:
    """The training path named again is no path of its own, if anything says which part of it is meant."""
    path = getattr(config, name)
    if not path or Path(path).resolve() != Path(config.train).resolve():
        return path
    if getattr(config, f"{name}_indices") or getattr(config, f"{name}_where") or len(marks[name]):
        return None
    logger.warning("data.%s is the training data, so its errors are not those of held-out structures.", name)
    return path


def open_beside(path: str, config: DataConfig) -> Sequence[Structure]:
    """Keys and units are for the run's files. Shards refuse them only if there is no file that they could be for."""
    paths = filter(None, (config.train, config.valid, config.test, config.isolated_atoms))
    if Path(path).is_dir() and not all(Path(other).is_dir() for other in paths):
        return open_data(path, ReadOptions(ignore_cell=config.ignore_cell, relative_to=config.relative_to))
    return open_data(path, config.read_options)


def _chosen(
    name: str, config: DataConfig, data: Sequence[Structure], free: np.ndarray, marks: Mapping[str, np.ndarray]
) -> np.ndarray | None:
    """The free structures that this set's saved indices and condition pick; None if it has neither."""
    saved, condition = getattr(config, f"{name}_indices"), getattr(config, f"{name}_where")
    if saved:
        indices = load_indices(saved, len(data))
        if len(taken := np.setdiff1d(indices, free)):
            raise InputError(f"{saved} names structure {taken[0]}, which another set has taken. Keep the sets apart.")
        free = np.sort(indices)
    elif condition and not re.search(r"\bsplit\b", condition):  # it narrows the marked set, unless it overrules it
        if name != "train" and len(marks[name]):
            free = np.intersect1d(free, marks[name])
        else:
            free = np.setdiff1d(free, np.union1d(marks["valid"], marks["test"]))
    if condition and not len(free := np.intersect1d(free, select(data, condition))):
        raise InputError(f"No free structure meets {name}_where, {condition!r}.")
    return free if saved or condition else None


def _split_off(source: Sequence[Structure], free: np.ndarray, config: DataConfig) -> tuple[np.ndarray, np.ndarray]:
    data = Subset(source, free)
    if config.split_by:
        rest, chosen = split_by(data, config.split_by, config.valid_fraction, config.split_seed)
    else:
        rest, chosen = _keep_every_element(data, *random_split(len(free), config.valid_fraction, config.split_seed))
    if not len(chosen):
        raise InputError("There is no validation data. Give data.valid, or a larger data.valid_fraction.")
    return free[rest], free[chosen]


def _keep_every_element(data: Subset, rest: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The only structures with some element stay in training."""
    unseen = {number for index in chosen for number in data[index].numbers.tolist()}
    for index in rest:
        if not (unseen := unseen.difference(data[index].numbers.tolist())):
            return rest, chosen
    needed = np.array([not unseen.isdisjoint(data[index].numbers.tolist()) for index in chosen], dtype=bool)
    return np.union1d(rest, chosen[needed]), chosen[~needed]


def _marked_as_isolated(structure: Structure) -> bool:
    return str(structure.metadata.get("config_type")).lower().replace("_", "") == "isolatedatom"


def _energies(atoms: Sequence[Structure], path: str) -> dict[int, float]:
    energies: dict[int, float] = {}
    for structure in atoms:
        if len(structure.numbers) != 1 or structure.energy is None:
            raise InputError(f"{path}: an isolated atom must be a structure of one atom with an energy.")
        number = int(structure.numbers[0])
        if energies.setdefault(number, structure.energy) != structure.energy:
            raise InputError(f"{path} gives two energies for an isolated {symbol_of(number)}. Keep one.")
    return energies
