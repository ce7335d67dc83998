"""Linear maps in e3nn's convention: weights of unit variance, divided by the root of the fan-in when used.

One learning rate then suits every width.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from e3nn.o3 import Irrep
from torch import Tensor, nn

from backbones.activations import Silu
from backbones.base import Features
from backbones.kernels.kernel import Fusable
from backbones.kernels.matmul import matmul_each


class Linear(Fusable):
    """No bias, so it is equivariant on the channels of any irrep."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0, start: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(start * torch.randn(inputs, outputs))
        self.scale = gain / inputs**0.5

    def forward(self, values: Tensor) -> Tensor:  # [..., inputs] → [..., outputs]
        return matmul_each([values], [self.weight], [self.scale], self.fused)[0]


def apply_linears(linears: Sequence[Any], values: Sequence[Tensor]) -> Sequence[Any]:
    """Each `Linear` on its own values, in one call. None in place of a `Linear` gives None."""
    present = [linear for linear in linears if linear is not None]
    inputs = [value for linear, value in zip(linears, values, strict=True) if linear is not None]
    weights, scales = [linear.weight for linear in present], [linear.scale for linear in present]
    results = iter(matmul_each(inputs, weights, scales, all(linear.fused for linear in present)))
    return [None if linear is None else next(results) for linear in linears]


class Affine(Linear):
    """With a bias, so for scalars only."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0, start: float = 1.0) -> None:
        super().__init__(inputs, outputs, gain, start)
        self.bias = nn.Parameter(0.1 * start * torch.randn(outputs))
        self.gain = gain

    def forward(self, values: Tensor) -> Tensor:  # [rows, inputs] → [rows, outputs]
        return super().forward(values).add_(self.bias, alpha=self.gain)


class HeadLinear(nn.Module):
    """One square matrix for each head."""

    def __init__(self, heads: int, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(heads, channels // heads, channels // heads))
        self.scale = (channels // heads) ** -0.5

    def forward(self, values: Tensor) -> Tensor:  # [..., channels]
        by_head = values.reshape(-1, *self.weight.shape[:2]).transpose(0, 1)
        return torch.bmm(by_head, self.weight * self.scale).transpose(0, 1).reshape(values.shape)


class IrrepsLinear(nn.Module):
    """Mixes channels within each irrep that both sides have."""

    def __init__(
        self, inputs: Mapping[Irrep, int], outputs: Mapping[Irrep, int], gain: float = 1.0, start: float = 1.0
    ) -> None:
        super().__init__()
        self.irreps = [irrep for irrep in outputs if irrep in inputs]
        self.maps = nn.ModuleDict(
            {str(irrep): Linear(inputs[irrep], outputs[irrep], gain, start) for irrep in self.irreps}
        )

    def forward(self, features: Features) -> Features:
        results = apply_linears(list(self.maps.values()), [features[irrep] for irrep in self.irreps])
        return dict(zip(self.irreps, results, strict=True))


class Elements(NamedTuple):
    """The atoms' elements. A model of many leaves out those that are absent."""

    one_hot: Tensor  # [atoms, kept elements]
    kept: Tensor | None  # [kept elements] their positions in the model's list; None for all
    listed: int  # elements in that list

    def pick(self, weights: Tensor) -> Tensor:  # [elements × rows, columns] → [kept elements × rows, columns]
        return weights if self.kept is None else weights.unflatten(0, (self.listed, -1))[self.kept].flatten(0, 1)


class ElementLinear(nn.Module):
    """Like `IrrepsLinear`, with one matrix for each element: the tensor product with a one-hot vector."""

    def __init__(self, elements: int, inputs: Mapping[Irrep, int], outputs: Mapping[Irrep, int]) -> None:
        super().__init__()
        self.linear = IrrepsLinear({irrep: elements * channels for irrep, channels in inputs.items()}, outputs)

    def forward(self, features: Features, elements: Elements) -> Features:
        mask, irreps = elements.one_hot[:, None, :, None], self.linear.irreps
        linears: list[Any] = list(self.linear.maps.values())
        spread = [(features[irrep].unsqueeze(2) * mask).flatten(2) for irrep in irreps]
        weights, scales = [elements.pick(linear.weight) for linear in linears], [linear.scale for linear in linears]
        return dict(
            zip(irreps, matmul_each(spread, weights, scales, all(linear.fused for linear in linears)), strict=True)
        )


def perceptron(widths: Sequence[int]) -> nn.Sequential:
    """Without biases it maps zero to zero, so a radial network vanishes at the cutoff with its input."""
    layers: list[nn.Module] = [Linear(widths[0], widths[1])]
    for inputs, outputs in zip(widths[1:], widths[2:], strict=False):
        layers += [Silu(inputs), Linear(inputs, outputs)]
    return nn.Sequential(*layers)


def two_layers(inputs: int, hidden: int, outputs: int, gain: float = 1.0) -> nn.Sequential:
    """With biases, and SiLU between."""
    return nn.Sequential(Affine(inputs, hidden), Silu(hidden), Affine(hidden, outputs, gain))


def add_features(features: Features, update: Features) -> Features:
    return {irrep: value + update[irrep] if irrep in update else value for irrep, value in features.items()}
