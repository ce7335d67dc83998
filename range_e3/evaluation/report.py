"""Run a model over a data set, and lay out its errors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from data_lmdb import Batch, InputError, Structure, collate
from range_e3.evaluation.errors import Errors
from range_e3.evaluation.outputs import ParityPlot, append_predictions
from range_e3.force_field import ForceField, Prediction
from range_e3.tables import text_table

BATCH_ATOMS = 500  # larger batches are no faster on a CPU
UNGROUPED = "(none)"


def predictions(
    model: ForceField, data: Iterable[Structure]
) -> Iterator[tuple[list[Structure], Batch, Prediction]]:  # on the CPU
    """In batches of about `BATCH_ATOMS` atoms, with stress wherever there is a label for it or a bulk cell."""
    for structures in _batches(data):
        batch = collate(structures)
        stress = bool((batch.has_stress | batch.pbc.all(1)).any())
        energy, forces, stresses = model(batch.to(model.device), stress)
        yield structures, batch, Prediction(energy.cpu(), forces.cpu(), None if stresses is None else stresses.cpu())


def _batches(data: Iterable[Structure]) -> Iterator[list[Structure]]:
    structures: list[Structure] = []
    atoms = 0
    for structure in data:
        if structures and atoms + len(structure.numbers) > BATCH_ATOMS:
            yield structures
            structures, atoms = [], 0
        structures.append(structure)
        atoms += len(structure.numbers)
    if structures:
        yield structures


def measure(model: ForceField, data: Iterable[Structure]) -> Errors:
    errors = Errors()
    for _, batch, prediction in predictions(model, data):
        errors.add(prediction, batch)
    return errors


def evaluate(
    model: ForceField,
    data: Sequence[Structure],
    group_by: str | None = None,
    out: Path | None = None,
    source: str = "The data",
) -> dict[str, Any]:
    """The metrics, with those of each group under "groups". `out` gets predictions.xyz and parity.png."""
    keys: set[str] = set()
    for index, structure in enumerate(data):
        model.check(structure, f"{source}, structure {index}")
        keys.update(_properties(structure))
    if group_by is not None and group_by not in keys:
        raise InputError(f"{source} has no key {group_by!r} to group by. Choose one of {', '.join(sorted(keys))}.")
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)

    total, parity = Errors(), ParityPlot(model.calibration)
    groups: dict[Any, Errors] = defaultdict(Errors)
    progress = tqdm(data, desc="Evaluating", unit=" structures", leave=False, disable=None)
    for structures, batch, prediction in predictions(model, progress):
        total.add(prediction, batch)
        if group_by is not None:
            labels = [_properties(structure).get(group_by, UNGROUPED) for structure in structures]
            for label in set(labels):
                groups[label].add(prediction, batch, torch.tensor([other == label for other in labels]))
        if out is not None:
            append_predictions(out / "predictions.xyz", structures, prediction)
            parity.add(prediction, batch)
    if out is not None:
        parity.save(out / "parity.png")
    if group_by is None:
        return total.metrics()
    ordered = sorted(groups, key=lambda label: (isinstance(label, str), label))
    return total.metrics() | {"groups": {str(label): groups[label].metrics() for label in ordered}}


def _properties(structure: Structure) -> dict[str, Any]:
    return {**structure.metadata, "atoms": len(structure.numbers), "charge": structure.charge, "spin": structure.spin}


_COLUMNS = {
    "energy_mae": ("energy MAE", "meV"),
    "energy_rmse": ("energy RMSE", "meV"),
    "energy_mae_per_atom": ("energy MAE", "meV/atom"),
    "energy_rmse_per_atom": ("energy RMSE", "meV/atom"),
    "forces_mae": ("force MAE", "meV/Å"),
    "forces_rmse": ("force RMSE", "meV/Å"),
    "stress_mae": ("stress MAE", "meV/Å³"),
    "stress_rmse": ("stress RMSE", "meV/Å³"),
}


def error_table(rows: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    """One line for each name and its metrics. A label that only some structures have gets a count of its own."""
    rows = list(rows)
    counts = ["structures"] + [
        key
        for key in ("with_energy", "with_forces", "with_stress")
        if any(row[key] for _, row in rows) and any(row[key] != row["structures"] for _, row in rows)
    ]
    shown = [key for key in _COLUMNS if any(row[key] is not None for _, row in rows)]
    lines = [
        ["", *(key.replace("_", " ") for key in counts), *(_COLUMNS[key][0] for key in shown)],
        ["", *("" for _ in counts), *(_COLUMNS[key][1] for key in shown)],
    ]
    for name, row in rows:
        errors = ["-" if row[key] is None else f"{1000 * row[key]:.{3 if 'atom' in key else 2}f}" for key in shown]
        lines.append([name, *(str(row[key]) for key in counts), *errors])
    return text_table(lines)
