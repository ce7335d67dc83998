"""The models that a comparison of masters sets side by side."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from range_e3.model.build import build_model
from range_e3.model.config import ModelConfig
from range_e3.studies.grid import Variants
from range_e3.studies.methods import METHODS

KINDS: dict[str, dict[str, Any]] = {
    "local": METHODS["local"],
    "paper": METHODS["range-paper"],
    "invariant": {},
    "invariant-wide": {},  # the control: as many parameters as degree 2
    "degree-1": {"master_degree": 1},
    "degree-2": {"master_degree": 2},
}


def master_variants(recipe: ModelConfig, names: Sequence[str] = tuple(KINDS)) -> Variants:
    invariant = {"long_range": "range", "range_variant": "smooth", "master_degree": 0}
    variants = {name: invariant | KINDS[name] for name in names}
    if "invariant-wide" in variants:
        variants["invariant-wide"]["master_channels"] = _matching_width(asdict(recipe) | invariant)
    return {name: {f"model.{key}": value for key, value in options.items()} for name, options in variants.items()}


def _matching_width(options: dict[str, Any]) -> int:
    """The fewest master channels that give invariant masters at least the parameters of degree-2 masters."""

    def parameters(**changes: Any) -> int:
        return sum(weight.numel() for weight in build_model([1], **options | changes).long_range.parameters())

    widths = range(options["master_channels"], 4097, options["heads"])
    target, last = parameters(master_degree=2), len(widths) - 1
    return widths[bisect_left(widths, target, hi=last, key=lambda width: parameters(master_channels=width))]
