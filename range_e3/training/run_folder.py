"""The files of one training run."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from data_lmdb import InputError
from range_e3.plots import new_figure
from range_e3.training.config import RunConfig


def require_new_folder(path: str | Path) -> Path:
    path = Path(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder. Remove it, or choose another --out.")
    return path


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = require_new_folder(path)
        self.best, self.last = self.path / "model.safetensors", self.path / "last.safetensors"
        self.metrics = self.path / "metrics.jsonl"

    def create(self, config: RunConfig) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "config.yaml").open("x", encoding="utf-8") as file:  # of two runs, only one gets the folder
            yaml.safe_dump(asdict(config), file, sort_keys=False, allow_unicode=True)
        self.metrics.touch()

    def log(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        partial = self.path / "summary.json.partial"  # its presence says that the run is finished
        partial.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
        partial.replace(self.path / "summary.json")

    def plot_learning_curve(self) -> None:
        rows = [json.loads(line) for line in self.metrics.read_text(encoding="utf-8").splitlines()]
        if not rows:
            return
        epochs = [row["epoch"] for row in rows]
        errors = {"energy_rmse_per_atom": "energy RMSE (meV/atom)", "forces_rmse": "force RMSE (meV/Å)"}
        errors = {key: label for key, label in errors.items() if rows[0]["valid"][key] is not None}
        figure, axes = new_figure(1 + len(errors))
        axes[0].plot(epochs, [row["train_loss"] for row in rows], ".-", markersize=2, label="training")
        axes[0].plot(epochs, [row["valid_loss"] for row in rows], ".-", markersize=2, label="validation")
        axes[0].set(xlabel="epoch", ylabel="loss", yscale="log")
        axes[0].legend()
        for axis, (key, label) in zip(axes[1:], errors.items(), strict=True):
            axis.plot(epochs, [1000 * row["valid"][key] for row in rows], ".-", markersize=2, color="C1")
            axis.set(xlabel="epoch", ylabel=f"validation {label}", yscale="log")
        figure.savefig(self.path / "learning_curve.png")
