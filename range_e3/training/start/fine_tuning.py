"""Adapt a trained model to new data before its first step: elements, charge and spin, and masters."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from data_lmdb import InputError, Structure, collate, sizes_of
from data_lmdb.species import number_of, symbol_of
from range_e3.model.composition import TOLERANCE
from range_e3.model.config import ModelConfig
from range_e3.model.force_field import ForceField
from range_e3.model.warm_start import continue_from
from range_e3.model.widening import widened
from range_e3.training.config import RunConfig
from range_e3.training.data.screening import evenly_spaced
from range_e3.training.data.survey import Survey

logger = logging.getLogger(__name__)

PROBED = 15  # structures, for the size of the force errors


def adapted(trained: ForceField, config: RunConfig, surveys: Sequence[Survey]) -> ForceField:
    """With the elements, the inputs and the block that the run needs. It predicts the forces that `trained` does.

    `surveys` are those of the training set and then of any replayed one. The last has the domain of all.
    """
    summaries, earlier = [survey.summary for survey in surveys], trained.calibration
    elements = set(map(number_of, summaries[0].elements))
    spans: dict[str, Any] = {}
    inputs = []
    for state in ("charge", "spin"):
        before = getattr(earlier, f"{state}_range")
        ends = [end for summary in summaries for end in getattr(summary, f"{state}_range")]
        span = _span([*ends, *(before or ())])
        is_wider = span[1] - span[0] > (before[1] - before[0] if before else 0) + TOLERANCE
        wish = config.model.get(f"{state}_input")
        if wish or (wish is None and is_wider):
            inputs.append(f"{state}_input")
        spans[f"{state}_range"] = span

    model = widened(trained, elements, inputs)
    added = [symbol_of(number) for number in sorted(elements - set(earlier.elements))]
    added += [name for name in inputs if not getattr(trained.config, name)]
    if added:
        logger.info("New to this model: %s.", ", ".join(added))

    model.calibration = replace(model.calibration, **spans)
    training = surveys[0].data
    if model.is_local:  # only the size gate uses the range, and it is new
        model.calibration = replace(model.calibration, atom_range=_span(sizes_of(training).tolist()))
    options = ModelConfig(config.model, charge_input=model.config.charge_input, spin_input=model.config.spin_input)
    model = continue_from(model, options, config.seed, training, surveys[-1].domain)
    if config.train.freeze_backbone and model.is_local and model.electrostatics is None:
        raise InputError("With freeze_backbone and no long-range block, nothing is left to train.")
    if config.train.freeze_backbone and added:
        raise InputError(f"With freeze_backbone, the backbone could not learn {', '.join(added)}. Leave it out.")
    return model


def relative_error(model: ForceField, data: Sequence[Structure]) -> float:
    """The median force error of a few structures, in units of the energy scale; 1 if they have no forces."""
    errors = []
    for structure in evenly_spaced(data, PROBED):
        if structure.weight_of("forces") > 0:
            batch = collate([structure])
            errors.append((model(batch).forces - batch.labels["forces"]).square().mean().sqrt().item())
    return float(np.median(errors)) / model.calibration.energy_scale if errors else 1.0


def _span(values: Sequence[float]) -> tuple:
    return min(values), max(values)
