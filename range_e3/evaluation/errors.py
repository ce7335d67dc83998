"""Errors as sums, so that they do not depend on how the data was batched."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from data_lmdb import Batch
from range_e3.model.force_field import Prediction


def residuals(prediction: Prediction, batch: Batch, chosen: Tensor | None = None) -> dict[str, Tensor]:
    """Prediction minus label, and zero where there is none. The loss and the metrics both come from here.

    `chosen` [structures] narrows it to some structures. Dropping rows instead would make a GPU's host wait.
    """
    chosen = torch.ones_like(batch.has_energy) if chosen is None else chosen
    energy = torch.where(batch.has_energy & chosen, prediction.energy - batch.energy, 0)
    result = {
        "energy": energy,
        "energy_per_atom": energy / batch.sizes,
        "forces": torch.where((batch.has_forces & chosen)[batch.structure, None], prediction.forces - batch.forces, 0),
    }
    if prediction.stress is not None:
        result["stress"] = torch.where((batch.has_stress & chosen)[:, None, None], prediction.stress - batch.stress, 0)
    return result


def label_counts(batch: Batch, chosen: Tensor | bool = True) -> Tensor:  # [3]
    """How many numbers of energy, forces and stress have a label."""
    energy, forces, stress = (mask & chosen for mask in (batch.has_energy, batch.has_forces, batch.has_stress))
    return torch.stack([energy.sum(), 3 * (batch.sizes * forces).sum(), 9 * stress.sum()])


class Errors:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(("structures", "with_energy", "with_forces", "with_stress"), 0)
        self.values: dict[str, int] = defaultdict(int)
        self.absolute: dict[str, float] = defaultdict(float)
        self.squared: dict[str, float] = defaultdict(float)

    def add(self, prediction: Prediction, batch: Batch, chosen: Tensor | None = None) -> None:
        chosen = torch.ones_like(batch.has_energy) if chosen is None else chosen
        for name, mask in zip(self.counts, (chosen, batch.has_energy, batch.has_forces, batch.has_stress), strict=True):
            self.counts[name] += int((mask & chosen).sum())
        energies, forces, stresses = label_counts(batch, chosen).tolist()
        for name, residual in residuals(prediction, batch, chosen).items():
            self.values[name] += {"forces": forces, "stress": stresses}.get(name, energies)
            self.absolute[name] += residual.abs().sum().item()
            self.squared[name] += residual.square().sum().item()

    def merge(self, other: "Errors") -> None:
        for kind, sums in vars(other).items():
            for name, value in sums.items():
                getattr(self, kind)[name] += value

    def mean_squares(self) -> dict[str, float]:
        return {name: self.squared[name] / count for name, count in self.values.items() if count}

    def metrics(self) -> dict[str, Any]:
        """Counts, and errors in eV and Å; forces and stress by component. None where there is no label."""
        metrics: dict[str, Any] = dict(self.counts)
        for name in ("energy", "energy_per_atom", "forces", "stress"):
            quantity, per, atom = name.partition("_")
            count = self.values[name]
            metrics[f"{quantity}_mae{per}{atom}"] = self.absolute[name] / count if count else None
            metrics[f"{quantity}_rmse{per}{atom}"] = (self.squared[name] / count) ** 0.5 if count else None
        return metrics
