"""The plain torch back end: any device, no compiler, derivatives by autograd."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.formula import SHARED, Function, Rows, clebsch_gordan, output_row


@cache
def _coefficients(left: int, right: int, degree: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(clebsch_gordan(left, right, degree), dtype=dtype, device=device)


class TorchRows(Rows):
    """Blocks are tensors [*shape, rows, channels], so a formula's indexing never touches the last two axes."""

    def __init__(self, operands: Mapping[str, Any], channels: int, output_rows: int | None) -> None:
        self.operands, self.channels, self.output_rows = operands, channels, output_rows
        self.outputs: dict[str, Tensor] = {}

    def read(self, name: str, shape: tuple[int, ...] = (), at: str | None = None, channelwise: bool = True) -> Tensor:
        tensor = self.operands[name]
        if at is not None and at != SHARED:
            tensor = tensor.index_select(0, self.operands[at])
        return tensor.reshape(len(tensor), *shape, self.channels if channelwise else 1).movedim(0, -2)

    def add(self, name: str, block: Tensor, at: str | None = None, channelwise: bool = True) -> None:
        row = output_row(block.shape[:-2], self.channels, channelwise)
        block = block.expand(*block.shape[:-1], self.channels).movedim(-2, 0)
        update = (block if channelwise else block.sum(-1)).reshape(len(block), *row)
        if name not in self.outputs:
            self.outputs[name] = update.new_zeros(len(update) if at is None else self.output_rows or 0, *row)
        output = self.outputs[name]
        self.outputs[name] = output + update if at is None else output.index_add(0, self.operands[at], update)

    def couple(self, left: Tensor, right: Tensor, degree: int) -> Tensor:
        coefficients = _coefficients(len(left) // 2, len(right) // 2, degree, left.dtype, left.device)
        # Right first: harmonics have no channel axis, so this intermediate stays small in a convolution.
        matrix = torch.tensordot(coefficients, right, dims=([1], [0]))
        return (matrix * left[:, None]).sum(0)

    def apply(self, function: Function, block: Tensor) -> Tensor:
        return getattr(torch, function)(block)

    def stack(self, blocks: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.stack(list(blocks), axis)
