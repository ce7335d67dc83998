"""The files of one training run. Only the leading rank writes them."""

import hashlib
import io
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from pydantic import TypeAdapter, ValidationError

from data_lmdb import InputError
from data_lmdb.splits.marks import SETS
from range_e3.model.config import ModelConfig
from range_e3.model.model_file import BEST_MODEL, VERSION_1_OPTIONS
from range_e3.options import without_none
from range_e3.runs.files import write_whole
from range_e3.runs.folder import ResumableFolder, cut_back
from range_e3.training.config import RunConfig, TrainConfig, identity_of
from range_e3.training.data.passes import Record
from range_e3.training.data.splits import Splits


class RunStatus(NamedTuple):
    """It changes whenever a process saves in the folder."""

    checkpoint_time: int | None
    is_finished: bool

    @property
    def has_checkpoint(self) -> bool:
        """Whether there is a run to take up."""
        return self.checkpoint_time is not None


class RunFolder(ResumableFolder):
    """The folder at `path`. docs/training.md lists its files."""

    starting_files = ("config.yaml", "survey.json", "*_indices.npy", "last.safetensors", "tensorboard", "wandb")

    def __init__(self, path: str | Path) -> None:
        super().__init__(path, log="metrics.jsonl")
        self.best = self.path / BEST_MODEL
        self.last = self.path / "last.safetensors"
        self.config = self.path / "config.yaml"
        self.survey = self.path / "survey.json"

    def status(self) -> RunStatus:
        """As it is now."""
        written = self.checkpoint.stat().st_mtime_ns if self.checkpoint.exists() else None
        return RunStatus(written, self.summary.exists())

    def stored_options(self) -> dict[str, Any] | None:
        """Those of the run that has saved something here; None if there is no such run."""
        if not self.config.is_file() or not (self.checkpoint.exists() or self.best.exists()):
            return None
        stored = yaml.safe_load(self.config.read_text(encoding="utf-8"))
        if not isinstance(stored, dict) or not stored.keys() >= {"data", "model", "train", "seed"}:
            return None
        if "loss" not in stored["train"]:  # it began before there was a choice, when the default batch was fixed
            stored["train"] |= {"loss": "squared", "outlier_factor": "inf"}
            if not (stored["train"]["batch_size"] or stored["train"]["batch_atoms"]):
                stored["train"]["batch_size"] = 8
        return stored

    def check(self, config: RunConfig) -> None:
        """Refuse a folder that holds anything but the run with this `config`, or the traces of one that never saved."""
        stored = self.stored_options()
        if stored is None:
            self.require_unused()
            return
        if not self.checkpoint.exists() and (any(row["epoch"] > 1 for row in self.epochs()) or self.summary.exists()):
            raise InputError(
                f"{self.path} holds a run without its checkpoint, so it cannot continue. Choose another --out; "
                "train.warm_start goes on from its model."
            )
        if _is_of_version_1(stored):
            # What the command leaves open has the defaults of that version.
            stored["model"] = VERSION_1_OPTIONS | stored["model"]
            defaults = {name: stored["model"].get(name) for name in (*VERSION_1_OPTIONS, "size_gate")}
            config = replace(config, model=defaults | without_none(config.model))
        before = identity_of(stored | {"model": ModelConfig(stored["model"]).effective()})
        before["train.epochs"] = max(before["train.epochs"], config.train.total_epochs)  # it may be given more
        del before["train.patience"]  # which changes no step
        self.require_same(before, config.identity(), advice="train.warm_start goes on from its model with new options.")

    def sets_of_version_1(self) -> dict[str, np.ndarray] | None:
        """The saved indices of each set, if this is a run of that version. Its rules for marks were not today's."""
        stored = self.stored_options()
        if stored is None or not _is_of_version_1(stored) or not self.checkpoint.exists():
            return None
        paths = {name: self.path / f"{name}_indices.npy" for name in SETS}
        if not paths["train"].exists():
            return None
        return {name: np.load(path) if path.exists() else np.zeros(0, dtype=int) for name, path in paths.items()}

    def read_survey(self, key: str) -> Record:
        """What an earlier start with the same `key` has surveyed, or an empty record."""
        with suppress(FileNotFoundError, ValidationError):  # a damaged file only costs the time to survey again
            checksum, record = TypeAdapter(tuple[str, Record]).validate_json(self.survey.read_bytes())
            if record.key == key and checksum == _checksum(record):
                return record
        return Record(key)

    def write_survey(self, record: Record) -> None:
        """For a later start, if the run ends before its first checkpoint."""
        write_whole(self.survey, json.dumps([_checksum(record), vars(record)]).encode())

    def start(self, config: RunConfig, splits: Splits) -> None:
        """Write the options and the indices of each set."""
        write_whole(self.config, config.to_yaml().encode())
        for name, subset in splits.sets():
            path = self.path / f"{name}_indices.npy"
            if subset:
                content = io.BytesIO()
                np.save(content, subset.indices)
                write_whole(path, content.getvalue())
            else:
                path.unlink(missing_ok=True)

    def clear(self) -> None:
        """Of a run that has failed before its first epoch was logged, so that other options may use the folder."""
        self.checkpoint.unlink(missing_ok=True)
        self.best.unlink(missing_ok=True)
        self.rewind(0)

    def extend(self, config: TrainConfig) -> None:
        """Note that the run now has the epochs, the rate and the patience of `config`, and so is not finished."""
        options = self.stored_options()
        assert options is not None
        options["train"] |= {name: getattr(config, name) for name in ("epochs", "learning_rate", "patience")}
        self.summary.unlink(missing_ok=True)
        write_whole(self.config, yaml.safe_dump(options, sort_keys=False, allow_unicode=True).encode())

    def rewind(self, kept: int) -> None:
        """Keep so many rows of the log. Later epochs will run again."""
        rows = self.log.read_bytes().splitlines(keepends=True)
        cut_back([self.log], [sum(map(len, rows[:kept]))])

    def append_epoch(self, row: dict[str, Any]) -> None:
        """To the log."""
        with self.log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def epochs(self) -> list[dict[str, Any]]:
        """The rows of the log, without one that a kill has cut short."""
        lines = self.log.read_text(encoding="utf-8").splitlines(keepends=True) if self.log.is_file() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]


def _checksum(record: Record) -> str:
    return hashlib.sha256(json.dumps(vars(record)).encode()).hexdigest()


def _is_of_version_1(stored: dict[str, Any]) -> bool:
    return "label_keys" not in stored["data"] and "reach" not in stored["model"]
