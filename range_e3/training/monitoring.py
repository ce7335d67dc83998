"""What a run shows of itself: a progress bar, TensorBoard and a learning curve."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data_lmdb import InputError
from range_e3.report.plots import new_figure
from range_e3.training.config import TrainConfig

logger = logging.getLogger(__name__)

SHOWN = {"energy_rmse_per_atom": ("energy", "meV/atom"), "forces_rmse": ("force", "meV/Å")}


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("train.tensorboard is on, but TensorBoard is not installed. Run `pip install tensorboard`.")


class Monitor:
    def __init__(self, config: TrainConfig, folder: Path, step: int, steps: int, stack: ExitStack) -> None:
        self.epochs, self.board = config.epochs, None
        self.bar = stack.enter_context(tqdm(initial=step, total=steps, desc="Training", unit="step", disable=None))
        if config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1))

    def show(self, row: Mapping[str, Any]) -> None:
        valid = {key: value for key, value in row["valid"].items() if isinstance(value, float)}
        text = ", ".join(f"{1000 * valid[key]:.2f} {unit}" for key, (_, unit) in SHOWN.items() if key in valid)
        if not self.bar.disable:
            self.bar.set_postfix_str(f"valid RMSE {text}", refresh=False)
        elif row["epoch"] % max(1, self.epochs // 20) == 0:  # a batch job's log gets lines instead of a bar
            logger.info("epoch %d of %d: valid RMSE %s", row["epoch"], self.epochs, text)
        if self.board is not None:
            scalars = {key: value for key, value in row.items() if isinstance(value, float)}
            for name, value in (scalars | {f"valid/{key}": value for key, value in valid.items()}).items():
                self.board.add_scalar(name, value, row["step"])


def plot_learning_curve(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    if not rows:
        return
    epochs = [row["epoch"] for row in rows]
    errors = [key for key in SHOWN if rows[0]["valid"][key] is not None]
    figure, axes = new_figure(1 + len(errors))
    axes[0].plot(epochs, [row["train_loss"] for row in rows], ".-", markersize=2, label="training")
    axes[0].plot(epochs, [row["valid_loss"] for row in rows], ".-", markersize=2, label="validation")
    axes[0].set(xlabel="epoch", ylabel="loss", yscale="log")
    axes[0].legend()
    for axis, key in zip(axes[1:], errors, strict=True):
        axis.plot(epochs, [1000 * row["valid"][key] for row in rows], ".-", markersize=2, color="C1")
        axis.set(xlabel="epoch", ylabel="validation {} RMSE ({})".format(*SHOWN[key]), yscale="log")
    figure.savefig(path)
