"""A trained mace-torch model, from the arrays that scripts/export_mace.py wrote."""

import json
from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import nn

from backbones.activations import SILU_GAIN
from backbones.kernels.formula import clebsch_gordan
from backbones.layers.contraction import SymmetricContraction, product_values
from backbones.linear import ElementLinear, IrrepsLinear, Linear
from data_lmdb import InputError, Structure, collate
from range_e3.model.build import assemble
from range_e3.model.calibration import Calibration
from range_e3.model.config import ModelConfig
from range_e3.model.force_field import ForceField

FORMAT_VERSION = 1
# Against mace-torch's own results on the exported probe. A float32 model has its Bessel frequencies rounded.
TOLERANCE = {"float64": 1e-6, "float32": 2e-5}
Arrays = Mapping[str, np.ndarray]


def import_mace(path: str | Path, dtype: str | None = None) -> tuple[ForceField, float]:
    """The model, by default in the dtype that it had, and the relative error of its forces on the probe."""
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        facts = json.loads(str(arrays["facts"]))
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is not an exported MACE. Run scripts/export_mace.py on the .model file.") from None
    if facts["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was exported for a newer range-e3. Upgrade to import it.")
    try:
        model = _converted(arrays, facts)
    except (LookupError, RuntimeError, StopIteration, ValueError) as error:
        raise InputError(f"{path} does not have the standard MACE architecture ({error!r:.200}).") from None

    probe = Structure(numbers=arrays["probe/numbers"], positions=arrays["probe/positions"])
    energy, forces, _ = model(collate([probe]))
    size = np.linalg.norm(arrays["probe/forces"])
    error_in_forces = float(np.linalg.norm(forces.numpy() - arrays["probe/forces"]) / size)
    worst = max(error_in_forces, abs(energy.item() - arrays["probe/energy"]) / (size + 1e-6 * abs(energy.item())))
    if not worst < TOLERANCE[facts["dtype"]]:
        raise InputError(
            f"The import of {path} differs from mace-torch by {worst:.1g} of its forces, so that model has a part "
            "that the standard architecture lacks, such as trained Bessel frequencies."
        )
    result = assemble(model.config, model.calibration, dtype or facts["dtype"])
    result.load_state_dict(model.state_dict())
    return result, error_in_forces


def _converted(arrays: Arrays, facts: dict[str, Any]) -> ForceField:
    last, order = facts["layers"] - 1, np.argsort(facts["elements"])
    radial = _series(arrays, "layer0/radial")
    config = ModelConfig(
        long_range="none",
        channels=arrays["embedding/0"].shape[1],
        hidden_degree=len(_series(arrays, "layer0/mix")) - 1,
        edge_degree=len(_series(arrays, "layer0/after")) - 1,
        correlation=len(_series(arrays, "layer0/U/0", start=1)),
        radial_functions=len(radial[0]),
        radial_widths=tuple(map(len, radial[1:])),
        readout_channels=arrays[f"layer{last}/readout/0/0"].shape[1],
        **{name: facts[name] for name in ("cutoff", "layers", "envelope_power", "first_residual")},
    )
    calibration = Calibration(
        elements=sorted(facts["elements"]),
        reference_energies=np.array(facts["reference_energies"])[order].tolist(),
        energy_scale=facts["energy_scale"],
        mean_neighbours=facts["mean_neighbours"],
    )
    model = assemble(config, calibration, "float64", fused=False).requires_grad_(False)
    backbone: Any = model.backbone
    _set(backbone.embedding.weight, arrays["embedding/0"][order, None] * len(order) ** 0.5)
    for number, (layer, readout) in enumerate(zip(backbone.layers, backbone.readouts, strict=True)):
        own = {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(f"layer{number}/")}
        _set_interaction(layer.interaction, own)
        _set_contraction(layer.contraction, own, order)
        _set_irreps(layer.linear, own, "mix")
        skip: ElementLinear = layer.skip
        _set_irreps(skip.linear, {name: np.concatenate(own[name][order]) for name in own if "skip" in name}, "skip")
        _set_perceptron(readout, [own[f"readout/{n}/0"] for n in range(1 + (number == last))])
    return model


def _series(arrays: Arrays, prefix: str, start: int = 0) -> list[np.ndarray]:
    return [arrays[name] for name in takewhile(arrays.__contains__, (f"{prefix}/{n}" for n in count(start)))]


def _set(weight: torch.Tensor, values: np.ndarray) -> None:
    if weight.shape != values.shape:
        raise RuntimeError(f"a weight has the shape {values.shape} in place of {tuple(weight.shape)}")
    weight.copy_(torch.from_numpy(np.ascontiguousarray(values)))


def _set_irreps(module: IrrepsLinear, arrays: Arrays, name: str) -> None:
    for irrep, linear in zip(module.irreps, module.maps.values(), strict=True):
        assert isinstance(linear, Linear)
        _set(linear.weight, arrays[f"{name}/{irrep.l}"] / linear.scale)


def _set_perceptron(network: nn.Sequential, matrices: list[np.ndarray]) -> None:
    linears = [module for module in network if isinstance(module, Linear)]
    for number, (linear, matrix) in enumerate(zip(linears, matrices, strict=True)):
        _set(linear.weight, matrix / linear.scale / (SILU_GAIN if number else 1))


def _set_interaction(interaction: Any, arrays: Arrays) -> None:
    """mace-torch orders its paths by their target, and its e3nn may give a coupling another sign."""
    couplings, (*hidden, output) = _series(arrays, "path"), _series(arrays, "radial")
    degrees = [tuple(size // 2 for size in coupling.shape) for coupling in couplings]
    columns = np.split(output, len(couplings), axis=1)
    ours = [(source.l, l, target.l) for source, l, target in interaction.convolution.paths]
    reordered = []
    for path in ours:
        number, own = next(n for n, theirs in enumerate(degrees) if theirs == path), clebsch_gordan(*path)
        reordered.append(columns[number] * np.vdot(couplings[number], own) / np.vdot(own, own))
    _set_perceptron(interaction.radial, [*hidden, np.concatenate(reordered, axis=1)])
    _set_irreps(interaction.before, arrays, "before")
    _set_irreps(interaction.after, arrays, "after")


def _set_contraction(contraction: SymmetricContraction, arrays: Arrays, order: np.ndarray) -> None:
    """Each of mace-torch's polynomials is a sum of our independent ones, which their values at random points give."""
    weights = np.zeros(contraction.weight.shape)
    for degree, factors in {(product.degree, len(product.factors)) for product in contraction.products}:
        numbers = [n for n, p in enumerate(contraction.products) if (p.degree, len(p.factors)) == (degree, factors)]
        U = arrays[f"U/{degree}/{factors}"]
        U = U.reshape(2 * degree + 1, *U.shape[-1 - factors :])  # [component, basis, ..., polynomial]
        points = np.random.default_rng(0).normal(size=(U.shape[1], 4 * len(numbers)))
        theirs = np.einsum("m...ak,an->m...nk", U, points, optimize=True)
        for _ in range(factors - 1):
            theirs = np.einsum("m...ank,an->m...nk", theirs, points)
        basis = np.split(points, np.arange(1, round(len(points) ** 0.5)) ** 2)
        ours = np.stack([product_values(contraction.products[n], basis).ravel() for n in numbers], axis=1)
        change = np.linalg.lstsq(ours, theirs.reshape(len(ours), -1))[0]
        weights[:, numbers] = change @ arrays[f"contraction/{degree}/{factors}"][order]
    _set(contraction.weight, weights)
