"""From options to a model."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from ase.data import chemical_symbols

from backbones import Backbone, OptionError, backbone_class, backbone_options
from backbones.kernels import set_fused
from data_lmdb import InputError
from data_lmdb.neighbours.fragments import longest_link
from data_lmdb.species import is_bead, is_known
from range_e3.long_range import Ewald, LongRange, NeuralP3M, NoLongRange, Range
from range_e3.model.calibration import Calibration
from range_e3.model.config import ModelConfig
from range_e3.model.force_field import ForceField

_LONG_RANGE: dict[str, Callable[[ModelConfig, Backbone, Calibration], LongRange]] = {
    "none": lambda *_: NoLongRange(),
    "range": Range,
    "ewald": Ewald,
    "p3m": NeuralP3M,
}


def build_model(
    elements: Iterable[int], dtype: str = "float32", seed: int = 0, fused: bool = True, **options: Any
) -> ForceField:
    """An untrained model for these atomic numbers. `options` are the fields of `ModelConfig`."""
    numbers = sorted({int(number) for number in elements})
    if not numbers or not all(map(is_known, numbers)):
        raise InputError(f"elements is {numbers}, but must hold atomic numbers from 1 to {len(chemical_symbols) - 1}.")
    calibration = Calibration(elements=numbers, reference_energies=[0.0] * len(numbers))
    return assemble(ModelConfig(**options), calibration, dtype, seed, fused)


def assemble(
    config: ModelConfig, calibration: Calibration, dtype: str, seed: int = 0, fused: bool = True
) -> ForceField:
    """In evaluation mode. A seed gives the same backbone whatever the long-range block."""
    if dtype not in ("float32", "float64"):
        raise InputError(f"dtype is {dtype!r}, but must be 'float32' or 'float64'.")
    charges, spins = calibration.charge_range or [0], calibration.spin_range or [1]
    fitted: dict[str, Any] = {"charge_input": charges[0] != charges[-1], "spin_input": spins[0] != spins[-1]}
    if (domain := calibration.domain) is not None:
        fitted |= {"reach": domain.reach(config.cutoff), "encoding": not domain.endless_fragments}
        fitted["encode_molecules"] = domain.single_molecules and longest_link(calibration.elements) <= config.cutoff
    config = config.completed(**fitted)
    if config.zbl and is_bead(calibration.elements[-1]):
        raise InputError("zbl is the repulsion of nuclei, and beads have none. They get a fitted repulsion instead.")
    known = vars(config) | {
        "elements": len(calibration.elements),
        "conditions": bool(config.charge_input) + bool(config.spin_input),
        "mean_neighbours": calibration.mean_neighbours,
    }
    options = {name: known[name] for name in backbone_options(config.backbone) if name in known}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            backbone = backbone_class(config.backbone)(**options)
        except OptionError as error:
            raise InputError(str(error)) from None
        long_range = _LONG_RANGE[config.long_range](config, backbone, calibration)
    model = ForceField(config, calibration, backbone, long_range).to(getattr(torch, dtype)).eval()
    set_fused(model, fused)
    return model
