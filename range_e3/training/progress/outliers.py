"""Each structure's own error, to find the few that are far worse than the rest."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import numpy as np
import torch

from data_lmdb import LABELS, Batch, Structure, sizes_of
from range_e3.evaluation.errors import by_structure, has_label, intensive_residual, metric_key
from range_e3.model.force_field import Outputs
from range_e3.runs.ranks import Ranks
from range_e3.training.data.screening import usual

FAR_ERROR = 5.0  # times the usual one
FEWEST_STRUCTURES = 4  # that can tell what is usual
MOST_LISTED = 10


def softened(errors: np.ndarray, bend: float) -> np.ndarray:  # [structures]
    """Beyond the `bend`, e becomes bend (1 + ln(e / bend))."""
    return errors if bend == inf else np.minimum(errors, bend) + bend * np.log(np.maximum(errors / bend, 1))


class StructureErrors:
    """For each label and each structure of `data`, the RMS error of the components. Energies are per atom."""

    def __init__(self, data: Sequence[Structure]) -> None:
        self.sizes = sizes_of(data)
        self.rms: dict[str, np.ndarray] = {}  # each [structures]; 0 where it is not labelled
        self.labelled: dict[str, np.ndarray] = {}  # each [structures]

    def add(self, indices: np.ndarray, outputs: Outputs, batch: Batch) -> None:
        """The `batch` holds the structures at these `indices`."""
        for name in batch.labels.keys() & outputs.keys():
            squares = by_structure(name, intensive_residual(name, outputs, batch).square(), batch)
            self._make_room(name)
            self.rms[name][indices] = np.sqrt(squares.numpy() / self._components(name, indices))
            self.labelled[name][indices] = has_label(name, outputs, batch).numpy()

    def merge_over(self, ranks: Ranks) -> None:
        """Afterwards, every rank has the structures of all."""
        for name in sorted(set().union(*ranks.gather(set(self.rms)))):
            self._make_room(name)
            self.rms[name] = ranks.sum(torch.from_numpy(self.rms[name])).numpy()
            self.labelled[name] = ranks.sum(torch.from_numpy(self.labelled[name]).int()).bool().numpy()

    def labels(self) -> list[str]:
        """Those that some structure has."""
        return [name for name in LABELS if name in self.labelled and self.labelled[name].any()]

    def limit(self, name: str) -> float:
        """A structure with a larger error in this label is named as an outlier. Too few structures have none."""
        errors = self.rms[name][self.labelled[name]]
        limit = FAR_ERROR * usual(errors)
        return limit if limit > 0 and len(errors) >= FEWEST_STRUCTURES else inf

    def outliers_in_log(self, indices: np.ndarray) -> dict[str, Any]:  # [structures] in their file
        """Nothing if there is none. Otherwise their count, the farthest ones, and the RMSE of all the others."""
        farness = np.zeros(len(self.sizes))
        for name in self.labels():
            farness = np.maximum(farness, self.rms[name] / self.limit(name))
        is_usual = farness <= 1
        count = int((~is_usual).sum())
        if not count:
            return {}
        farthest = indices[np.argsort(-farness, kind="stable")[: min(count, MOST_LISTED)]]
        without = {
            metric_key(name, "rmse", LABELS[name].extensive): self.rmse(name, among=is_usual)
            for name in self.labels()
            if (self.labelled[name] & is_usual).any()
        }
        return {"outliers": {"count": count, "structures": farthest.tolist(), "valid_without": without}}

    def worst(self, name: str, count: int) -> np.ndarray:  # [at most count]
        """The indices of the structures with the largest errors in this label, the worst first."""
        candidates = np.flatnonzero(self.labelled[name])
        return candidates[np.argsort(-self.rms[name][candidates], kind="stable")[:count]]

    def rmse(self, name: str, bend: float = inf, among: np.ndarray | bool = True) -> float:
        """Over the structures that `among` marks. Their errors are `softened` beyond the `bend`."""
        chosen = np.flatnonzero(self.labelled[name] & among)
        squares = softened(self.rms[name][chosen], bend) ** 2
        return float(np.average(squares, weights=self._components(name, chosen)) ** 0.5)

    def _components(self, name: str, indices: np.ndarray) -> np.ndarray:  # [indices]
        label = LABELS[name]
        rows = self.sizes[indices] if label.per_atom else np.ones(len(indices))
        return rows * prod(label.shape)

    def _make_room(self, name: str) -> None:
        if name not in self.rms:
            self.rms[name] = np.zeros(len(self.sizes))
            self.labelled[name] = np.zeros(len(self.sizes), dtype=bool)
