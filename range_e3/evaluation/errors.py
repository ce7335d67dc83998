"""Errors as sums, so that they do not depend on how the data was batched. The loss uses the same residuals."""

from collections import Counter, defaultdict
from math import prod
from typing import Any

import torch
from torch import Tensor

from data_lmdb import LABELS, Batch
from range_e3.model.force_field import Outputs


def on_rows(name: str, of_structures: Tensor, batch: Batch) -> Tensor:  # [structures] → [rows, 1, ...]
    """A value for each structure, shaped to multiply the label `name`, whose rows are atoms or structures."""
    label = LABELS[name]
    rows = of_structures[batch.structure] if label.per_atom else of_structures
    return rows.view(-1, *[1] * len(label.shape))


def by_structure(name: str, values: Tensor, batch: Batch) -> Tensor:  # [rows, ...] → [structures]
    """The sum of all `values` of each structure, whose rows are those of the label `name`."""
    of_rows = values.reshape(len(values), -1).sum(1)
    return of_rows.new_zeros(len(batch)).index_add(0, batch.structure, of_rows) if LABELS[name].per_atom else of_rows


def has_label(name: str, outputs: Outputs, batch: Batch) -> Tensor:  # [structures]
    """Whether each structure has the label `name`, in a form that can be set against the `outputs`.

    A dipole cannot be if the model gives NaN, as for bulk. Nor can an ion's, which depends on the file's origin.
    """
    if name != "dipole":
        return batch.has[name]
    of_neutral = batch.has[name] & (batch.charge == 0)
    return of_neutral & ~outputs[name].isnan().any(1) if name in outputs else of_neutral


def residual(name: str, outputs: Outputs, batch: Batch, labelled: Tensor) -> Tensor:  # in the label's shape
    """Prediction minus label in the structures that are `labelled` [structures], and zero in the others.

    Dropping their rows instead would make a GPU's host wait.
    """
    return torch.where(on_rows(name, labelled, batch), outputs[name] - batch.labels[name], 0)


def intensive_residual(name: str, outputs: Outputs, batch: Batch) -> Tensor:  # in the label's shape
    """The `residual` wherever there is a label. That of an extensive label is taken per atom."""
    error = residual(name, outputs, batch, has_label(name, outputs, batch))
    return error / on_rows(name, batch.sizes, batch) if LABELS[name].extensive else error


def count_values(name: str, batch: Batch, labelled: Tensor) -> Tensor:  # []
    """How many numbers the label `name` has in the structures that are `labelled` [structures]."""
    label = LABELS[name]
    rows = (labelled * batch.sizes if label.per_atom else labelled).sum()
    return rows * prod(label.shape)


def metric_key(name: str, norm: str, per_atom: bool = False) -> str:
    """Such as forces_rmse or energy_mae_per_atom."""
    return f"{name}_{norm}_per_atom" if per_atom else f"{name}_{norm}"


def metric_kinds() -> list[tuple[str, bool]]:
    """Each label's name with False, and that of an extensive one again with True, for "per atom"."""
    kinds = []
    for name, label in LABELS.items():
        kinds.append((name, False))
        if label.extensive:
            kinds.append((name, True))
    return kinds


class Errors:
    """The errors of the batches so far. Weights do not enter, except that a label of weight 0 is none."""

    def __init__(self) -> None:
        self.structures = 0
        self.labelled: dict[str, int] = {}  # structures, by label
        self.values: Counter[str] = Counter()  # numbers that were compared, by label
        self.absolute: dict[tuple[str, bool], float] = defaultdict(float)  # sums, by metric kind
        self.squared: dict[tuple[str, bool], float] = defaultdict(float)

    def add(self, outputs: Outputs, batch: Batch, chosen: Tensor | None = None) -> None:
        """Compare the `outputs` with the labels of a `batch`, or of its `chosen` [structures]."""
        self.structures += len(batch) if chosen is None else int(chosen.sum())
        for name in batch.has:
            labelled = has_label(name, outputs, batch)
            if chosen is not None:
                labelled = labelled & chosen
            self.labelled[name] = self.labelled.get(name, 0) + int(labelled.sum())
            if name not in outputs:
                continue
            self.values[name] += int(count_values(name, batch, labelled))
            difference = residual(name, outputs, batch, labelled)
            self._add_sums((name, False), difference)
            if LABELS[name].extensive:
                self._add_sums((name, True), difference / on_rows(name, batch.sizes, batch))

    def merge(self, other: "Errors") -> None:
        """Add the batches of another rank."""
        self.structures += other.structures
        self.values.update(other.values)
        for name, count in other.labelled.items():
            self.labelled[name] = self.labelled.get(name, 0) + count
        for kind in other.absolute:
            self.absolute[kind] += other.absolute[kind]
            self.squared[kind] += other.squared[kind]

    def metrics(self) -> dict[str, Any]:
        """Counts, and errors by component in the labels' units. None where there is no label or no prediction."""
        metrics: dict[str, Any] = {"structures": self.structures}
        metrics |= {f"with_{name}": self.labelled[name] for name in LABELS if name in self.labelled}
        for name, per_atom in metric_kinds():
            if name in self.labelled:
                count = self.values[name]
                mae = self.absolute[name, per_atom] / count if count else None
                rmse = (self.squared[name, per_atom] / count) ** 0.5 if count else None
                metrics |= {metric_key(name, "mae", per_atom): mae, metric_key(name, "rmse", per_atom): rmse}
        return metrics

    def _add_sums(self, kind: tuple[str, bool], difference: Tensor) -> None:
        self.absolute[kind] += difference.abs().sum().item()
        self.squared[kind] += difference.square().sum().item()
