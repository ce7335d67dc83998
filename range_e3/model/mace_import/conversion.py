"""From the arrays of an export to the options and the weights of our MACE."""

from collections import defaultdict
from collections.abc import Sequence
from math import isqrt
from typing import Any

import numpy as np
import torch
from torch import nn

from backbones.activations import SILU_GAIN
from backbones.layers.contraction import Product, SymmetricContraction, product_values
from backbones.layers.coupling import clebsch_gordan
from backbones.layers.gate import SIGMOID_GAIN
from backbones.layers.nonlinear import ElementRadial, NonlinearInteraction
from backbones.linear import ElementLinear, IrrepsLinear, Linear
from range_e3.model.build import assemble
from range_e3.model.calibration import Calibration
from range_e3.model.config import ModelConfig
from range_e3.model.force_field import ForceField
from range_e3.model.mace_import.exports import Arrays

POINTS_PER_PRODUCT = 4  # at which polynomials are compared; 1 would only just determine the change of basis


def converted(arrays: Arrays, facts: dict[str, Any]) -> ForceField:
    """In float64. Our elements ascend, and `order` holds the place of each among mace-torch's."""
    order = np.argsort(facts["elements"])
    calibration = Calibration(
        elements=sorted(facts["elements"]),
        reference_energies=np.array(facts["reference_energies"])[order].tolist(),
        energy_scale=facts["energy_scale"],
        mean_neighbours=facts["mean_neighbours"],
    )
    model = assemble(_architecture(arrays, facts), calibration, "float64", fused=False).requires_grad_(False)

    backbone: Any = model.backbone
    _set(backbone.embedding.weight, arrays["embedding/0"][order, None] * len(order) ** 0.5)
    for number, (layer, readout) in enumerate(zip(backbone.layers, backbone.readouts, strict=True)):
        own = under(arrays, f"layer{number}")
        if isinstance(layer.interaction, NonlinearInteraction):
            _set_nonlinear_interaction(layer.interaction, own, order)
            _set_irreps(layer.skip, under(own, "skip"))
        else:
            _set_interaction(layer.interaction, own)
            _set_skip(layer.skip, under(own, "skip"), order)
        if layer.density is not None:
            _set_perceptron(layer.density.radial, _series(own, "density/{}"))
        _set_contraction(layer.contraction, own, np.array([0]) if layer.shared_products else order)
        _set_irreps(layer.linear, under(own, "mix"))
        _set_perceptron(readout, _series(own, "readout/{}/0"))
    return model


def _architecture(arrays: Arrays, facts: dict[str, Any]) -> ModelConfig:
    """What the facts do not say shows in the number and the shapes of the arrays."""
    last = facts["layers"] - 1
    radial = _series(arrays, "layer0/radial/{}")  # each [inputs, outputs]
    channels = arrays["embedding/0"].shape[1]
    message_channels = [arrays[f"layer{layer}/before/0"].shape[1] for layer in range(last + 1)]
    return ModelConfig(
        facts.get("options"),  # format version 1 has none
        long_range="none",
        channels=channels,
        message_channels=None if set(message_channels) == {channels} else message_channels,
        hidden_degree=len(_series(arrays, "layer0/mix/{}")) - 1,
        edge_degree=len(_series(arrays, "layer0/after/{}")) - 1,
        correlation=len(_series(arrays, "layer0/U/0/{}", start=1)),
        radial_functions=len(radial[0]),
        radial_widths=tuple(map(len, radial[1:])),
        readout_channels=arrays[f"layer{last}/readout/0/0"].shape[1],
        **{name: facts[name] for name in ("cutoff", "layers", "envelope_power", "first_residual")},
    )


def under(arrays: Arrays, folder: str) -> Arrays:
    """The arrays whose names begin with `folder`, under the rest of their names."""
    prefix = f"{folder}/"
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _series(arrays: Arrays, pattern: str, start: int = 0) -> list[np.ndarray]:
    """The arrays whose names are `pattern` with consecutive numbers in it."""
    found = []
    number = start
    while pattern.format(number) in arrays:
        found.append(arrays[pattern.format(number)])
        number += 1
    return found


def _set(weight: torch.Tensor, values: np.ndarray) -> None:
    if weight.shape != values.shape:
        raise RuntimeError(f"a weight has the shape {values.shape} in place of {tuple(weight.shape)}")
    weight.copy_(torch.from_numpy(np.ascontiguousarray(values)))


def _set_irreps(module: IrrepsLinear, by_degree: Arrays) -> None:
    for irrep, linear in zip(module.irreps, module.maps.values(), strict=True):
        assert isinstance(linear, Linear)
        _set(linear.weight, by_degree[str(irrep.l)] / linear.scale)


def _set_skip(skip: ElementLinear, by_degree: Arrays, order: np.ndarray) -> None:
    """mace-torch has a matrix for each element. We stack them into one, [elements × inputs, outputs]."""
    stacked = {degree: np.concatenate(matrices[order]) for degree, matrices in by_degree.items()}
    _set_irreps(skip.linear, stacked)


def _set_perceptron(network: nn.Sequential, matrices: Sequence[np.ndarray]) -> None:
    linears = [module for module in network if isinstance(module, Linear)]
    gain = 1.0  # of our activation before a layer; the first has none
    for linear, matrix in zip(linears, matrices, strict=True):
        _set(linear.weight, matrix / linear.scale / gain)
        gain = SILU_GAIN


