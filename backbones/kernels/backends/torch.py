"""Formulas on torch tensors: any device, no compiler, and derivatives by autograd."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backbones.kernels.formula import SHARED, Rows, output_row
from backbones.kernels.operations import function_named


class TorchRows(Rows):
    """Blocks are tensors [*shape, rows, channels], so a formula's indexing never touches the last two axes.

    The arguments are those of a `Kernel` and of its call. After the formula has run, `outputs` holds its results.
    """

    def __init__(self, operands: Mapping[str, Any], channels: int, output_rows: int | None) -> None:
        self.operands, self.channels, self.output_rows = operands, channels, output_rows
        self.outputs: dict[str, Tensor] = {}

    def read(self, name: str, shape: tuple[int, ...] = (), at: str | None = None, channelwise: bool = True) -> Tensor:
        tensor = self.operands[name]
        if at is not None and at != SHARED:
            tensor = tensor.index_select(0, self.operands[at])
        channels = self.channels if channelwise else 1
        return tensor.reshape(len(tensor), *shape, channels).movedim(0, -2)

    def add(self, name: str, block: Tensor, at: str | None = None, channelwise: bool = True) -> None:
        row = output_row(block.shape[:-2], self.channels, channelwise)
        update = block.expand(*block.shape[:-1], self.channels).movedim(-2, 0)  # [rows, *shape, channels]
        if not channelwise:
            update = update.sum(-1)
        update = update.reshape(len(update), *row)
        if name not in self.outputs:
            rows = len(update) if at is None else self.output_rows
            self.outputs[name] = update.new_zeros(rows or 0, *row)
        output = self.outputs[name]
        self.outputs[name] = output + update if at is None else output.index_add(0, self.operands[at], update)

    def bilinear(self, coefficients: np.ndarray, left: Tensor, right: Tensor) -> Tensor:
        flat = _on_device(coefficients.astype(np.float64).tobytes(), left.dtype, left.device)
        # Right first: where it has no channel axis, this intermediate stays small.
        matrix = torch.tensordot(flat.view(coefficients.shape), right, dims=([1], [0]))
        return (matrix * left[:, None]).sum(0)

    def apply(self, function: str, block: Tensor) -> Tensor:
        torch_form = function_named(function).value.torch
        assert torch_form is not None
        return torch_form(block)

    def stack(self, blocks: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.stack(list(blocks), axis)


@cache
def _on_device(doubles: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copied once, since the host waits for each copy to a GPU."""
    with torch.inference_mode(False):  # autograd must be able to save it, whoever asked first
        return torch.tensor(np.frombuffer(doubles), dtype=dtype, device=device)
