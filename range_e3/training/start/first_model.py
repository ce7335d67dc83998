"""The model that a run begins with, checked against the run's data."""

import logging
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from math import inf

import torch

from backbones.kernels import set_fused
from data_lmdb import LABELS, InputError, ReadOptions, Structure, Subset, Summary, check_neighbours, collate
from data_lmdb.errors import located
from data_lmdb.labels import ESSENTIAL_LABELS, check_weights
from range_e3.long_range import LongRange, Range
from range_e3.long_range.domain import Domain
from range_e3.model.build import assemble
from range_e3.model.calibration import NO_ENERGY_ZERO
from range_e3.model.force_field import ForceField
from range_e3.model.model_file import load
from range_e3.options import UnusedOptionWarning
from range_e3.physics.electrostatics import ELECTRIC_LABELS
from range_e3.training.config import RunConfig
from range_e3.training.data.passes import Passes
from range_e3.training.data.splits import Splits
from range_e3.training.data.survey import Survey, calibrate
from range_e3.training.data.views import DEFAULT_TYPE, Joined, config_type
from range_e3.training.loss import LossConfig
from range_e3.training.start.energy_zero import refitted, with_isolated_atoms
from range_e3.training.start.fine_tuning import adapted

logger = logging.getLogger(__name__)


def first_model(config: RunConfig, splits: Splits, passes: Passes) -> ForceField:
    """A new model that is fitted to `splits.train`, or the warm start. `config` has its inherited settings.

    Whatever looks at every structure is one of the `passes`.
    """
    _require_config_types(config, splits, passes)
    if config.train.warm_start:
        model, survey = _warm_model(config.train.warm_start, config, splits, passes)
    else:
        model, survey = _new_model(config, splits, passes)
    if survey.labels.far and passes.ranks.leads:
        logger.warning(
            "%s: %d of the training structures have energies or forces far from all others, such as structure %s. "
            "They do not set the reference energies or the energy scale.",
            config.data.train,
            survey.labels.far,
            ", ".join(map(str, splits.train.indices[survey.labels.first_far])),
        )

    loss = config.loss_config()
    predicted = predicted_labels(model, splits)
    _require_labels("train", survey.summary, predicted, loss)
    learns_energies = bool(survey.summary.labelled["energy"] and (loss.weight_of("energy") or loss.has_plug_ins))
    keeps_energies = bool(splits.replay and loss.weight_of("energy") and model.calibration.knows_energy_zero)
    model.calibration = replace(model.calibration, knows_energy_zero=learns_energies or keeps_energies)
    compared = predicted
    if not model.calibration.knows_energy_zero:
        logger.info("%s", NO_ENERGY_ZERO)
        compared = [name for name in predicted if name != "energy"]

    _require_labels("valid", _checked_set(model, "valid", splits.valid, config, passes), compared, loss)
    _checked_set(model, "test", splits.test, config, passes)
    _warn_of_idle_weights(model, survey.summary, predicted, loss)
    _describe_reach(model)
    _describe_charges(model)
    return model


def predicted_labels(model: ForceField, splits: Splits) -> list[str]:
    """The labels that the `model` has an output for, as its first training structure shows."""
    predicted = {*ESSENTIAL_LABELS, *(ELECTRIC_LABELS if model.config.electrostatics else ())}
    if type(model.long_range).outputs is not LongRange.outputs:  # spares a run on a GPU compiling the CPU's kernels
        predicted.update(model.predict(collate([splits.train[0]])))
    return [name for name in LABELS if name in predicted]


def _checked_set(model: ForceField, name: str, subset: Subset, config: RunConfig, passes: Passes) -> Summary:
    """Refuse a structure that the model would get wrong. The summary is empty but for the validation set."""

    def add(summary: Summary, index: int, structure: Structure) -> None:
        model.check(structure, f"{config.data.path_of(name)}, structure {subset.indices[index]} (in the {name} set)")
        if name == "valid":
            summary.add(structure)

    return passes.run(f"check of {name}", subset, Summary(), add)


def _survey(name: str, subset: Subset, config: RunConfig, passes: Passes, start: Domain | None = None) -> Survey:
    cutoff = config.model_config().cutoff

    def check(index: int, structure: Structure) -> None:
        with located(f"{config.data.path_of(name)}, structure {subset.indices[index]}"):
            check_neighbours(structure, cutoff)
            check_weights(structure.metadata)

    return Survey(subset, cutoff, check, passes, start, name="training" if name == "train" else name)


