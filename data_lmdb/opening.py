"""A data path is a shard folder or any readable file."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from data_lmdb.adjust import adjust
from data_lmdb.dataset import Dataset
from data_lmdb.errors import InputError, located
from data_lmdb.options import DEFAULT_OPTIONS, ReadOptions
from data_lmdb.readers import read_structures
from data_lmdb.structure import Structure
from data_lmdb.views import LazyStructures

_OPTIONS_FOR_SHARDS = ("ignore_cell", "relative_to")


def open_data(
    path: str | Path, options: ReadOptions = DEFAULT_OPTIONS, require_labels: bool = True
) -> Sequence[Structure]:
    """A file is read into memory; shards are read as their structures are asked for."""
    if not Path(path).exists() and (not Path(path).suffix or "*" in str(path)):
        raise InputError(
            f"{path} does not exist. Check the path; named sets and patterns go through `range-e3 prepare`."
        )
    if not Path(path).is_dir():
        return list(read_structures(path, options, require_labels))
    dataset = Dataset(path)
    given = [field.name for field in fields(options) if getattr(options, field.name) != field.default]
    if refused := [name for name in given if name not in _OPTIONS_FOR_SHARDS]:
        raise InputError(
            f"{path} holds shards, whose labels are already chosen and in eV and Å, so {' and '.join(refused)} "
            "cannot apply. Give keys and units to `range-e3 prepare` only."
        )
    summary = dataset.manifest.summary
    if require_labels and not (summary.with_energy or summary.with_forces or summary.with_stress):
        raise InputError(f"{path} holds no energies, forces or stresses. Prepare it from labelled structures.")
    return AdjustedDataset(dataset, options) if given else dataset


class AdjustedDataset(LazyStructures):
    """Shards seen through ignore_cell and relative_to."""

    def __init__(self, dataset: Dataset, options: ReadOptions) -> None:
        self.dataset, self.options = dataset, options
        self._load(0)  # a mistyped key shows now, not during training

    def __len__(self) -> int:
        return len(self.dataset)

    def _load(self, index: int) -> Structure:
        structure = self.dataset[index]
        with located(f"{self.dataset.folder}, structure {index}"):
            return adjust(structure, self.options)
