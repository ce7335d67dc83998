"""What `evaluate` writes: predictions beside their labels, and a parity plot."""

from collections.abc import Sequence
from pathlib import Path

import ase.io
import numpy as np
import torch
from torch import Tensor

from data_lmdb import LABELS, Batch, Structure
from range_e3.evaluation.errors import on_rows
from range_e3.model.calibration import Calibration
from range_e3.model.force_field import Outputs
from range_e3.report.plots import new_figure

MOST_POINTS = 50_000  # in a panel; past this it is thinned evenly


def append_predictions(path: Path, structures: Sequence[Structure], outputs: Outputs) -> None:
    """Add `structures` to an xyz file. Labels keep their usual keys, and `outputs` get the prefix `predicted_`."""
    frames = [structure.to_atoms() for structure in structures]
    sizes = [len(atoms) for atoms in frames]
    for name, values in outputs.items():
        label, key = LABELS[name], f"predicted_{name}"
        parts = values.split(sizes) if label.per_atom else values
        for atoms, structure, part in zip(frames, structures, parts, strict=True):
            if name == "stress" and not atoms.pbc.all() and structure.stress is None:
                continue  # it was computed for the sake of another structure of the batch
            if label.per_atom:
                atoms.arrays[key] = (part.flatten(1) if label.shape else part).numpy()
            else:
                atoms.info[key] = part.numpy().ravel() if label.shape else part.item()
    with path.open("a", encoding="utf-8") as file:
        ase.io.write(file, frames, format="extxyz")


class ParityPlot:
    """Predictions against labels, with a panel for each label. `calibration` has the reference energies."""

    def __init__(self, calibration: Calibration) -> None:
        self.references = torch.zeros(max(calibration.elements) + 1, dtype=torch.float64)  # by atomic number
        self.references[list(calibration.elements)] = self.references.new_tensor(calibration.reference_energies)
        self.points: dict[str, np.ndarray] = {}  # by title, each [points, 2]: label, prediction
        self.strides: dict[str, int] = {}

    def add(self, outputs: Outputs, batch: Batch) -> None:
        """The points of one `batch`."""
        for name in (name for name in batch.labels if name in outputs):
            pairs = torch.stack([batch.labels[name], outputs[name]], dim=-1)
            title = f"{name.replace('_', ' ')} ({LABELS[name].unit})"
            if name == "energy":  # composition would hide every error
                pairs, title = self._excess_per_atom(pairs, batch), "energy − reference (meV/atom)"
            labelled = on_rows(name, batch.has[name], batch).flatten()
            if labelled.any():
                self._keep(title, pairs[labelled].reshape(-1, 2).numpy())

    def save(self, path: Path) -> None:
        """As a picture, if any label was predicted."""
        if not self.points:
            return
        figure, axes = new_figure(len(self.points), height=4.0)
        for axis, (title, points) in zip(axes, self.points.items(), strict=True):
            axis.axline((points.min(), points.min()), slope=1, color="grey", linewidth=0.8)
            axis.plot(*points.T, ".", markersize=3, alpha=0.5)
            axis.set(title=title, xlabel="label", ylabel="prediction")
        figure.savefig(path)

    def _excess_per_atom(self, energies: Tensor, batch: Batch) -> Tensor:  # [structures, 2] eV → meV/atom
        reference = energies.new_zeros(len(batch)).index_add(0, batch.structure, self.references[batch.numbers])
        return 1000 * (energies - reference[:, None]) / batch.sizes[:, None]

    def _keep(self, title: str, new: np.ndarray) -> None:  # [points, 2]
        stride = self.strides.setdefault(title, 1)
        points = np.concatenate([self.points.get(title, new[:0]), new[::stride]])
        if len(points) > MOST_POINTS:
            points = points[::2]
            self.strides[title] = 2 * stride
        self.points[title] = points
