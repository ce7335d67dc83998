"""Linear maps in e3nn's convention: weights of unit variance, divided by the root of the fan-in when used.

One learning rate then suits every width.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from e3nn.o3 import Irrep
from torch import Tensor, nn

from backbones.base import Features
from backbones.kernels.activations import Silu


class Linear(nn.Module):
    """No bias, so it is equivariant on the channels of any irrep."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0, start: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(start * torch.randn(inputs, outputs))
        self.scale = gain / inputs**0.5

    def forward(self, values: Tensor) -> Tensor:  # [..., inputs] → [..., outputs]
        return values @ (self.weight * self.scale)


class Affine(Linear):
    """With a bias, so for scalars only."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0, start: float = 1.0) -> None:
        super().__init__(inputs, outputs, gain, start)
        self.bias = nn.Parameter(0.1 * start * torch.randn(outputs))
        self.gain = gain

    def forward(self, values: Tensor) -> Tensor:  # [rows, inputs] → [rows, outputs]
        return torch.addmm(self.bias, values, self.weight * self.scale, beta=self.gain)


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
        return {irrep: linear(features[irrep]) for irrep, linear in zip(self.irreps, self.maps.values(), strict=True)}


class Elements(NamedTuple):
    """The atoms' elements. A model of many leaves out those that are absent."""

    one_hot: Tensor  # [atoms, kept elements]
    kept: Tensor | None  # [kept elements] their positions in the model's list; None for all

    def pick(self, weights: Tensor) -> Tensor:  # [elements, ...] → [kept elements, ...]
        return weights if self.kept is None else weights.index_select(0, self.kept)


class ElementLinear(nn.Module):
    """Like `IrrepsLinear`, with one matrix for each element: the tensor product with a one-hot vector."""

    def __init__(self, elements: int, inputs: Mapping[Irrep, int], outputs: Mapping[Irrep, int]) -> None:
        super().__init__()
        self.linear = IrrepsLinear({irrep: elements * channels for irrep, channels in inputs.items()}, outputs)
        self.elements = elements

    def forward(self, features: Features, elements: Elements) -> Features:
        results, mask = {}, elements.one_hot[:, None, :, None]
        for irrep, linear in zip(self.linear.irreps, self.linear.maps.values(), strict=True):
            assert isinstance(linear, Linear)
            weight = elements.pick(linear.weight.unflatten(0, (self.elements, -1))).flatten(0, 1)
            results[irrep] = (features[irrep].unsqueeze(2) * (mask * linear.scale)).flatten(2) @ weight
        return results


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
