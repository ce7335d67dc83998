"""What a run's open options take from its warm start, or from the run itself if it continues."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from data_lmdb import LABELS, DataSource, ReadOptions
from range_e3.model.config import ModelConfig
from range_e3.model.model_file import load
from range_e3.model.reading import chosen_options, reading_for
from range_e3.model.warm_start import with_inherited_options
from range_e3.model.widening import STATE_INPUTS
from range_e3.options import without_none
from range_e3.training.config import RunConfig
from range_e3.training.data.run_data import refuse_replay_of_unknown_unit


def with_inherited_settings(
    config: RunConfig, stored: Mapping[str, Any] | None = None, in_memory: Mapping[str, DataSource] | None = None
) -> RunConfig:
    """With its dtype, and with the model and reading options that a warm start takes from the trained model.

    A run that continues has them among its `stored` options, and no longer needs that model's file. `in_memory` is
    that of `run_training`.
    """
    model, dtype = config.model, "float32"
    reading = chosen_options(config.data)
    if stored:
        config = _as_it_began(config, stored["train"])
    if config.train.warm_start and stored:
        stated = ModelConfig(stored["model"]).stated()  # this also has the options that came after the run began
        model = {name: value for name, value in stated.items() if name in stored["model"]} | without_none(model)
        dtype = stored["train"]["dtype"]
        reading = chosen_options(ReadOptions.from_json(stored["data"])) | reading
    elif config.train.warm_start:
        trained = load(config.train.warm_start)
        # An input that the trained model lacks can still be added, by the user or for the new data.
        lacking = [name for name in STATE_INPUTS if not getattr(trained.config, name)]
        wishes = {name: model.get(name) for name in lacking}
        others = {name: value for name, value in model.items() if name not in lacking}
        model = with_inherited_options(trained, others) | wishes
        dtype = trained.dtype_name
        source = (in_memory or {}).get(config.data.train, config.data.train)
        if config.data.replay:
            replay = (in_memory or {}).get(config.data.replay, config.data.replay)
            refuse_replay_of_unknown_unit(trained.calibration.reading, replay)
        about_labels = replace(trained.calibration.reading, ignore_cell=False)  # `first_model` sees to the cells
        reading = chosen_options(reading_for(about_labels, source, reading))
    if config.data.ignore_cell is not None:
        reading["ignore_cell"] = config.data.ignore_cell
    train = replace(config.train, epochs=config.train.total_epochs)
    train = replace(train, dtype=train.dtype or dtype)  # type: ignore[arg-type]
    return replace(config, data=replace(config.data, **reading), model=model, train=train)


def _as_it_began(config: RunConfig, stored: Mapping[str, Any]) -> RunConfig:
    """The defaults of these options depend on the release and on the epochs, and a run must not follow either."""
    names = ["epochs", "learning_rate"]
    if config.train.epochs in (None, stored["epochs"]):  # who asks for more epochs wants them run
        names.append("patience")
    if config.train.batch_atoms is None:
        names.append("batch_size")
    still_open = {name: stored[name] for name in names if getattr(config.train, name) is None}
    of_the_loss = ["outlier_factor", *(f"{label}_weight" for label in LABELS)]
    loss = {name: stored[name] for name in of_the_loss if name in stored} | without_none(config.loss)
    return replace(config, train=replace(config.train, **still_open), loss=loss)
