"""What a run shows of itself: a progress bar, TensorBoard and a learning curve."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data_lmdb import InputError
from range_e3.evaluation.table import Metric, headline_metrics
from range_e3.report.plots import new_figure
from range_e3.training.config import TrainConfig

logger = logging.getLogger(__name__)

LOG_LINES = 20  # in a run, where standard error is no terminal


def require_tensorboard() -> None:
    """Before any work is done."""
    if find_spec("tensorboard") is None:
        raise InputError("train.tensorboard is on, but TensorBoard is not installed. Run `pip install tensorboard`.")


class Monitor:
    """For a run in `folder` that stands at `step` of its `steps`. The bar and the board close with `stack`."""

    def __init__(self, config: TrainConfig, folder: Path, step: int, steps: int, stack: ExitStack) -> None:
        self.epochs = config.epochs
        self.bar = stack.enter_context(tqdm(initial=step, total=steps, desc="Training", unit="step", disable=None))
        self.board = None
        if config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1))

    def show(self, row: Mapping[str, Any]) -> None:
        """An epoch's `row` of the log."""
        valid = row["valid"]
        text = ", ".join(f"{1000 * valid[metric.key]:.2f} {metric.unit}" for metric in _measured(valid))
        if not self.bar.disable:
            self.bar.set_postfix_str(f"valid RMSE {text}", refresh=False)
        elif row["epoch"] % max(1, self.epochs // LOG_LINES) == 0:
            logger.info("epoch %d of %d: valid RMSE %s", row["epoch"], self.epochs, text)
        if self.board is not None:
            values = {**row, **{f"valid/{key}": value for key, value in valid.items()}}
            for name, value in values.items():
                if isinstance(value, float):
                    self.board.add_scalar(name, value, row["step"])


def plot_learning_curve(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """The losses and the validation errors of the log's `rows`, as a picture at `path`."""
    if not rows:
        return
    epochs = [row["epoch"] for row in rows]
    metrics = _measured(rows[0]["valid"])
    figure, (losses, *panels) = new_figure(1 + len(metrics))
    losses.plot(epochs, [row["train_loss"] for row in rows], ".-", markersize=2, label="training")
    losses.plot(epochs, [row["valid_loss"] for row in rows], ".-", markersize=2, label="validation")
    losses.set(xlabel="epoch", ylabel="loss", yscale="log")
    losses.legend()
    for panel, metric in zip(panels, metrics, strict=True):
        panel.plot(epochs, [1000 * row["valid"][metric.key] for row in rows], ".-", markersize=2, color="C1")
        panel.set(xlabel="epoch", ylabel=f"validation {metric.title} ({metric.unit})", yscale="log")
    figure.savefig(path)


def _measured(errors: Mapping[str, Any]) -> list[Metric]:
    return [metric for metric in headline_metrics() if errors.get(metric.key) is not None]
