"""The learning rate of a run whose command names none. The rules themselves are in `defaults`."""

from dataclasses import replace

from range_e3.model.force_field import ForceField
from range_e3.model.model_file import load
from range_e3.runs.ranks import ALONE
from range_e3.training.config import RunConfig
from range_e3.training.data.feed import Feed
from range_e3.training.data.splits import Splits
from range_e3.training.defaults import default_rate, warm_start_rate
from range_e3.training.start.fine_tuning import relative_error


def first_rate(model: ForceField, config: RunConfig, splits: Splits) -> float:
    """Of a run that begins with this `model`."""
    rate = _rate_for_length(config, splits)
    if not config.train.warm_start:
        return rate
    start = load(config.train.warm_start)
    has_new_block = start.is_local and not model.is_local
    has_new_charges = model.config.electrostatics and not start.config.electrostatics
    return min(rate, warm_start_rate(relative_error(model, splits.train), has_new_block or has_new_charges))


def with_rate_for_more_epochs(config: RunConfig, splits: Splits) -> RunConfig:
    """The rate that the run has had so far, or that of its new length if that is lower."""
    rate = _rate_for_length(config, splits)
    return with_rate(config, min(rate, config.train.learning_rate or rate))


def with_rate(config: RunConfig, rate: float) -> RunConfig:
    """The same options, but for the peak of the schedule."""
    return replace(config, train=replace(config.train, learning_rate=rate))


def _rate_for_length(config: RunConfig, splits: Splits) -> float:
    feed = Feed(splits.train, config, ALONE, splits.replay or ())
    return default_rate(feed.total_steps())
