"""What `evaluate` writes: predictions beside their labels, and a parity plot."""

from collections.abc import Sequence
from pathlib import Path

import ase.io
import numpy as np
import torch

from data_lmdb import Batch, Structure
from range_e3.model.calibration import Calibration
from range_e3.model.force_field import Prediction
from range_e3.report.plots import new_figure

MOST_POINTS = 50_000  # in a panel; past this it is thinned evenly


def append_predictions(path: Path, structures: Sequence[Structure], prediction: Prediction) -> None:
    """Labels keep their usual keys; the model's values get the prefix `predicted_`."""
    frames = [structure.to_atoms() for structure in structures]
    for index, forces in enumerate(prediction.forces.split([len(atoms) for atoms in frames])):
        atoms = frames[index]
        atoms.info["predicted_energy"] = prediction.energy[index].item()
        atoms.arrays["predicted_forces"] = forces.numpy()
        if prediction.stress is not None and (atoms.pbc.all() or structures[index].stress is not None):
            atoms.info["predicted_stress"] = prediction.stress[index].numpy().ravel()
    with path.open("a", encoding="utf-8") as file:
        ase.io.write(file, frames, format="extxyz")


class ParityPlot:
    """Energies are shown per atom and less the reference energies, or composition would hide every error."""

    def __init__(self, calibration: Calibration) -> None:
        self.references = torch.zeros(max(calibration.elements) + 1, dtype=torch.float64)
        self.references[list(calibration.elements)] = self.references.new_tensor(calibration.reference_energies)
        self.points: dict[str, np.ndarray] = {}  # each [points, 2]: label, prediction
        self.strides: dict[str, int] = {}

    def add(self, prediction: Prediction, batch: Batch) -> None:
        reference = torch.zeros_like(batch.energy).index_add(0, batch.structure, self.references[batch.numbers])
        energies = torch.stack([batch.energy - reference, prediction.energy - reference], -1) / batch.sizes[:, None]
        forces = torch.stack([batch.forces, prediction.forces], -1)
        panels = {
            "energy − reference (meV/atom)": 1000 * energies[batch.has_energy],
            "force (eV/Å)": forces[batch.has_forces[batch.structure]],
        }
        if prediction.stress is not None:
            panels["stress (meV/Å³)"] = 1000 * torch.stack([batch.stress, prediction.stress], -1)[batch.has_stress]
        for name, values in panels.items():
            if len(values):
                new = values.reshape(-1, 2).numpy()[:: self.strides.setdefault(name, 1)]
                self.points[name] = np.concatenate([self.points.get(name, new[:0]), new])
                if len(self.points[name]) > MOST_POINTS:
                    self.points[name], self.strides[name] = self.points[name][::2], 2 * self.strides[name]

    def save(self, path: Path) -> None:
        figure, axes = new_figure(len(self.points), height=4.0)
        for axis, (name, points) in zip(axes, self.points.items(), strict=True):
            axis.axline((points.min(), points.min()), slope=1, color="grey", linewidth=0.8)
            axis.plot(*points.T, ".", markersize=3, alpha=0.5)
            axis.set(title=name, xlabel="label", ylabel="prediction")
        figure.savefig(path)
