"""Data sets as a run sees them: weighted by config_type, moved to another energy zero, or joined."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_lmdb import Structure, sizes_of
from data_lmdb.labels import STRUCTURE_WEIGHT, check_weights
from data_lmdb.store.sets import LazyStructures, as_set
from range_e3.training.data.energy_fit import energy_terms

DEFAULT_TYPE = "Default"  # of a structure without a config_type, as in MACE


def config_type(structure: Structure) -> str:
    """MACE's name for a kind of structure, such as bulk or dimer."""
    return str(structure.metadata.get("config_type", DEFAULT_TYPE))


class _View(LazyStructures):
    """The structures of `data`, each with some change to its labels or their weights."""

    def __init__(self, data: Sequence[Structure]) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    def sizes(self) -> np.ndarray:  # [structures]
        return sizes_of(self.data)


class WeightedByType(_View):
    """Each structure's weight is multiplied by that of its `config_type` among `weights`."""

    def __init__(self, data: Sequence[Structure], weights: Mapping[str, float]) -> None:
        super().__init__(data)
        self.weights = weights

    def _load(self, index: int) -> Structure:
        structure = self.data[index]
        factor = self.weights.get(config_type(structure), 1.0)
        if factor == 1:
            return structure
        check_weights(structure.metadata)
        key = next((key for key in structure.metadata if key.lower() == STRUCTURE_WEIGHT), STRUCTURE_WEIGHT)
        return replace(structure, metadata=structure.metadata | {key: factor * float(structure.metadata.get(key, 1))})

    def fingerprint_parts(self, labels: Collection[str]) -> Iterator[bytes]:
        yield json.dumps(self.weights, sort_keys=True).encode()
        yield from as_set(self.data).fingerprint_parts(labels)


@dataclass
class EnergyShift:
    """An energy for each atom of these `elements`, and for the states."""

    elements: list[int]
    coefficients: list[float]  # eV, as `energy_terms` lists them

    def of(self, structure: Structure) -> float:
        """In eV."""
        return float(energy_terms(structure, self.elements) @ self.coefficients) * len(structure.numbers)


class Shifted(_View):
    """The energies move to the model's zero, so the earlier data asks of the network what it did before."""

    def __init__(self, data: Sequence[Structure], shift: EnergyShift) -> None:
        super().__init__(data)
        self.shift = shift

    def _load(self, index: int) -> Structure:
        structure = self.data[index]
        if structure.energy is None:
            return structure
        return replace(structure, energy=structure.energy + self.shift.of(structure))


class Joined(LazyStructures):
    """The structures of `first`, and then those of `second`."""

    def __init__(self, first: Sequence[Structure], second: Sequence[Structure]) -> None:
        self.first, self.second = first, second

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def _load(self, index: int) -> Structure:
        return self.first[index] if index < len(self.first) else self.second[index - len(self.first)]

    def sizes(self) -> np.ndarray:  # [structures]
        return np.concatenate([sizes_of(self.first), sizes_of(self.second)])
