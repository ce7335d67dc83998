"""A whole run: begin it or take it up again, train, and score the best model."""

import hashlib
import json
import logging
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from data_lmdb import LABELS, DataSource, InputError, Structure, sizes_of
from data_lmdb.loading.opening import listed
from data_lmdb.store.shard import file_sha256
from range_e3.model.force_field import ForceField
from range_e3.model.model_file import Checkpoint, load, load_checkpoint, model_path
from range_e3.options import UnusedOptionWarning
from range_e3.runs.files import write_json
from range_e3.runs.ranks import Ranks, join_ranks
from range_e3.runs.signals import Interrupted
from range_e3.training.config import DATA_FILES, RunConfig
from range_e3.training.data.feed import Feed
from range_e3.training.data.overlap import refuse_training_data_as_test
from range_e3.training.data.passes import Passes
from range_e3.training.data.splits import Splits, load_splits, saved_splits
from range_e3.training.data.views import EnergyShift, Shifted
from range_e3.training.defaults import with_default_batch
from range_e3.training.loop import Loop, Progress
from range_e3.training.progress.boards import require_boards
from range_e3.training.progress.monitoring import Monitor, plot_learning_curve
from range_e3.training.progress.scoring import score
from range_e3.training.run_folder import RunFolder
from range_e3.training.start.energy_zero import replay_shift
from range_e3.training.start.fine_tuning import relative_error
from range_e3.training.start.first_model import first_model, predicted_labels
from range_e3.training.start.inheritance import with_inherited_settings
from range_e3.training.start.rate import first_rate, with_rate, with_rate_for_more_epochs
from range_e3.training.trainer import Trainer, TrainingDiverged

logger = logging.getLogger(__name__)

SURVEY_VERSION = 2  # raise it when a tally changes, so that a stored survey is made again


