"""Epochs, validation and checkpoints."""

import logging
import math
import time
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from range_e3.model.model_file import Checkpoint, save, save_checkpoint
from range_e3.runs.signals import Interrupted
from range_e3.training.activity import block_activity
from range_e3.training.feed import Feed
from range_e3.training.monitoring import Monitor
from range_e3.training.run_folder import RunFolder
from range_e3.training.splits import Splits
from range_e3.training.trainer import Trainer, TrainingDiverged
from range_e3.training.validation import validate

logger = logging.getLogger(__name__)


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

    def begin_epoch(self) -> None:
        """Forget the sums of the epoch that has ended."""
        self.steps = 0
        self.loss_sum = self.seconds_computing = self.seconds_waiting = 0.0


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
        """Until the last epoch, or until the validation loss has stalled.

        A signal shows after a batch, where the step or the validation under way has changed nothing yet. What is saved
        then is the state after the last whole step.
        """
        self.saved_at = time.perf_counter()
        self.saved_steps = self.trainer.steps
        try:
            self._run_epochs()
        except Interrupted as stop:
            self._save_new_steps()
            raise Interrupted(stop.number, self.trainer.steps) from None

    def _run_epochs(self) -> None:
        config, progress = self.trainer.config, self.progress
        first_epoch = progress.epochs
        while progress.epochs < config.epochs:
            if config.patience and progress.epochs - progress.best_epoch >= config.patience:
                logger.info("Stopping early: no better validation loss since epoch %d.", progress.best_epoch)
                break
            self.train_epoch()
            if progress.epochs == first_epoch:  # its first batch may compile kernels for longer than a signal can wait
                self._save_new_steps()
            self.validate()
            self.checkpoint()

    def train_epoch(self) -> None:
        """The steps that this epoch still lacks."""
        progress, model = self.progress, self.trainer.model
        with closing(self.feed.load(progress.epochs + 1, progress.steps, model)) as steps:
            asked = time.perf_counter()
            for batches in steps:
                arrived = time.perf_counter()
                progress.loss_sum += self.trainer.step(batches)
                progress.steps += 1
                progress.seconds_waiting += arrived - asked
                progress.seconds_computing += time.perf_counter() - arrived
                self._after_step()
                asked = time.perf_counter()

    def _after_step(self) -> None:
        if self.monitor is not None:
            self.monitor.bar.update()
        if time.perf_counter() - self.saved_at > 60 * self.trainer.config.checkpoint_minutes:
            self.checkpoint()

    def _save_new_steps(self) -> None:
        if self.trainer.steps > self.saved_steps:
            self.checkpoint()

    def validate(self) -> None:
        """End the epoch: score the averaged weights, save them and log."""
        trainer, progress = self.trainer, self.progress
        loss, errors = validate(trainer.average, self.splits.valid, trainer.loss, trainer.ranks, trainer.config.workers)
        progress.epochs += 1
        if not math.isfinite(loss):
            if self.monitor is not None and progress.best_loss is None:  # so that other options may use the folder
                self.folder.checkpoint.unlink(missing_ok=True)
            raise TrainingDiverged(f"The validation loss is not finite after epoch {progress.epochs}.")
        if progress.best_loss is None or loss < progress.best_loss:
            progress.best_loss = loss
            progress.best_epoch = progress.epochs
        row = self._log_row(loss, errors.metrics())
        progress.begin_epoch()
        # All this precedes the checkpoint, so a run that is killed in between writes it again.
        if self.monitor is not None:
            save(trainer.average, self.folder.last)
            if progress.best_epoch == progress.epochs:
                save(trainer.average, self.folder.best)
            self.folder.append_epoch(row)
            self.monitor.show(row)

    def _log_row(self, valid_loss: float, valid_metrics: dict[str, Any]) -> dict[str, Any]:
        trainer, progress = self.trainer, self.progress
        training_seconds = progress.seconds_computing + progress.seconds_waiting
        return {
            "epoch": progress.epochs,
            "step": trainer.steps,
            "learning_rate": trainer.learning_rate,
            "train_loss": progress.loss_sum / progress.steps,
            "valid_loss": valid_loss,
            "valid": valid_metrics,
            **block_activity(trainer.average, self.splits.valid),
            "seconds": progress.seconds + time.perf_counter() - self.saved_at,
            "seconds_per_step": training_seconds / progress.steps,
            "waiting_share": progress.seconds_waiting / training_seconds,
        }

    def checkpoint(self) -> None:
        """Save all that the run needs to go on."""
        now = time.perf_counter()
        self.progress.seconds += now - self.saved_at
        self.saved_at = now
        self.saved_steps = self.trainer.steps
        if self.monitor is not None:
            checkpoint = Checkpoint(self.trainer.model, self.trainer.state(), asdict(self.progress))
            save_checkpoint(checkpoint, self.folder.checkpoint)
