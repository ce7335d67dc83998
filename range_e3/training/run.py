"""A whole run: begin it or take it up again, train, and score the best model."""

import json
import logging
import statistics
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from data_lmdb import InputError
from range_e3.evaluation import measure
from range_e3.model.force_field import ForceField
from range_e3.model.model_file import load, load_with_extras
from range_e3.runs.files import claim, write_whole
from range_e3.runs.ranks import Ranks, join_ranks
from range_e3.training.config import RunConfig
from range_e3.training.feed import Feed
from range_e3.training.first_model import first_model
from range_e3.training.loop import Loop, Progress
from range_e3.training.monitoring import Monitor, plot_learning_curve, require_tensorboard
from range_e3.training.run_folder import RunFolder
from range_e3.training.splits import Splits, load_splits
from range_e3.training.trainer import Trainer, TrainingDiverged

logger = logging.getLogger(__name__)


def train(config: RunConfig) -> dict[str, Any]:
    """Train into `config.out`, or continue the run there, and return what its `summary.json` holds."""
    if config.train.tensorboard:
        require_tensorboard()
    with join_ranks(config.train.device) as (ranks, device), ExitStack() as stack:
        folder = RunFolder(config.out)
        version = ranks.on_leader(folder.version)
        resumed, finished = version[0] is not None, version[1]
        ranks.on_leader(lambda: folder.check(config))
        splits = load_splits(config.data)
        model, state, progress = _resume(folder, config, splits) if resumed else _begin(config, splits)
        if finished:
            logger.info("%s is finished already.", folder.path)
            return json.loads(folder.summary.read_text(encoding="utf-8"))

        def take_folder() -> None:
            claim(folder.metrics, stack)
            if folder.version() != version:
                raise InputError(f"Another process has trained in {folder.path} meanwhile. Run the command again.")
            if not resumed:
                folder.start(config, splits)
            folder.rewind(progress.epochs)

        ranks.on_leader(take_folder)
        feed = Feed(splits.train, config, ranks)
        trainer = Trainer(model.to(device), config.train, feed.total_steps(), ranks)
        if resumed:
            trainer.restore(state)
            logger.info("Continuing after step %d.", trainer.steps)
        monitor = Monitor(config.train, folder.path, trainer.steps, trainer.total_steps, stack) if ranks.leads else None
        try:
            Loop(trainer, feed, splits, progress, folder, monitor).run()
        except TrainingDiverged as error:
            kept = f"The best model so far stays in {folder.best}. " if progress.best_epoch else ""
            raise TrainingDiverged(f"{error} {kept}Lower train.learning_rate, and check the data's units.") from None
        finally:
            if ranks.leads:
                with suppress(OSError):  # a picture must not hide why the run has ended
                    plot_learning_curve(folder.epochs(), folder.path / "learning_curve.png")
        return _finish(folder, config, splits, progress, ranks, device)


def _begin(config: RunConfig, splits: Splits) -> tuple[ForceField, dict[str, Tensor], Progress]:
    return first_model(config, splits), {}, Progress(splits.fingerprint())


def _resume(folder: RunFolder, config: RunConfig, splits: Splits) -> tuple[ForceField, dict[str, Tensor], Progress]:
    model, state, values = load_with_extras(folder.checkpoint, fused=config.train.fused)
    if values["data"] != splits.fingerprint():
        raise InputError(
            f"{folder.path} holds a run on other data. Give the same data to continue it, or choose another --out."
        )
    return model, state, Progress(**values)


def _finish(
    folder: RunFolder, config: RunConfig, splits: Splits, progress: Progress, ranks: Ranks, device: torch.device
) -> dict[str, Any]:
    rows = ranks.on_leader(folder.epochs)  # the others wait here until the leader has written the best model
    best = load(folder.best, device=str(device), fused=config.train.fused)
    errors = {name: measure(best, data, ranks, config.train.workers).metrics() for name, data in splits.sets() if data}
    summary = {
        "parameters": sum(weight.numel() for weight in best.parameters()),
        "epochs": progress.epochs,
        "best_epoch": progress.best_epoch,
        "seconds": progress.seconds,
        "seconds_per_step": statistics.median(row["seconds_per_step"] for row in rows),
        "errors": errors,
    }
    ranks.on_leader(lambda: write_whole(folder.summary, json.dumps(summary, indent=2).encode() + b"\n"))
    return summary
