"""Train each model with one recipe, print their errors and plot a curve that needs the far end of a rod."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from data_lmdb import Structure, collate, open_data
from range_e3.config import ModelConfig
from range_e3.evaluation import error_table
from range_e3.force_field import ForceField
from range_e3.model_file import load
from range_e3.plots import new_figure
from range_e3.training import DataConfig, RunConfig, TrainConfig, train
from range_e3.training.run_folder import require_new_folder

logger = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
# Both rods have charge +1, and the size gate is off: the atom count alone would tell them apart.
MODEL = ModelConfig(cutoff=3.5, channels=32, edge_degree=2, size_gate=False)
RECIPE = TrainConfig(epochs=50, batch_size=10, learning_rate=0.05)
MODELS: dict[str, dict[str, Any]] = {"local": {"long_range": "none"}, "RANGE": {}}


def run_demo(out: str | None = None, epochs: int | None = None) -> str:
    """Returns the report."""
    unused = (name for name in (f"demo-{n}" if n > 1 else "demo" for n in count(1)) if not Path(name).exists())
    folder = require_new_folder(out or next(unused))
    data = DataConfig(train=str(FOLDER / "rods.xyz"), test_where="index >= 340", valid_fraction=0.06)
    recipe = RECIPE if epochs is None else replace(RECIPE, epochs=epochs)
    errors, models = {}, {}
    for name, options in MODELS.items():
        logger.info("Training the %s model", name)
        run = RunConfig(data=data, model=replace(MODEL, **options), train=recipe, out=str(folder / name.lower()))
        errors[name], models[name] = train(run)["errors"]["test"], load(run.out)
    plot_scan(models, open_data(FOLDER / "scan.xyz"), folder / "energy_curve.png")
    ratios = [
        f"{name}: {errors[name]['forces_rmse'] / errors['local']['forces_rmse']:.2f} of the local model's force RMSE"
        for name in MODELS
        if name != "local"
    ]
    title = "Errors on held-out Na8Cl8+ and Na9Cl8+ rods (GFN2-xTB labels)"
    ending = f"The energy curve is in {folder / 'energy_curve.png'}, beside each model's run folder."
    return "\n".join([title, "", error_table(errors.items()), "", *ratios, ending])


def plot_scan(models: Mapping[str, ForceField], scan: Sequence[Structure], path: Path) -> None:
    rods = list(dict.fromkeys(structure.metadata["rod"] for structure in scan))
    figure, axes = new_figure(len(rods))
    for axis, rod in zip(axes, rods, strict=True):
        structures = [structure for structure in scan if structure.metadata["rod"] == rod]
        displacement = np.array([structure.metadata["displacement"] for structure in structures])
        batch, relaxed = collate(structures), int(np.abs(displacement).argmin())
        axis.plot(displacement, 1000 * (batch.energy - batch.energy[relaxed]), "ko", markersize=4, label="GFN2-xTB")
        for name, model in models.items():
            energy = model(batch).energy
            axis.plot(displacement, 1000 * (energy - energy[relaxed]), label=name)
        axis.set(title=rod, xlabel="outward shift of the far sodium (Å)", ylabel="energy (meV)")
    axes[0].legend()
    figure.savefig(path)
