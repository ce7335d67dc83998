"""The files of one training run. Only the leading rank writes them."""

import io
import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from data_lmdb import InputError, require_new_folder
from range_e3.model.config import FITTED_OPTIONS, ModelConfig
from range_e3.model.model_file import VERSION_1_OPTIONS
from range_e3.runs.files import write_whole
from range_e3.training.config import RunConfig
from range_e3.training.splits import Splits

# These change how a run is carried out, but not what it computes. Data is compared by content instead of by path.
FREE_OPTIONS = {
    "train": {"device", "workers", "fused", "checkpoint_minutes", "tensorboard"},
    "data": {"train", "valid", "test", "isolated_atoms", "train_indices", "valid_indices", "test_indices"},
}
_STARTING_FILES = re.compile(r"(metrics.jsonl|config.yaml|\w+_indices.npy|last.safetensors|tensorboard)|.*\.partial")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.best, self.last = self.path / "model.safetensors", self.path / "last.safetensors"
        self.config, self.metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.checkpoint, self.summary = self.path / "checkpoint.safetensors", self.path / "summary.json"

    def stored_options(self) -> dict[str, Any] | None:
        """Those of the run that has saved something here; None if there is no such run."""
        if not self.config.is_file() or not (self.checkpoint.exists() or self.best.exists()):
            return None
        stored = yaml.safe_load(self.config.read_text(encoding="utf-8"))
        return stored if isinstance(stored, dict) and stored.keys() >= {"data", "model", "train", "seed"} else None

    def check(self, config: RunConfig) -> None:
        """Refuse a folder that holds anything but this same run, or the traces of one that never saved."""
        if (stored := self.stored_options()) is None:
            unsaved = self.metrics.is_file() and not self.metrics.stat().st_size
            if not (unsaved and all(_STARTING_FILES.fullmatch(file.name) for file in self.path.iterdir())):
                require_new_folder(self.path)
            return
        if not self.checkpoint.exists() and (len(self.epochs()) > 1 or self.summary.exists()):
            raise InputError(
                f"{self.path} holds a run without its checkpoint, so it cannot continue. Choose another --out; "
                "train.warm_start goes on from its model."
            )
        options = config.model
        if "reach" not in stored["model"]:  # a version 1 run, whose defaults were those that its file holds
            stored["model"] = VERSION_1_OPTIONS | stored["model"]
            still_open = [name for name in (*VERSION_1_OPTIONS, "size_gate") if getattr(options, name) is None]
            options = replace(options, **{name: stored["model"][name] for name in still_open})
        stored["model"] = _resolved(ModelConfig(**stored["model"]))
        given = json.loads(json.dumps(asdict(config))) | {"model": _resolved(options)}
        changes = [f"seed was {stored['seed']}, not {config.seed}"] * (stored["seed"] != config.seed) + [
            f"{section}.{name} was {value}, not {given[section].get(name)}"
            for section in ("data", "model", "train")
            for name, value in stored[section].items()
            if value != given[section].get(name) and name not in FREE_OPTIONS.get(section, ())
        ]
        if changes:
            raise InputError(
                f"{self.path} holds a run with other options: {'; '.join(changes)}. Give the same ones to continue "
                "it, or choose another --out. train.warm_start goes on from its model with new options."
            )

    def version(self) -> tuple[int | None, bool]:
        """When the checkpoint was written, if there is one, and whether the run is finished."""
        return self.checkpoint.stat().st_mtime_ns if self.checkpoint.exists() else None, self.summary.exists()

    def start(self, config: RunConfig, splits: Splits) -> None:
        write_whole(self.config, yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True).encode())
        for name, subset in splits.sets():
            if not subset:
                (self.path / f"{name}_indices.npy").unlink(missing_ok=True)
                continue
            np.save(content := io.BytesIO(), subset.indices)
            write_whole(self.path / f"{name}_indices.npy", content.getvalue())

    def rewind(self, epochs: int) -> None:
        """Drop log rows past the checkpoint, whose epochs will run again."""
        with self.metrics.open("r+b") as file:
            file.truncate(sum(map(len, file.readlines()[:epochs])))

    def log(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def epochs(self) -> list[dict[str, Any]]:
        lines = self.metrics.read_text(encoding="utf-8").splitlines(keepends=True) if self.metrics.is_file() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]


def _resolved(options: ModelConfig) -> dict[str, Any]:
    """An open option and the value that it stands for are the same. Those that follow the data stay open."""
    return json.loads(json.dumps(options.resolved(**dict.fromkeys(FITTED_OPTIONS))))