def _set_interaction(interaction: Any, arrays: Arrays) -> None:
    *hidden, output = _series(arrays, "radial/{}")
    output = _in_our_paths(output, _series(arrays, "path/{}"), interaction.convolution.paths)
    _set_perceptron(interaction.radial, [*hidden, output])
    _set_irreps(interaction.before, under(arrays, "before"))
    _set_irreps(interaction.after, under(arrays, "after"))


def _set_nonlinear_interaction(interaction: NonlinearInteraction, arrays: Arrays, order: np.ndarray) -> None:
    radial = dict(under(arrays, "radial"))
    last = len(_series(radial, "{}")) - 1
    for name in (f"{last}", f"bias/{last}"):
        radial[name] = _in_our_paths(radial[name], _series(arrays, "path/{}"), interaction.convolution.paths)
    _set_element_radial(interaction.radial, radial, order)
    assert isinstance(interaction.density.radial, ElementRadial)
    _set_element_radial(interaction.density.radial, under(arrays, "density"), order)
    _set(interaction.offset, arrays["divisor/constant"] - interaction.mean_neighbours)
    _set(interaction.slope, arrays["divisor/slope"])
    for name in ("before", "after", "own"):
        _set_irreps(getattr(interaction, name), under(arrays, name))
    output = {
        degree: matrix / (SILU_GAIN if degree == "0" else SIGMOID_GAIN)  # of our gate before it
        for degree, matrix in under(arrays, "output").items()
    }
    _set_irreps(interaction.output, output)


def _set_element_radial(network: ElementRadial, arrays: Arrays, order: np.ndarray) -> None:
    """Our first layer has no bias of its own, so that joins the sender's."""
    _set(network.first.weight, arrays["0"] / network.first.scale)
    _set(network.sender, arrays["sender"][order] + arrays["bias/0"])
    _set(network.receiver, arrays["receiver"][order])
    modules: list[Any] = list(network.rest)  # a norm, a SiLU and an affine map for each further layer
    for number, (norm, affine) in enumerate(zip(modules[::3], modules[2::3], strict=True), start=1):
        _set(norm.weight, arrays[f"norm_weight/{number}"])
        _set(norm.bias, arrays[f"norm_bias/{number}"])
        _set(affine.weight, arrays[f"{number}"] / affine.scale / SILU_GAIN)
        _set(affine.bias, arrays[f"bias/{number}"])


def _in_our_paths(
    radial_output: np.ndarray,  # [..., their paths × channels]
    couplings: Sequence[np.ndarray],  # of their paths, each [2 l_source + 1, 2 l_edge + 1, 2 l_target + 1]
    our_paths: Sequence[Any],
) -> np.ndarray:  # [..., our paths × channels]
    """mace-torch orders its paths by their target, and its e3nn may give a coupling another sign or scale."""
    their_columns = np.split(radial_output, len(couplings), axis=-1)
    their_shapes = [coupling.shape for coupling in couplings]
    columns = []
    for source, edge_degree, target in our_paths:
        ours = clebsch_gordan(source.l, edge_degree, target.l)
        path = their_shapes.index(ours.shape)
        columns.append(their_columns[path] * np.vdot(couplings[path], ours) / np.vdot(ours, ours))
    return np.concatenate(columns, axis=-1)


def _set_contraction(contraction: SymmetricContraction, arrays: Arrays, order: np.ndarray) -> None:
    """Products of one degree and one number of factors span the same polynomials here and in mace-torch."""
    places = defaultdict(list)
    for place, product in enumerate(contraction.products):
        places[product.degree, len(product.factors)].append(place)

    weights = np.zeros(contraction.weight.shape)  # [elements, products, channels]
    for (degree, factors), alike in places.items():
        products = [contraction.products[place] for place in alike]
        change = _change_of_basis(arrays[f"U/{degree}/{factors}"], products)
        weights[:, alike] = change @ arrays[f"contraction/{degree}/{factors}"][order]
    _set(contraction.weight, weights)


def _change_of_basis(U: np.ndarray, products: Sequence[Product]) -> np.ndarray:  # [products, their polynomials]
    """C in Q_k = Σ_p P_p C_pk, for our `products` P and mace-torch's polynomials Q.

    Of an atom's basis A, those are Q_mk(A) = Σ U_ma...bk A_a ... A_b. Their values at random A determine C.
    """
    degree = products[0].degree
    factors = len(products[0].factors)
    U = U.reshape(2 * degree + 1, *U.shape[-1 - factors :])  # mace-torch leaves out the first axis at degree 0
    basis_size = U.shape[1]  # (edge_degree + 1)²
    points = np.random.default_rng(0).normal(size=(basis_size, POINTS_PER_PRODUCT * len(products)))

    theirs = np.einsum("m...ak,an->m...nk", U, points, optimize=True)
    for _ in range(factors - 1):
        theirs = np.einsum("m...ank,an->m...nk", theirs, points)

    by_degree = [points[l**2 : (l + 1) ** 2] for l in range(isqrt(basis_size))]
    ours = np.stack([product_values(product, by_degree).ravel() for product in products], axis=1)
    change, *_ = np.linalg.lstsq(ours, theirs.reshape(len(ours), -1))
    return change
