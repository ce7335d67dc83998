"""The model that a run begins with, checked against the run's data."""

import logging
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from math import inf
from typing import Any

import torch

from backbones.kernels import set_fused
from data_lmdb import (
    LABELS,
    DataSource,
    InputError,
    ReadOptions,
    Structure,
    Subset,
    Summary,
    check_neighbours,
    collate,
    sizes_of,
)
from data_lmdb.errors import located
from data_lmdb.labels import ESSENTIAL_LABELS, check_weights
from range_e3.long_range import LongRange, Range
from range_e3.long_range.domain import DomainSurvey
from range_e3.model.build import assemble
from range_e3.model.config import ModelConfig
from range_e3.model.force_field import ForceField
from range_e3.model.model_file import load
from range_e3.model.reading import chosen_options, reading_for
from range_e3.model.warm_start import continue_from, with_inherited_options
from range_e3.options import UnusedOptionWarning, without_none
from range_e3.training.config import RunConfig
from range_e3.training.loss import LossConfig
from range_e3.training.passes import Passes
from range_e3.training.splits import Splits
from range_e3.training.survey import Survey, calibrate, finished_domain

logger = logging.getLogger(__name__)


def with_inherited_settings(
    config: RunConfig, stored: Mapping[str, Any] | None = None, in_memory: Mapping[str, DataSource] | None = None
) -> RunConfig:
    """With its dtype, and with the model and reading options that a warm start takes from the trained model.

    A run that continues has them among its `stored` options, and no longer needs that model's file. `in_memory` is
    that of `run_training`.
    """
    model, dtype = config.model, "float32"
    reading = chosen_options(config.data)
    if config.train.warm_start and stored:
        model = ModelConfig(stored["model"]).stated() | without_none(model)
        dtype = stored["train"]["dtype"]
        reading = chosen_options(ReadOptions.from_json(stored["data"])) | reading
    elif config.train.warm_start:
        trained = load(config.train.warm_start)
        model = with_inherited_options(trained, model)
        dtype = trained.dtype_name
        source = (in_memory or {}).get(config.data.train, config.data.train)
        about_labels = replace(trained.calibration.reading, ignore_cell=False)  # `_warm_reading` sees to the cells
        reading = chosen_options(reading_for(about_labels, source, reading))
    if config.data.ignore_cell is not None:
        reading["ignore_cell"] = config.data.ignore_cell
    train = replace(config.train, dtype=config.train.dtype or dtype)  # type: ignore[arg-type]
    return replace(config, data=replace(config.data, **reading), model=model, train=train)


def first_model(config: RunConfig, splits: Splits, passes: Passes) -> ForceField:
    """A new model that is fitted to `splits.train`, or the warm start. `config` has its inherited settings.

    Whatever looks at every structure is one of the `passes`.
    """
    summaries = {}
    reading = splits.reading
    if config.train.warm_start:
        model = _warm_model(config.train.warm_start, config, splits, passes)
        reading = _warm_reading(model, config, splits, passes)
    else:
        model, summaries["train"] = _new_model(config, splits, passes)
    model.calibration = replace(model.calibration, reading=reading)
    set_fused(model, config.train.fused)
    model = model.to(getattr(torch, str(config.train.dtype)))

    # New masters, or no block, suit their own training data. Other blocks may refuse some of it.
    trusts_its_data = not config.train.warm_start and (model.is_local or isinstance(model.long_range, Range))
    for name, subset in splits.sets():
        if name == "train" and trusts_its_data:
            continue
        path = getattr(config.data, name) or config.data.train
        summaries[name] = _checked_set(model, name, subset, path, passes)

    predicted = predicted_labels(model, splits)
    loss = config.loss_config()
    for name in ("train", "valid"):
        _require_labels(name, summaries[name], predicted, loss)
    _warn_of_idle_weights(model, summaries["train"], predicted, loss)
    _describe_reach(model)
    return model


def predicted_labels(model: ForceField, splits: Splits) -> list[str]:
    """The labels that the `model` has an output for, as its first training structure shows."""
    if type(model.long_range).outputs is LongRange.outputs:  # spares a run on a GPU compiling the CPU's kernels
        return list(ESSENTIAL_LABELS)
    outputs = model.predict(collate([splits.train[0]]))
    return [name for name in LABELS if name in outputs or name == "stress"]


def _checked_set(model: ForceField, name: str, subset: Subset, path: str, passes: Passes) -> Summary:
    """Refuse a structure that the model would get wrong. The summary is empty for the test set, which has no loss."""

    def add(summary: Summary, index: int, structure: Structure) -> None:
        model.check(structure, f"{path}, structure {subset.indices[index]} (in the {name} set)")
        if name != "test":
            summary.add(structure)

    return passes.run(f"check of {name}", subset, Summary(), add)


