"""Train each model with one recipe, print their errors and plot a curve that needs the far end of a rod."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_lmdb import open_data, require_new_folder
from range_e3.analysis.scans import plot_scans
from range_e3.evaluation import error_table
from range_e3.model.force_field import ForceField
from range_e3.model.model_file import load
from range_e3.training import DataConfig, RunConfig, TrainConfig, run_training

logger = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
DATA = DataConfig(train=str(FOLDER / "rods.xyz"), test_where="index >= 340", valid_fraction=0.06)
# Both rods have charge +1, so only the far end tells them apart.
MODEL = {"cutoff": 3.5, "channels": 32, "edge_degree": 2}
RECIPE = TrainConfig(epochs=50, batch_size=10, learning_rate=0.05)
LOSS = {"energy_weight": 10}
MODELS: dict[str, dict[str, Any]] = {"local": {"long_range": "none"}, "RANGE": {}, "equivariant": {"master_degree": 2}}


def run_demo(out: str | None = None, epochs: int | None = None) -> str:
    """Train each model for `epochs` in the new folder `out`, and return the report.

    By default the recipe sets the epochs, and the folder is the first of demo, demo-2, ... that does not exist.
    """
    folder = require_new_folder(out or _unused_name())
    recipe = RECIPE if epochs is None else replace(RECIPE, epochs=epochs)
    errors, models = {}, {}
    for name, options in MODELS.items():
        logger.info("Training the %s model", name)
        run = RunConfig(data=DATA, model=MODEL | options, train=recipe, loss=LOSS, out=str(folder / name.lower()))
        errors[name] = run_training(run)["errors"]["test"]
        models[name] = load(run.out)

    picture = folder / "energy_curve.png"
    _plot_energy_curve(models, picture)
    return _report(errors, picture)


def _unused_name() -> str:
    name, number = "demo", 1
    while Path(name).exists():
        number += 1
        name = f"demo-{number}"
    return name


def _plot_energy_curve(models: dict[str, ForceField], picture: Path) -> None:
    figure = plot_scans(
        {name: [model] for name, model in models.items()},
        open_data(FOLDER / "scan.xyz"),
        along="displacement",
        panels="rod",
        axis_label="outward shift of the far end's sodiums (Å)",
        reference_label="GFN2-xTB",
    )
    figure.savefig(picture)


def _report(errors: dict[str, dict[str, Any]], picture: Path) -> str:
    lines = ["Errors on held-out Na8Cl8+ and Na9Cl8+ rods (GFN2-xTB labels)", "", error_table(errors.items()), ""]
    for name in MODELS:
        if name != "local":
            ratio = errors[name]["forces_rmse"] / errors["local"]["forces_rmse"]
            lines.append(f"{name}: {ratio:.2f} of the local model's force RMSE")
    lines.append(f"The energy curve is in {picture}, beside each model's run folder.")
    return "\n".join(lines)
