"""The best model's errors on each set of a run, and the structures on which it does worst."""

import logging
from typing import Any

from data_lmdb import LABELS, Subset
from range_e3.evaluation.errors import Errors
from range_e3.evaluation.run import comparable, merged_over, predictions
from range_e3.model.force_field import ForceField
from range_e3.runs.ranks import Ranks
from range_e3.training.config import RunConfig
from range_e3.training.data.splits import Splits
from range_e3.training.progress.outliers import FAR_ERROR, MOST_LISTED, StructureErrors

logger = logging.getLogger(__name__)

NAMED = 3  # of the worst structures, in a message


def score(model: ForceField, splits: Splits, config: RunConfig, ranks: Ranks) -> dict[str, Any]:
    """The entries "errors" and "worst" of summary.json, each by set."""
    errors, worst = {}, {}
    for name, subset in splits.sets():
        if not subset:
            continue
        mine, structures = Errors(), StructureErrors(subset)
        for indices, batch, outputs in predictions(model, subset, ranks, config.train.workers):
            compared = comparable(model, outputs)
            mine.add(compared, batch)
            structures.add(indices, compared, batch)
        structures.merge_over(ranks)
        errors[name] = merged_over(ranks, mine).metrics()
        worst[name] = {label: _worst(structures, label, subset) for label in structures.labels()}
        if ranks.leads:
            _name_the_worst(f"{name} set ({config.data.path_of(name)})", structures, worst[name])
    return {"errors": errors, "worst": worst}


def _worst(structures: StructureErrors, label: str, subset: Subset) -> list[dict[str, Any]]:
    """Each with its index in the file, counted from 0."""
    errors, places = structures.rms[label], structures.worst(label, MOST_LISTED)
    return [{"structure": int(subset.indices[at]), "rmse": float(errors[at])} for at in places]


def _name_the_worst(place: str, structures: StructureErrors, worst: dict[str, list[dict[str, Any]]]) -> None:
    """Those in the forces always, and those in another label if they are outliers."""
    for label, entries in worst.items():
        unit = LABELS[label].unit + ("/atom" if LABELS[label].extensive else "")
        named = ", ".join(f"structure {entry['structure']} ({entry['rmse']:.3g} {unit})" for entry in entries[:NAMED])
        outliers = int((structures.rms[label] > structures.limit(label)).sum())
        if outliers:
            finding = f"{outliers} off by over {FAR_ERROR:g} times the usual error: mislabelled, or not learned"
            logger.warning("Worst %s in the %s: %s; %s.", label, place, named, finding)
        elif label == "forces":
            logger.info("Worst %s in the %s: %s.", label, place, named)
