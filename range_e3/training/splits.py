"""The training, validation and test sets of a run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols

from data_lmdb import InputError, ReadOptions, Structure, Subset, open_data, random_split, select
from range_e3.training.config import DataConfig


class Splits(NamedTuple):
    train: Sequence[Structure]
    valid: Sequence[Structure]
    test: Sequence[Structure]  # may be empty
    isolated_energies: dict[int, float]  # by atomic number; may be empty


def load_splits(config: DataConfig) -> Splits:
    options = config.read_options
    source = open_data(config.train, options)
    # MACE's convention: isolated atoms travel in the training file, marked by their config_type.
    lone = {index: structure for index, structure in enumerate(source) if _marked_as_isolated(structure)}
    isolated = _energies(list(lone.values()), config.train)
    if config.isolated_atoms:
        units = ReadOptions(energy_key=config.energy_key, energy_unit=config.energy_unit)
        isolated |= _energies(open_data(config.isolated_atoms, units), config.isolated_atoms)

    free = np.setdiff1d(np.arange(len(source)), list(lone))
    held_out: dict[str, Sequence[Structure]] = {"test": [], "valid": []}
    for name, path, condition in (
        ("test", config.test, config.test_where),
        ("valid", config.valid, config.valid_where),
    ):
        if path:
            data = open_data(path, options)
            held_out[name] = Subset(data, select(data, condition)) if condition else data
        elif condition:
            chosen = np.intersect1d(free, select(source, condition))
            held_out[name], free = Subset(source, chosen), np.setdiff1d(free, chosen)
        if condition and not held_out[name]:
            raise InputError(f"No free structure of {path or config.train} meets {name}_where, {condition!r}.")
    if config.train_where:
        free = np.intersect1d(free, select(source, config.train_where))
    if not len(free):
        raise InputError(f"No structure of {config.train} is left to train on. Check the conditions that split it.")
    if not held_out["valid"]:
        rest, chosen = random_split(len(free), config.valid_fraction, config.split_seed)
        if not len(chosen):
            raise InputError("There is no validation data. Give data.valid, or a data.valid_fraction above zero.")
        held_out["valid"], free = Subset(source, free[chosen]), free[rest]
    return Splits(Subset(source, free), held_out["valid"], held_out["test"], isolated)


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
