"""The model that a run begins with, checked against the run's data."""

import logging
from dataclasses import replace

import numpy as np
import torch

from backbones.kernels import set_fused
from data_lmdb import InputError, summarize
from range_e3.build import assemble
from range_e3.calibration import calibrate
from range_e3.force_field import ForceField
from range_e3.model_file import load, usable_device
from range_e3.training.config import RunConfig
from range_e3.training.splits import Splits
from range_e3.warm_start import continue_from

logger = logging.getLogger(__name__)


def first_model(config: RunConfig, splits: Splits) -> ForceField:
    device, settings, data = usable_device(config.train.device), config.train, config.data
    for name, structures in (("training", splits.train), ("validation", splits.valid)):
        found = summarize(structures)
        counts = (found.with_energy, found.with_forces, found.with_stress)
        logger.info("%d %s structures: %d with energy, %d with forces, %d with stress", found.structures, name, *counts)
        if not np.dot(counts, (settings.energy_weight, settings.forces_weight, settings.stress_weight)):
            raise InputError(f"The {name} data has no label whose weight in the loss is above zero.")

    model = _warm_model(settings.warm_start, config, splits) if settings.warm_start else _new_model(config, splits)
    model.calibration = replace(model.calibration, ignore_cell=data.ignore_cell, relative_to=data.relative_to)
    for name, path, structures in (
        ("training", data.train, splits.train if settings.warm_start else []),
        ("validation", data.valid, splits.valid),
        ("test", data.test, splits.test),
    ):
        for index, structure in enumerate(structures):
            model.check(structure, f"{path or data.train}, {name} structure {index}")
    set_fused(model, settings.fused)
    return model.to(device, getattr(torch, settings.dtype))


def _new_model(config: RunConfig, splits: Splits) -> ForceField:
    options = config.model
    calibration = calibrate(
        splits.train, options.cutoff, options.charge_input, options.spin_input, splits.isolated_energies
    )
    return assemble(options, calibration, config.train.dtype, config.seed)


def _warm_model(path: str, config: RunConfig, splits: Splits) -> ForceField:
    """It keeps its reference energies and scales, or it would not begin as the model that was trained."""
    trained = load(path)
    if sorted(trained.calibration.relative_to) != sorted(config.data.relative_to):
        raise InputError(
            f"{path} was trained with relative_to {list(trained.calibration.relative_to)}. Give this run the same."
        )
    if trained.config.long_range == "none":  # only the size gate uses the range, and it is new
        sizes = [len(structure.numbers) for structure in splits.train]
        trained.calibration = replace(trained.calibration, atom_range=(min(sizes), max(sizes)))
    model = continue_from(trained, config.model, config.seed)
    if config.train.freeze_backbone:
        if model.config.long_range == "none":
            raise InputError("With freeze_backbone and no long-range block, nothing is left to train.")
        model.backbone.requires_grad_(False)
    return model
