"""Data for a trained model is read as its training data was."""

import logging
from pathlib import Path
from typing import Any

from data_lmdb import InputError, ReadOptions
from range_e3.model.force_field import ForceField

logger = logging.getLogger(__name__)


def reading_for(model: ForceField, path: str | Path, **given: Any) -> ReadOptions:
    """`given` are fields of `ReadOptions`; None leaves one to the model."""
    options = {name: value for name, value in given.items() if value is not None}
    for name in ("ignore_cell", "relative_to"):
        if name not in options and (trained := getattr(model.calibration, name)):
            logger.info("Reading %s with %s=%s, as in training.", path, name, trained)
            options[name] = trained
    for name in ("energy_unit", "length_unit"):
        if name not in options and (unit := getattr(model.calibration, name)) and Path(path).is_file():
            raise InputError(
                f"The model's training data was read in {unit}, and {path} may or may not be the same. "
                f"Give its unit with --{name.replace('_', '-')}."
            )
    return ReadOptions(**options)
