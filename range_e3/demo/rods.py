"""Train each model with one recipe, print their errors and plot a curve that needs the far end of a rod."""

import logging
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from data_lmdb import open_data, require_new_folder
from range_e3.analysis.scans import plot_scans
from range_e3.evaluation import error_table
from range_e3.model.config import ModelConfig
from range_e3.model.model_file import load
from range_e3.training import DataConfig, RunConfig, TrainConfig, train

logger = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
# Both rods have charge +1, so only the far end tells them apart.
MODEL = ModelConfig(cutoff=3.5, channels=32, edge_degree=2)
RECIPE = TrainConfig(epochs=50, batch_size=10, learning_rate=0.05)
MODELS: dict[str, dict[str, Any]] = {"local": {"long_range": "none"}, "RANGE": {}, "equivariant": {"master_degree": 2}}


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
    figure = plot_scans(
        {name: [model] for name, model in models.items()},
        open_data(FOLDER / "scan.xyz"),
        along="displacement",
        panels="rod",
        axis_label="outward shift of the far end's sodiums (Å)",
        reference_label="GFN2-xTB",
    )
    figure.savefig(folder / "energy_curve.png")
    ratios = [
        f"{name}: {errors[name]['forces_rmse'] / errors['local']['forces_rmse']:.2f} of the local model's force RMSE"
        for name in MODELS
        if name != "local"
    ]
    title = "Errors on held-out Na8Cl8+ and Na9Cl8+ rods (GFN2-xTB labels)"
    ending = f"The energy curve is in {folder / 'energy_curve.png'}, beside each model's run folder."
    return "\n".join([title, "", error_table(errors.items()), "", *ratios, ending])
