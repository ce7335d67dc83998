"""Send each epoch's figures to TensorBoard, or to Weights & Biases."""

import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from data_lmdb import InputError
from range_e3.training.config import RunConfig, TrainConfig

Board = Callable[[dict[str, float], int], None]
"""Takes figures by name, and the number of their step."""


def require_boards(config: TrainConfig) -> None:
    """Before any work is done."""
    for name in ("tensorboard", "wandb"):
        if getattr(config, name) and find_spec(name) is None:
            raise InputError(f"train.{name} is on, but that package is not installed. Run `pip install {name}`.")


def open_boards(config: RunConfig, step: int, stack: ExitStack) -> list[Board]:
    """Those that `config` asks for, for a run that stands at `step`. They close with `stack`."""
    boards = []
    if config.train.tensorboard:
        boards.append(_tensorboard(Path(config.out), step, stack))
    if config.train.wandb:
        boards.append(_wandb(config, stack))
    return boards


def _tensorboard(folder: Path, step: int, stack: ExitStack) -> Board:
    from torch.utils.tensorboard import SummaryWriter

    writer = stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1))

    def log(figures: dict[str, float], step: int) -> None:
        for name, value in figures.items():
            writer.add_scalar(name, value, step)

    return log


def _wandb(config: RunConfig, stack: ExitStack) -> Board:
    """The run's id stays in its folder, so a run that continues adds to the same curves."""
    import wandb

    folder = Path(config.out).resolve()
    id_file = folder / "wandb" / "id"
    if not id_file.exists():
        id_file.parent.mkdir(exist_ok=True)
        id_file.write_text(secrets.token_hex(8), encoding="utf-8")
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "range-e3"),
            name=os.environ.get("WANDB_NAME", folder.name),
            id=id_file.read_text(encoding="utf-8"),
            resume="allow",
            dir=folder,
            config=config.identity(),
        )
    except wandb.Error as error:
        raise InputError(f"Weights & Biases did not start: {error} Log in, or set WANDB_MODE=offline.") from None
    return stack.enter_context(run).log