def _new_model(config: RunConfig, splits: Splits, passes: Passes) -> tuple[ForceField, Survey]:
    options = config.model_config()
    survey = _survey("train", splits.train, config, passes)
    calibration = calibrate(survey, options.charge_input, options.spin_input, splits.isolated_energies)
    calibration = replace(calibration, reading=splits.reading)
    options = options.fitted(calibration, splits.train)
    model = assemble(options, calibration, str(config.train.dtype), config.seed, config.train.fused)
    # New masters, or no block, suit their own training data. Other blocks may refuse some of it.
    if not (model.is_local or isinstance(model.long_range, Range)):
        _checked_set(model, "train", splits.train, config, passes)
    return model, survey


def _warm_model(path: str, config: RunConfig, splits: Splits, passes: Passes) -> tuple[ForceField, Survey]:
    """It keeps its scales, or it would not begin as the model that was trained."""
    trained = load(path, fused=config.train.fused)
    earlier = trained.calibration
    relative_to = earlier.reading.relative_to
    if sorted(relative_to) != sorted(splits.reading.relative_to):
        raise InputError(f"{path} was trained with relative_to {list(relative_to)}. Give the same here.")
    reading = _warm_reading(trained, config, splits, passes)

    sets = {"train": splits.train} | ({"replay": splits.replay} if splits.replay else {})
    surveys, domain = [], earlier.domain
    for name, subset in sets.items():
        surveys.append(_survey(name, subset, config, passes, start=domain))
        domain = surveys[-1].domain
    model = adapted(trained, config, surveys).to(getattr(torch, str(config.train.dtype)))
    model.calibration = replace(model.calibration, reading=reading)
    set_fused(model, config.train.fused)
    for name, subset in sets.items():
        _checked_set(model, name, subset, config, passes)
    _checked_set(model, "valid", splits.valid, config, passes)
    wish = config.train.refit_energies
    calibration = passes.ranks.on_leader(
        lambda: refitted(model, earlier, surveys[0], splits.valid, has_replay=bool(splits.replay), wish=wish)
    )
    model.calibration = with_isolated_atoms(calibration, surveys[0], splits.isolated_energies)
    return model, surveys[0]


def _require_config_types(config: RunConfig, splits: Splits, passes: Passes) -> None:
    """A mistyped name would weigh nothing, with no sign."""
    named = set(config.data.config_type_weights or ()) - {DEFAULT_TYPE}
    if not named:
        return
    data = Joined(Joined(splits.train, splits.valid), splits.replay or [])
    found = passes.run("config types", data, _ConfigTypes(), _ConfigTypes.add).names
    if named - found:
        raise InputError(
            f"config_type_weights names {', '.join(sorted(named - found))}, but the data has the types "
            f"{', '.join(sorted(found)):.300}."
        )


@dataclass
class _ConfigTypes:
    names: set[str] = field(default_factory=set)

    def add(self, _: int, structure: Structure) -> None:
        self.names.add(config_type(structure))

    def merge(self, other: "_ConfigTypes") -> None:
        self.names |= other.names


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
    if not loss.has_plug_ins and not any(label in predicted and loss.weight_of(label) > 0 for label in present):
        raise InputError(f"The {name} set has no label that the model predicts and whose weight is above zero.")


def _warn_of_idle_weights(model: ForceField, found: Summary, predicted: Collection[str], loss: LossConfig) -> None:
    """Only of those that were changed, since a saved config states them all."""
    usual = LossConfig({})
    has_penalty = isinstance(model.long_range.penalty(), torch.Tensor)
    if not has_penalty and loss.general.gate_penalty not in (0, usual.general.gate_penalty):
        message = "train.gate_penalty has no effect, since this model has no size gate."
        warnings.warn(message, UnusedOptionWarning, stacklevel=1)
    if "closed-shells" in loss.further and "charges" not in predicted:
        message = "The loss closed-shells has no effect, since this model predicts no charges."
        warnings.warn(message, UnusedOptionWarning, stacklevel=1)
    for name in loss.general.idle():
        if getattr(loss.general, name) != getattr(usual.general, name):
            warnings.warn(f"train.{name} has no effect on the {loss.general.loss} loss.", UnusedOptionWarning, 1)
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


def _describe_charges(model: ForceField) -> None:
    config, domain = model.config, model.calibration.domain
    if not config.electrostatics:
        return
    if config.charge_reach < inf:
        logger.info("In a neutral structure, fragments that are over %g Å apart are each neutral.", config.charge_reach)
    else:
        logger.info("Fragments keep their learned charges at any distance.")
    if config.permittivity == 1 and domain is not None and any(kind.endless == 3 for kind in domain.kinds):
        logger.warning(
            "The data has bulk, and model.permittivity is 1. Forces do not depend on it, but Born charges and infrared "
            "intensities need the material's ε∞. Give it now, or multiply those by √ε∞ and ε∞ later."
        )