def train(
    source: DataSource,
    out: str | Path,
    data: Mapping[str, Any] | None = None,
    model: Mapping[str, Any] | None = None,
    train: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> ForceField:
    """Do what `range-e3 train` does, and return the best model.

    Args:
        source: The training data: a file, a folder of shards, or a list of `Atoms` or of `Structure`s.
        out: The run's folder: a new one, or that of the same run, which then continues.
        data: The `--data.` options, such as `{"valid_fraction": 0.1}`. "valid", "test" and "replay" may be lists too.
        model: The `--model.` options, such as `{"channels": 32}`.
        train: The `--train.` options, such as `{"epochs": 50}`.
        seed: Of the first weights and the order of the batches.
    """
    data_options = {**(data or {}), "train": source}
    in_memory = {}
    for name in DATA_FILES:
        if not isinstance(data_options.get(name), str | Path | None):
            stand_in = f"<{name} data>"  # for config.yaml and for messages
            in_memory[stand_in] = listed(data_options[name])
            data_options[name] = stand_in
    config = RunConfig.from_options(data=data_options, model=model, train=train, out=out, seed=seed)
    run_training(config, in_memory)
    return load(config.out, device=config.train.device, fused=config.train.fused)


def run_training(config: RunConfig, in_memory: Mapping[str, DataSource] | None = None) -> dict[str, Any]:
    """Train into `config.out`, or continue the run there, and return what its `summary.json` holds.

    A path of `config.data` that is a key of `in_memory` stands for those structures.
    """
    require_boards(config.train)
    with join_ranks(config.train.device) as (ranks, device), ExitStack() as stack:
        folder = RunFolder(config.out)
        stored = ranks.on_leader(folder.stored_options)
        rate_is_open = config.train.learning_rate is None
        config = with_inherited_settings(config, stored, in_memory)
        _check_options(config, speak=ranks.leads)
        status = ranks.on_leader(folder.status)
        ranks.on_leader(lambda: folder.check(config))
        saved_sets = ranks.on_leader(folder.sets_of_version_1)
        if saved_sets is None:
            splits = load_splits(config.data, in_memory, ranks)
        else:
            splits = saved_splits(config.data, saved_sets)
        config = replace(config, train=with_default_batch(config.train, sizes_of(splits.train)))
        epochs_before = stored["train"]["epochs"] if stored and status.has_checkpoint else config.train.total_epochs
        has_more_epochs = config.train.total_epochs > epochs_before
        if has_more_epochs and rate_is_open:
            config = with_rate_for_more_epochs(config, splits)

        def claim_folder() -> None:
            stack.enter_context(folder.claim())
            if folder.status() != status:
                raise InputError(f"Another process has trained in {folder.path} meanwhile. Run the command again.")

        # Up to here a signal simply ends the process, since there is nothing to save.
        if status.has_checkpoint:
            checkpoint = _resume(folder, config, splits)
            if status.is_finished and not has_more_epochs:
                logger.info("%s is finished already.", folder.path)
                return json.loads(folder.summary.read_text(encoding="utf-8"))
            ranks.on_leader(claim_folder)
            ranks = stack.enter_context(ranks.heeding_signals())
        else:
            survey_key = _survey_key(config, splits)
            ranks = stack.enter_context(ranks.heeding_signals())
            config, checkpoint = _begin(folder, config, splits, survey_key, ranks, claim_folder)
        loop = _loop_from(checkpoint, folder, config, splits, ranks, device, stack)
        if has_more_epochs:
            loop.extend()
        _run_loop(loop)
        return _finish(folder, config, splits, loop.progress, ranks, device)


def _loop_from(
    checkpoint: Checkpoint,
    folder: RunFolder,
    config: RunConfig,
    splits: Splits,
    ranks: Ranks,
    device: torch.device,
    stack: ExitStack,
) -> Loop:
    """Ready for the step after the `checkpoint`. What it opens closes with `stack`."""
    progress = Progress(**checkpoint.values)
    ranks.on_leader(lambda: folder.rewind(progress.rows))
    replay: Sequence[Structure] = ()
    if splits.replay and progress.energy_shift:
        replay = Shifted(splits.replay, EnergyShift(**progress.energy_shift))
    feed = Feed(splits.train, config, ranks, replay)
    model = checkpoint.model.to(device)
    trainer = Trainer(model, config.train, feed.total_steps(), ranks, config.loss_config().build(model))
    trainer.first_step = progress.first_step
    if checkpoint.tensors:
        trainer.restore(checkpoint.tensors)
        logger.info("Continuing after step %d.", trainer.steps)
    else:
        size = f", batch_size {config.train.batch_size}" if config.train.batch_size else ""
        logger.info("%d steps%s, learning_rate %g.", trainer.total_steps, size, config.train.learning_rate)
    monitor = None
    if ranks.leads:
        monitor = Monitor(config, trainer.steps, trainer.total_steps, progress.seconds, stack)
    return Loop(trainer, feed, splits, progress, folder, monitor)


def _check_options(config: RunConfig, speak: bool) -> None:
    """A mistake shows before any data is read."""
    model_config, loss_config = config.model_config(), config.loss_config()
    if speak:
        model_config.warn_of_unused()
        for name in loss_config.unused():
            message = f"train.{name} has no effect, since train.losses does not name its term."
            warnings.warn(message, UnusedOptionWarning, stacklevel=1)


def _begin(
    folder: RunFolder,
    config: RunConfig,
    splits: Splits,
    survey_key: str,
    ranks: Ranks,
    claim_folder: Callable[[], None],
) -> tuple[RunConfig, Checkpoint]:
    """The options with their learning rate, and the first model. Data that is refused leaves no folder."""
    passes = Passes(ranks, ranks.on_leader(lambda: folder.read_survey(survey_key)))
    if passes.record.finished or passes.record.stopped:
        logger.info("Using the survey in %s.", folder.survey)

    def save_survey() -> None:
        claim_folder()
        folder.write_survey(passes.record)

    try:
        refuse_training_data_as_test(config.data, splits, passes)
        model = first_model(config, splits, passes)
    except Interrupted:
        ranks.on_leader(save_survey)
        raise
    ranks.on_leader(save_survey)

    progress = Progress(data=splits.fingerprint(predicted_labels(model, splits)))
    if splits.replay:
        progress.energy_shift = ranks.on_leader(partial(_begin_replay, model, config, splits.replay))
    rate = config.train.learning_rate or ranks.on_leader(partial(first_rate, model, config, splits))
    config = with_rate(config, rate)
    ranks.on_leader(lambda: folder.start(config, splits))
    return config, Checkpoint(model, tensors={}, values=asdict(progress))


def _begin_replay(model: ForceField, config: RunConfig, replay: Sequence[Structure]) -> dict[str, Any]:
    """Say how well the start knows these structures, and return the fields of their `EnergyShift`."""
    error = 1000 * relative_error(model, replay) * model.calibration.energy_scale
    logger.info("replay: %d structures; the start's forces are off by about %.3g meV/Å there", len(replay), error)
    trained = load(str(config.train.warm_start))
    return asdict(replay_shift(model, trained.calibration, replay))


def _survey_key(config: RunConfig, splits: Splits) -> str:
    """The options of the optimisation are left out, so a run that has diverged may start again with others."""
    options = {name: value for name, value in config.identity().items() if name.startswith(("data.", "model."))}
    warm_start = config.train.warm_start and file_sha256(model_path(config.train.warm_start))
    dependencies = [SURVEY_VERSION, splits.fingerprint(list(LABELS)), options, warm_start]
    return hashlib.sha256(json.dumps(dependencies).encode()).hexdigest()


def _resume(folder: RunFolder, config: RunConfig, splits: Splits) -> Checkpoint:
    checkpoint = load_checkpoint(folder.checkpoint, fused=config.train.fused)
    labels: list[str] = []
    with suppress(InputError):  # a structure that the model refuses shows as other data below
        labels = predicted_labels(checkpoint.model, splits)
    if checkpoint.values["data"] != splits.fingerprint(labels):
        raise InputError(
            f"{folder.path} holds a run on other data. Give the same data to continue it, or choose another --out."
        )
    return checkpoint


def _run_loop(loop: Loop) -> None:
    folder = loop.folder
    try:
        loop.run()
    except TrainingDiverged as error:
        kept = f"The best model so far stays in {folder.best}. " if loop.progress.epochs else ""
        if not kept and loop.trainer.ranks.leads:
            folder.clear()
        raise TrainingDiverged(f"{error} {kept}Lower train.learning_rate, and check the data's units.") from None
    finally:
        if loop.trainer.ranks.leads:
            with suppress(OSError):  # a picture must not hide why the run has ended
                plot_learning_curve(folder.epochs(), folder.path / "learning_curve.png")


def _finish(
    folder: RunFolder, config: RunConfig, splits: Splits, progress: Progress, ranks: Ranks, device: torch.device
) -> dict[str, Any]:
    rows = ranks.on_leader(folder.epochs)  # the others wait here until the leader has written the best model
    best = load(folder.best, device=str(device), fused=config.train.fused)
    summary = {
        "parameters": sum(weight.numel() for weight in best.parameters()),
        "epochs": progress.epochs,
        "best_epoch": progress.best_epoch,
        "seconds": progress.seconds,
        "seconds_per_step": statistics.median(row["seconds_per_step"] for row in rows if row["epoch"]),
        **score(best, splits, config, ranks),
    }
    if progress.best_epoch == 0 and ranks.leads:
        logger.warning(
            "No epoch was better than the warm start on the validation set, so %s is that start. The trained weights "
            "are in %s. Try a lower train.learning_rate, or more epochs.",
            folder.best,
            folder.last,
        )
    ranks.on_leader(lambda: write_json(folder.summary, summary))
    return summary
