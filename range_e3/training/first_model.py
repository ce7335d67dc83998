"""The model that a run begins with, checked against the run's data."""

import logging
from dataclasses import replace
from math import inf

import numpy as np
import torch

from backbones.kernels import set_fused
from data_lmdb import InputError, Structure, Summary, check_neighbours, collate, sizes_of
from data_lmdb.errors import located
from range_e3.long_range import Range
from range_e3.long_range.domain import DomainSurvey
from range_e3.long_range.p3m.mesh import covering_mesh
from range_e3.model.build import assemble
from range_e3.model.calibration import Survey, calibrate
from range_e3.model.config import ModelConfig
from range_e3.model.force_field import ForceField
from range_e3.model.model_file import load
from range_e3.model.warm_start import continue_from
from range_e3.training.config import RunConfig
from range_e3.training.splits import Splits

logger = logging.getLogger(__name__)

MESH_SAMPLE = 1000  # structures


def first_model(config: RunConfig, splits: Splits) -> ForceField:
    settings, data, options = config.train, config.data, config.model
    if settings.warm_start:
        model = _warm_model(settings.warm_start, config, splits)
    else:

        def check(index: int, structure: Structure) -> None:
            with located(f"{data.train}, structure {splits.train.indices[index]}"):
                check_neighbours(structure, options.cutoff)

        survey = Survey(splits.train, options.cutoff, check)
        _require_labels("train", survey.summary, config)
        calibration = calibrate(survey, options.charge_input, options.spin_input, splits.isolated_energies)
        model = assemble(_with_mesh(options, splits), calibration, settings.dtype, config.seed)
    reading = {name: getattr(data, name) for name in ("ignore_cell", "relative_to", "energy_unit", "length_unit")}
    model.calibration = replace(model.calibration, **reading)

    # A new model fits its own training data, unless its block follows principal axes or a mesh.
    suits_its_data = not settings.warm_start and model.config.long_range not in ("ewald", "p3m")
    for name, subset in splits.sets()[1 if suits_its_data else 0 :]:
        summary = Summary()
        for index, structure in zip(subset.indices, subset, strict=True):
            model.check(structure, f"{getattr(data, name) or data.train}, structure {index} (in the {name} set)")
            summary.add(structure)
        if name != "test":
            _require_labels(name, summary, config)
    if model.long_range.reach < inf:
        logger.info("Fragments share their masters up to a gap of %g Å.", model.long_range.reach)
    domain, block = model.calibration.domain, model.long_range
    if isinstance(block, Range) and block.reach < inf and block.uses_placement and domain and domain.endless_fragments:
        logger.warning(
            "The masters encode positions, and the data has wires, slabs or bulk. The energy will jump if a fragment "
            "joins its own image while another is linked to it. A new model with the default encoding has no such jump."
        )
    set_fused(model, settings.fused)
    return model.to(getattr(torch, settings.dtype))


def _with_mesh(options: ModelConfig, splits: Splits) -> ModelConfig:
    if options.long_range != "p3m" or options.mesh is not None:
        return options
    sample = splits.train[:: -(-len(splits.train) // MESH_SAMPLE)]
    return replace(options, mesh=covering_mesh(collate(sample), options.mesh_cutoff))


def _require_labels(name: str, found: Summary, config: RunConfig) -> None:
    counts = [found.labelled[label] for label in ("energy", "forces", "stress")]
    logger.info("%s: %d structures; %d with energy, %d with forces, %d with stress", name, found.structures, *counts)
    if not np.dot(counts, (config.train.energy_weight, config.train.forces_weight, config.train.stress_weight)):
        raise InputError(f"The {name} set has no label whose weight in the loss is above zero.")


def _warm_model(path: str, config: RunConfig, splits: Splits) -> ForceField:
    """It keeps its reference energies and scales, or it would not begin as the model that was trained."""
    trained = load(path)
    calibration = trained.calibration
    if sorted(calibration.relative_to) != sorted(config.data.relative_to):
        raise InputError(f"{path} was trained with relative_to {list(calibration.relative_to)}. Give the same here.")
    references = dict(zip(calibration.elements, calibration.reference_energies, strict=True))
    if any(references.get(number, energy) != energy for number, energy in splits.isolated_energies.items()):
        raise InputError(f"A warm start keeps the reference energies of {path}, but the isolated atoms here differ.")
    survey = DomainSurvey(trained.config.cutoff, calibration.domain)
    for index, structure in zip(splits.train.indices, splits.train, strict=True):
        with located(f"{config.data.train}, structure {index}"):
            survey.add(structure)
    domain = survey.domain(splits.train)
    if trained.config.long_range == "none":  # only the size gate uses the range, and it is new
        sizes = sizes_of(splits.train)
        trained.calibration = replace(calibration, atom_range=(int(sizes.min()), int(sizes.max())))
    options = _with_mesh(config.model, splits) if trained.config.long_range == "none" else config.model
    model = continue_from(trained, options, config.seed, domain)
    if config.train.freeze_backbone and model.config.long_range == "none":
        raise InputError("With freeze_backbone and no long-range block, nothing is left to train.")
    return model
