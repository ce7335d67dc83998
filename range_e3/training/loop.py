"""Epochs, validation and checkpoints."""

import logging
import math
import time
from contextlib import closing
from dataclasses import asdict, dataclass

import torch

from range_e3.evaluation import measure
from range_e3.model.model_file import save, save_with_extras
from range_e3.runs.signals import Interrupted, noting_signals
from range_e3.training.activity import block_activity
from range_e3.training.feed import Feed
from range_e3.training.loss import root, squared_loss
from range_e3.training.monitoring import Monitor
from range_e3.training.run_folder import RunFolder
from range_e3.training.splits import Splits
from range_e3.training.trainer import Trainer, TrainingDiverged

logger = logging.getLogger(__name__)

LONG_SECONDS = 30


@dataclass
class Progress:
    """Where a run stands. With the trainer's tensors, it makes a checkpoint."""

    data: str
    """The fingerprint of the splits."""
    epochs: int = 0
    best_epoch: int = 0
    best_loss: float | None = None
    seconds: float = 0.0
    # Of the epoch under way:
    steps: int = 0
    loss_sum: float = 0.0
    seconds_computing: float = 0.0
    seconds_waiting: float = 0.0


@dataclass
class Loop:
    """Every rank runs it and reaches the same decisions. Only the leader has a monitor, and only it writes."""

    trainer: Trainer
    feed: Feed
    splits: Splits
    progress: Progress
    folder: RunFolder
    monitor: Monitor | None

    def run(self) -> None:
        config, progress = self.trainer.config, self.progress
        self.saved_at = time.perf_counter()
        with noting_signals() as self.signals:
            while progress.epochs < config.epochs:
                if config.patience and progress.epochs - progress.best_epoch >= config.patience:
                    logger.info("Stopping early: no better validation loss since epoch %d.", progress.best_epoch)
                    break
                self.train_epoch()
                if time.perf_counter() - self.saved_at > LONG_SECONDS:  # validation does not look at signals
                    self.checkpoint()
                self.validate()
                self.checkpoint()
                self.stop_if_asked()

    def train_epoch(self) -> None:
        progress, model = self.progress, self.trainer.model
        with closing(self.feed.load(progress.epochs + 1, progress.steps, model)) as steps:
            asked = time.perf_counter()
            for batches in steps:
                arrived = time.perf_counter()
                progress.loss_sum += self.trainer.step(batches)
                progress.steps += 1
                progress.seconds_waiting += arrived - asked
                progress.seconds_computing += time.perf_counter() - arrived
                self.after_step()
                asked = time.perf_counter()

    def after_step(self) -> None:
        if self.monitor is not None:
            self.monitor.bar.update()
        if time.perf_counter() - self.saved_at > 60 * self.trainer.config.checkpoint_minutes:
            self.checkpoint()
        self.stop_if_asked()

    def stop_if_asked(self) -> None:
        # A signal may reach one rank only, or each at another step.
        number = torch.tensor(max(self.signals, default=0), device=self.trainer.model.device)
        if stop := int(self.trainer.ranks.largest(number)):
            self.checkpoint()
            logger.info("%s", interruption := Interrupted(stop, self.trainer.steps))
            self.trainer.ranks.gather(None)  # torchrun ends every rank once one has left, so wait for the leader
            raise interruption

    def validate(self) -> None:
        trainer, progress, config = self.trainer, self.progress, self.trainer.config
        errors = measure(trainer.average, self.splits.valid, trainer.ranks, config.workers)
        loss = root(squared_loss(errors.mean_squares(), config, trainer.model.calibration.energy_scale)).item()
        progress.epochs += 1
        if not math.isfinite(loss):
            raise TrainingDiverged(f"The validation loss is not finite after epoch {progress.epochs}.")
        if progress.best_loss is None or loss < progress.best_loss:
            progress.best_loss, progress.best_epoch = loss, progress.epochs
        seconds = progress.seconds_computing + progress.seconds_waiting
        row = {
            "epoch": progress.epochs,
            "step": trainer.steps,
            "learning_rate": trainer.learning_rate,
            "train_loss": progress.loss_sum / progress.steps,
            "valid_loss": loss,
            "valid": errors.metrics(),
            **block_activity(trainer.average, self.splits.valid),
            "seconds": progress.seconds + time.perf_counter() - self.saved_at,
            "seconds_per_step": seconds / progress.steps,
            "waiting_share": progress.seconds_waiting / seconds,
        }
        progress.steps, progress.loss_sum, progress.seconds_computing, progress.seconds_waiting = 0, 0.0, 0.0, 0.0
        # All this precedes the checkpoint, so a run that is killed in between writes it again.
        if self.monitor is not None:
            save(trainer.average, self.folder.last)
            if progress.best_epoch == progress.epochs:
                save(trainer.average, self.folder.best)
            self.folder.log(row)
            self.monitor.show(row)

    def checkpoint(self) -> None:
        now = time.perf_counter()
        self.progress.seconds += now - self.saved_at
        self.saved_at = now
        if self.monitor is not None:
            save_with_extras(self.trainer.model, self.folder.checkpoint, self.trainer.state(), asdict(self.progress))
