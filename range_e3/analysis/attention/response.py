"""How much the force on one atom changes when another moves."""

from dataclasses import replace

import numpy as np

from data_lmdb import Structure
from range_e3.evaluation.report import predictions
from range_e3.model.force_field import ForceField

STEP = 1e-3  # Å, of the central differences; it needs a float64 model


def force_response(model: ForceField, structure: Structure, probes: int) -> tuple[np.ndarray, np.ndarray]:
    """The distance (Å) and the Frobenius norm of ∂F_i/∂r_j (eV/Å²), for each atom i and up to `probes` atoms j ≠ i."""
    atoms, count = structure.to_atoms(), len(structure.numbers)
    distances, norms = [], []
    for probe in np.unique(np.linspace(0, count - 1, probes).round().astype(int)):
        steps = np.zeros((2, 3, count, 3))
        steps[:, :, probe] = STEP * np.array([np.eye(3), -np.eye(3)])
        moved = [replace(structure, positions=structure.positions + step) for step in steps.reshape(6, count, 3)]
        up, down = np.concatenate([found.forces for *_, found in predictions(model, moved)]).reshape(steps.shape)
        others = np.arange(count) != probe
        distances.append(atoms.get_distances(probe, range(count), mic=True)[others])
        norms.append(np.sqrt(np.square((up - down) / (2 * STEP)).sum((0, 2)))[others])
    return np.concatenate(distances), np.concatenate(norms)


def binned(distances: np.ndarray, norms: np.ndarray) -> list[tuple[int, int, float, float]]:
    """For each shell of 1 Å that has a pair: its inner radius, its pairs, and their RMS and largest response."""
    shells = distances.astype(int)
    groups = {int(shell): norms[shells == shell] for shell in np.unique(shells)}
    return [(shell, len(part), float(np.sqrt(np.mean(part**2))), float(part.max())) for shell, part in groups.items()]
