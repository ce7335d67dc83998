"""Run a model over a data set, and lay out its errors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from data_lmdb import Batch, InputError, Structure, load_batches, plan_batches, sizes_of
from range_e3.evaluation.errors import Errors
from range_e3.evaluation.outputs import ParityPlot, append_predictions
from range_e3.model.force_field import ForceField, Prediction
from range_e3.report.tables import text_table
from range_e3.runs.ranks import ALONE, Ranks

BATCH_ATOMS = 500  # larger batches are no faster on a CPU
UNGROUPED = "(none)"


def predictions(
    model: ForceField, data: Sequence[Structure], ranks: Ranks = ALONE, workers: int = 0
) -> Iterator[tuple[np.ndarray, Batch, Prediction]]:  # the batch's indices; all on the CPU
    """This rank's batches, which are cut the same for any number of ranks. With stress for labelled or bulk cells."""
    plan = plan_batches(sizes_of(data), np.arange(len(data)), None, BATCH_ATOMS)
    mine = [plan[number] for number in range(ranks.rank, len(plan), ranks.size)]
    with closing(load_batches(data, mine, model.config.cutoff, workers, **model.long_range.grouping)) as batches:
        shown = tqdm(mine, desc="Evaluating", unit=" batches", leave=False, disable=not ranks.leads or None, delay=2)
        for indices, batch in zip(shown, batches, strict=True):
            stress = bool((batch.has_stress | batch.pbc.all(1)).any())
            energy, forces, stresses = model(batch.to(model.device), stress)
            yield indices, batch, Prediction(energy.cpu(), forces.cpu(), None if stresses is None else stresses.cpu())


def measure(model: ForceField, data: Sequence[Structure], ranks: Ranks = ALONE, workers: int = 0) -> Errors:
    """Every rank gets the errors of the whole data, with each structure counted once."""
    mine, total = Errors(), Errors()
    for _, batch, prediction in predictions(model, data, ranks, workers):
        mine.add(prediction, batch)
    for part in ranks.gather(mine):
        total.merge(part)
    return total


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
        keys.update(structure.properties())
    if group_by is None and "split" in keys:  # one pooled row would mix trained and held-out structures
        group_by = "split"
    if group_by is not None and group_by not in keys:
        raise InputError(f"{source} has no key {group_by!r} to group by. Choose one of {', '.join(sorted(keys))}.")
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)

    total, parity = Errors(), ParityPlot(model.calibration)
    groups: dict[Any, Errors] = defaultdict(Errors)
    for indices, batch, prediction in predictions(model, data):
        structures = [data[index] for index in indices]
        total.add(prediction, batch)
        if group_by is not None:
            labels = [structure.properties().get(group_by, UNGROUPED) for structure in structures]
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
