"""The checkpoint that the loop starts from: the first of a new run, or the last that was saved."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from data_lmdb import LABELS, InputError, Structure
from data_lmdb.store.shard import file_sha256
from range_e3.model.force_field import ForceField
from range_e3.model.model_file import Checkpoint, load, load_checkpoint, model_path
from range_e3.runs.ranks import Ranks
from range_e3.runs.signals import Interrupted
from range_e3.training.config import RunConfig
from range_e3.training.data.overlap import refuse_training_data_as_test
from range_e3.training.data.passes import Passes
from range_e3.training.data.splits import Splits
from range_e3.training.loop import Progress
from range_e3.training.run_folder import RunFolder
from range_e3.training.start.energy_zero import replay_shift
from range_e3.training.start.fine_tuning import relative_error
from range_e3.training.start.first_model import first_model, predicted_labels
from range_e3.training.start.rate import first_rate, with_rate

logger = logging.getLogger(__name__)

SURVEY_VERSION = 2  # raise it when a tally changes, so that a stored survey is made again


def first_checkpoint(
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


def key_of_survey(config: RunConfig, splits: Splits) -> str:
    """The options of the optimisation are left out, so a run that has diverged may start again with others."""
    options = {name: value for name, value in config.identity().items() if name.startswith(("data.", "model."))}
    warm_start = config.train.warm_start and file_sha256(model_path(config.train.warm_start))
    dependencies = [SURVEY_VERSION, splits.fingerprint(list(LABELS)), options, warm_start]
    return hashlib.sha256(json.dumps(dependencies).encode()).hexdigest()


def saved_checkpoint(folder: RunFolder, config: RunConfig, splits: Splits) -> Checkpoint:
    """Of the run in the `folder`, which must have had the same data."""
    checkpoint = load_checkpoint(folder.checkpoint, fused=config.train.fused)
    labels: list[str] = []
    with suppress(InputError):  # a structure that the model refuses shows as other data below
        labels = predicted_labels(checkpoint.model, splits)
    if checkpoint.values["data"] != splits.fingerprint(labels):
        raise InputError(
            f"{folder.path} holds a run on other data. Give the same data to continue it, or choose another --out."
        )
    return checkpoint
