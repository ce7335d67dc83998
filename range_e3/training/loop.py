"""The training loop."""

import copy
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from data_lmdb import Batch, Structure, collate
from range_e3.evaluation import Errors, measure
from range_e3.force_field import ForceField
from range_e3.model_file import load, save
from range_e3.training.config import RunConfig, TrainConfig
from range_e3.training.first_model import first_model
from range_e3.training.loss import batch_mean_squares, weighted_loss
from range_e3.training.run_folder import RunFolder
from range_e3.training.soap import Soap
from range_e3.training.splits import Splits, load_splits

logger = logging.getLogger(__name__)


class TrainingDiverged(RuntimeError):
    pass


class Trainer:
    """A model, its optimiser and the running average of its weights."""

    def __init__(self, model: ForceField, config: TrainConfig, total_steps: int) -> None:
        self.model, self.config, self.total_steps = model.train(), config, total_steps
        self.average = copy.deepcopy(model).eval()
        self.weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        self.averaged_weights: list[Tensor] = [weight for weight in self.average.parameters() if weight.requires_grad]
        self.steps = 0
        self.optimizer: torch.optim.Optimizer
        if config.optimizer == "soap":
            self.optimizer = Soap(self.weights, config.learning_rate, config.weight_decay)
        else:
            groups = [
                {"params": [w for w in self.weights if w.ndim > 1], "weight_decay": config.weight_decay},
                {"params": [w for w in self.weights if w.ndim <= 1], "weight_decay": 0.0},
            ]
            self.optimizer = torch.optim.AdamW(groups, config.learning_rate, fused=True)

    @property
    def learning_rate(self) -> float:
        rising = (self.steps + 1) / max(self.config.warmup * self.total_steps, 1)
        falling = (self.total_steps - self.steps) / max((1 - self.config.warmup) * self.total_steps, 1)
        return self.config.learning_rate * min(rising, falling, 1)

    def step(self, batch: Batch) -> float:
        """Returns the loss before the step, without the penalty."""
        config, model = self.config, self.model
        prediction = model(batch, stress=config.stress_weight > 0 and bool(batch.has_stress.any()))
        loss = weighted_loss(batch_mean_squares(prediction, batch), config, model.calibration.energy_scale)
        self.optimizer.zero_grad()
        (loss + config.gate_penalty * model.long_range.penalty()).backward(inputs=self.weights)
        if not math.isfinite(torch.nn.utils.clip_grad_norm_(self.weights, config.clip, foreach=True) + loss.item()):
            raise TrainingDiverged(f"The loss or its gradient is not finite at step {self.steps + 1}.")
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate
        self.optimizer.step()
        self.steps += 1
        with torch.no_grad():  # the average forgets faster at first, so the random start leaves no trace
            decay = min(config.average_decay, self.steps / (self.steps + 9))
            torch._foreach_lerp_(self.averaged_weights, self.weights, 1 - decay)
        return loss.item()

    def epoch(self, data: Sequence[Structure], order: np.ndarray, progress: tqdm) -> float:
        losses = []
        for start in range(0, len(order), self.config.batch_size):
            batch = collate([data[index] for index in order[start : start + self.config.batch_size]])
            losses.append(self.step(batch.to(self.model.device)))
            progress.update()
        return float(np.mean(losses))


def train(config: RunConfig) -> dict[str, Any]:
    """Train into `config.out`, and return what `summary.json` there holds."""
    folder = RunFolder(config.out)
    splits = load_splits(config.data)
    model = first_model(config, splits)
    folder.create(replace(config, model=model.config))
    try:
        history = _fit(model, splits, config, folder)
    except TrainingDiverged as error:
        kept = f"The best model so far stays in {folder.best}. " if folder.best.exists() else ""
        raise TrainingDiverged(f"{error} {kept}Lower train.learning_rate, and check the data's units.") from None
    finally:
        folder.plot_learning_curve()

    best = load(folder.best, device=config.train.device, fused=config.train.fused)
    scored = {"train": splits.train, "valid": splits.valid, "test": splits.test}
    summary = {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "epochs": len(history),
        "best_epoch": min(history, key=lambda row: row["valid_loss"])["epoch"],
        "seconds": history[-1]["seconds"],
        "seconds_per_step": float(np.median([row["seconds_per_step"] for row in history])),
        "errors": {name: measure(best, data).metrics() for name, data in scored.items() if data},
    }
    folder.write_summary(summary)
    return summary


def _fit(model: ForceField, splits: Splits, config: RunConfig, folder: RunFolder) -> list[dict[str, Any]]:
    settings = config.train
    steps_per_epoch = math.ceil(len(splits.train) / settings.batch_size)
    trainer = Trainer(model, settings, settings.epochs * steps_per_epoch)
    history: list[dict[str, Any]] = []
    best_loss, best_epoch, started = math.inf, 0, time.perf_counter()
    with tqdm(total=trainer.total_steps, desc="Training", unit="step", disable=None) as progress:
        for epoch in range(1, settings.epochs + 1):
            learning_rate, epoch_started = trainer.learning_rate, time.perf_counter()
            order = np.random.default_rng([config.seed, epoch]).permutation(len(splits.train))
            train_loss = trainer.epoch(splits.train, order, progress)
            seconds_per_step = (time.perf_counter() - epoch_started) / steps_per_epoch

            errors = measure(trainer.average, splits.valid)
            valid_loss = weighted_loss(errors.mean_squares(), settings, model.calibration.energy_scale)
            if not math.isfinite(valid_loss):
                raise TrainingDiverged(f"The validation loss is not finite after epoch {epoch}.")
            save(trainer.average, folder.last)
            if valid_loss < best_loss:
                best_loss, best_epoch = valid_loss, epoch
                save(trainer.average, folder.best)
            row = {"epoch": epoch, "step": trainer.steps, "learning_rate": learning_rate}
            row |= {"seconds": time.perf_counter() - started, "seconds_per_step": seconds_per_step}
            history.append(row | {"train_loss": train_loss, "valid_loss": valid_loss, "valid": errors.metrics()})
            folder.log(history[-1])
            _show(progress, epoch, settings.epochs, errors)
            if settings.patience and epoch - best_epoch >= settings.patience:
                logger.info("Stopping early: no better validation loss since epoch %d.", best_epoch)
                break
    return history


def _show(progress: tqdm, epoch: int, epochs: int, errors: Errors) -> None:
    metrics = errors.metrics()
    shown = (("energy_rmse_per_atom", "meV/atom"), ("forces_rmse", "meV/Å"))
    text = ", ".join(f"{1000 * metrics[key]:.2f} {unit}" for key, unit in shown if metrics[key] is not None)
    if not progress.disable:
        progress.set_postfix_str(f"valid RMSE {text}", refresh=False)
    elif epoch % max(1, epochs // 20) == 0:  # a batch job's log gets lines instead of a bar
        logger.info("epoch %d of %d: valid RMSE %s", epoch, epochs, text)