def _new_model(config: RunConfig, splits: Splits, passes: Passes) -> tuple[ForceField, Summary]:
    options = config.model_config()

    def check(index: int, structure: Structure) -> None:
        with located(f"{config.data.train}, structure {splits.train.indices[index]}"):
            check_neighbours(structure, options.cutoff)
            check_weights(structure.metadata)

    survey = Survey(splits.train, options.cutoff, check, passes)
    calibration = calibrate(survey, options.charge_input, options.spin_input, splits.isolated_energies)
    options = options.fitted(calibration, splits.train)
    return assemble(options, calibration, str(config.train.dtype), config.seed), survey.summary


def _warm_model(path: str, config: RunConfig, splits: Splits, passes: Passes) -> ForceField:
    """It keeps its reference energies and scales, or it would not begin as the model that was trained."""
    trained = load(path)
    calibration = trained.calibration
    relative_to = calibration.reading.relative_to
    if sorted(relative_to) != sorted(splits.reading.relative_to):
        raise InputError(f"{path} was trained with relative_to {list(relative_to)}. Give the same here.")
    references = dict(zip(calibration.elements, calibration.reference_energies, strict=True))
    if any(references.get(number, energy) != energy for number, energy in splits.isolated_energies.items()):
        raise InputError(f"A warm start keeps the reference energies of {path}, but the isolated atoms here differ.")

    def add(survey: DomainSurvey, index: int, structure: Structure) -> None:
        with located(f"{config.data.train}, structure {splits.train.indices[index]}"):
            check_weights(structure.metadata)
            survey.add(structure)

    survey = passes.run("domain", splits.train, DomainSurvey(trained.config.cutoff), add)
    domain = finished_domain(survey, splits.train, passes, start=calibration.domain)
    if trained.is_local:  # only the size gate uses the range, and it is new
        sizes = sizes_of(splits.train)
        trained.calibration = replace(calibration, atom_range=(int(sizes.min()), int(sizes.max())))
    model = continue_from(trained, config.model_config(), config.seed, splits.train, domain)
    if config.train.freeze_backbone and model.is_local:
        raise InputError("With freeze_backbone and no long-range block, nothing is left to train.")
    return model


def _warm_reading(trained: ForceField, config: RunConfig, splits: Splits, passes: Passes) -> ReadOptions:
    """A model that ignored cells goes on doing so. New data with cells may be boxed molecules or real bulk, though."""
    is_settled = config.data.ignore_cell is not None or splits.reading.ignore_cell
    if is_settled or not trained.calibration.reading.ignore_cell:
        return splits.reading
    if any(passes.any(f"cells of {name}", subset, _is_periodic) for name, subset in splits.sets()):
        raise InputError(
            f"{config.train.warm_start} was trained with ignore_cell, and the new data is periodic. Say whether its "
            "cells count, with --data.ignore_cell true or false."
        )
    return replace(splits.reading, ignore_cell=True)


def _is_periodic(structure: Structure) -> bool:
    return bool(structure.pbc.any())


def _require_labels(name: str, found: Summary, predicted: Collection[str], loss: LossConfig) -> None:
    present = [label for label in LABELS if found.labelled.get(label)]
    counts = ", ".join(f"{found.labelled[label]} with {label}" for label in present)
    logger.info("%s: %d structures; %s", name, found.structures, counts or "no labels")
    if not loss.further and not any(label in predicted and loss.weight_of(label) > 0 for label in present):
        raise InputError(f"The {name} set has no label that the model predicts and whose weight is above zero.")


def _warn_of_idle_weights(model: ForceField, found: Summary, predicted: Collection[str], loss: LossConfig) -> None:
    """Only of those that were changed, since a saved config states them all."""
    usual = LossConfig({})
    has_penalty = isinstance(model.long_range.penalty(), torch.Tensor)
    if not has_penalty and loss.general.gate_penalty not in (0, usual.general.gate_penalty):
        message = "train.gate_penalty has no effect, since this model has no size gate."
        warnings.warn(message, UnusedOptionWarning, stacklevel=1)
    for label in LABELS:
        is_chosen = loss.weight_of(label) not in (0, usual.weight_of(label))
        if is_chosen and not (label in predicted and found.labelled.get(label)):
            reason = "the training set has" if label in predicted else "this model predicts"
            message = f"train.{label}_weight has no effect, since {reason} no {label}."
            warnings.warn(message, UnusedOptionWarning, stacklevel=1)


def _describe_reach(model: ForceField) -> None:
    block, domain = model.long_range, model.calibration.domain
    if not isinstance(block, Range) or block.reach == inf:
        return
    logger.info("Fragments share their masters up to a gap of %g Å.", block.reach)
    if block.uses_placement and domain is not None and domain.endless_fragments:
        logger.warning(
            "The masters encode positions, and the data has wires, slabs or bulk. The energy will jump if a fragment "
            "joins its own image while another is linked to it. A new model with the default encoding has no such jump."
        )
