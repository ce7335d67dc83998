"""The training, validation and test sets of a run."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_lmdb import (
    DataSource,
    InputError,
    ReadOptions,
    Structure,
    Subset,
    fingerprint,
    load_indices,
    random_split,
    select,
    split_by,
)
from data_lmdb.splits.marks import SETS
from range_e3.runs.ranks import ALONE, Ranks
from range_e3.training.config import DataConfig
from range_e3.training.data.run_data import RunData
from range_e3.training.data.views import WeightedByType

HELD_OUT = ("test", "valid")  # in the order in which they are taken
Marks = Mapping[str, np.ndarray]
"""The indices that the data itself marks for each set."""


class Splits(NamedTuple):
    """The data of a run."""

    train: Subset
    valid: Subset
    test: Subset  # may be empty
    isolated_energies: dict[int, float]  # by atomic number; may be empty
    reading: ReadOptions  # the record that the model keeps
    replay: Subset | None = None  # earlier data of a warm start

    def sets(self) -> list[tuple[str, Subset]]:
        """Each with its name."""
        return [(name, getattr(self, name)) for name in SETS]

    def fingerprint(self, labels: Collection[str]) -> str:
        """It changes with the content of any set. Of the optional labels, it needs to cover only these `labels`."""
        isolated = repr(sorted(self.isolated_energies.items()))
        replay = [fingerprint(self.replay, labels)] if self.replay else []
        return " ".join([*(fingerprint(data, labels) for _, data in self.sets()), isolated, *replay])


def load_splits(config: DataConfig, in_memory: Mapping[str, DataSource] | None = None, ranks: Ranks = ALONE) -> Splits:
    """As docs/training.md describes under "Splits". The arguments are those of `RunData`."""
    files = RunData(config, in_memory, ranks=ranks)
    source = files.train
    isolated_indices, isolated_energies = files.isolated_atoms()
    marks = files.marked_sets(source, config.train)
    if config.split_by:  # the user asks for another validation set
        marks["valid"] = marks["valid"][:0]

    sets: dict[str, Subset] = {}
    for name in HELD_OUT:
        if _has_a_path_of_its_own(name, config, marks):
            sets[name] = _from_its_own_path(name, config, files)

    # What the options pick comes first, and the marks decide for the rest.
    free = np.setdiff1d(np.arange(len(source)), isolated_indices)
    for name in (name for name in (*HELD_OUT, "train") if name not in sets):
        chosen = _picked_by_options(name, config, source, free, marks)
        if chosen is not None:
            sets[name] = Subset(source, chosen)
            free = np.setdiff1d(free, chosen)
    for name in HELD_OUT:
        sets.setdefault(name, Subset(source, np.intersect1d(free, marks[name])))
        free = np.setdiff1d(free, marks[name])

    training = sets["train"].indices if "train" in sets else free
    if not len(training):
        raise InputError(f"No structure of {config.train} is left to train on. Check the options that split it.")
    if not sets["valid"]:
        training, validation = _split_off(source, training, config)
        sets["valid"] = Subset(source, validation)
    sets["train"] = Subset(source, training)
    if config.replay:
        sets["replay"] = files.replayed(config.replay)
    if config.config_type_weights:
        for name in sets.keys() - {"test"}:
            sets[name] = Subset(WeightedByType(sets[name].data, config.config_type_weights), sets[name].indices)
    return Splits(isolated_energies=isolated_energies, reading=files.reading, **sets)


def saved_splits(config: DataConfig, indices: Mapping[str, np.ndarray]) -> Splits:
    """The sets of a run of version 1, from its saved `indices`. Such a run read each file with its own options only."""
    files = RunData(config, follow_training_data=False)
    sets = []
    for name in SETS:
        path = getattr(config, name) or config.train
        data = files.train if path == config.train else files.open(path)
        if indices[name].max(initial=0) >= len(data):
            raise InputError(f"{path} holds fewer structures than this run's {name} set had. Give the same data.")
        sets.append(Subset(data, indices[name]))
    train, valid, test = sets
    return Splits(train, valid, test, files.isolated_atoms()[1], files.reading)


def _has_a_path_of_its_own(name: str, config: DataConfig, marks: Marks) -> bool:
    """The training path named again is no path of its own, if anything says which part of it is meant."""
    path = getattr(config, name)
    if not path:
        return False
    if Path(path).resolve() != Path(config.train).resolve():
        return True
    return not (getattr(config, f"{name}_indices") or getattr(config, f"{name}_where") or len(marks[name]))


def _from_its_own_path(name: str, config: DataConfig, files: RunData) -> Subset:
    """What the options pick there, or else what is marked for this set, or else everything."""
    path = getattr(config, name)
    data = files.open(path)
    marks, everything = files.marked_sets(data, path), np.arange(len(data))
    chosen = _picked_by_options(name, config, data, everything, marks)
    if chosen is None:
        chosen = marks[name] if len(marks[name]) else everything
    return Subset(data, chosen)


def _picked_by_options(
    name: str, config: DataConfig, data: Sequence[Structure], free: np.ndarray, marks: Marks
) -> np.ndarray | None:
    """The `free` structures that this set's saved indices and condition pick; None if it has neither."""
    saved, condition = getattr(config, f"{name}_indices"), getattr(config, f"{name}_where")
    if not saved and not condition:
        return None
    if saved:
        candidates = _saved_indices(saved, len(data), free)
    elif re.search(r"\bsplit\b", condition):  # it says itself what to make of the marks
        candidates = free
    elif name != "train" and len(marks[name]):
        candidates = np.intersect1d(free, marks[name])
    else:
        candidates = np.setdiff1d(free, np.union1d(marks["valid"], marks["test"]))
    if not condition:
        return candidates
    chosen = np.intersect1d(candidates, select(data, condition))
    if not len(chosen):
        raise InputError(f"No free structure meets {name}_where, {condition!r}.")
    return chosen


def _saved_indices(path: str, structures: int, free: np.ndarray) -> np.ndarray:
    indices = load_indices(path, structures)
    taken = np.setdiff1d(indices, free)
    if len(taken):
        raise InputError(f"{path} names structure {taken[0]}, which another set has taken. Keep the sets apart.")
    return np.sort(indices)


def _split_off(source: Sequence[Structure], free: np.ndarray, config: DataConfig) -> tuple[np.ndarray, np.ndarray]:
    """The indices that stay in training, and those of a new validation set."""
    data = Subset(source, free)
    if config.split_by:
        rest, chosen = split_by(data, config.split_by, config.valid_fraction, config.split_seed)
    else:
        rest, chosen = random_split(len(free), config.valid_fraction, config.split_seed)
        rest, chosen = _keep_every_element(data, rest, chosen)
    if not len(chosen):
        raise InputError("There is no validation data. Give data.valid, or a larger data.valid_fraction.")
    return free[rest], free[chosen]


def _keep_every_element(data: Subset, rest: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The only structures with some element stay in training."""
    unseen = {number for index in chosen for number in data[index].numbers.tolist()}
    for index in rest:
        unseen.difference_update(data[index].numbers.tolist())
        if not unseen:
            return rest, chosen
    is_needed = np.array([not unseen.isdisjoint(data[index].numbers.tolist()) for index in chosen], dtype=bool)
    return np.union1d(rest, chosen[is_needed]), chosen[~is_needed]
