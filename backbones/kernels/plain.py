"""The plain torch back end: any device, no compiler, derivatives by autograd."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from backbones.kernels.formula import SHARED, Function, Rows, clebsch_gordan


@cache
def _coefficients(left: int, right: int, degree: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(clebsch_gordan(left, right, degree), dtype=dtype, device=device)


class TorchRows(Rows):
    """Blocks are tensors [*shape, rows, channels], so a formula's indexing never touches the last two axes."""

    def __init__(
        self, inputs: Sequence[Tensor], shapes: Sequence[Sequence[int]], indices: Sequence[Tensor], channels: int
    ) -> None:
        self.inputs, self.indices, self.channels = inputs, indices, channels
        self.outputs = [inputs[0].new_zeros(shape) for shape in shapes]

    def read(self, slot: int, shape: tuple[int, ...], at: int | None = None, channelwise: bool = True) -> Tensor:
        tensor = self.inputs[slot]
        if at is not None and at != SHARED:
            tensor = tensor.index_select(0, self.indices[at])
        return tensor.reshape(len(tensor), *shape, self.channels if channelwise else 1).movedim(0, -2)

    def add(self, slot: int, block: Tensor, at: int | None = None, channelwise: bool = True) -> None:
        output = self.outputs[slot]
        block = block.expand(*block.shape[:-1], self.channels).movedim(-2, 0)
        update = (block if channelwise else block.sum(-1)).reshape(len(block), *output.shape[1:])
        self.outputs[slot] = output + update if at is None else output.index_add(0, self.indices[at], update)

    def couple(self, left: Tensor, right: Tensor, degree: int) -> Tensor:
        coefficients = _coefficients(len(left) // 2, len(right) // 2, degree, left.dtype, left.device)
        # Right first: harmonics have no channel axis, so this intermediate stays small in a convolution.
        matrix = torch.tensordot(coefficients, right, dims=([1], [0]))
        return (matrix * left[:, None]).sum(0)

    def apply(self, function: Function, block: Tensor) -> Tensor:
        return getattr(torch, function)(block)

    def stack(self, blocks: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.stack(list(blocks), axis)
