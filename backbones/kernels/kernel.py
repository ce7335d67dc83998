"""A formula as a module, which picks its back end."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from backbones.kernels.compiler import find_compiler
from backbones.kernels.formula import Formula
from backbones.kernels.fused import run_fused
from backbones.kernels.plain import TorchRows


class Kernel(nn.Module):
    def __init__(self, formula: Formula, channels: int = 1) -> None:
        super().__init__()
        self.formula, self.channels = formula, channels
        self.fused = True

    def is_fused(self, operand: Tensor) -> bool:
        return (
            self.fused and operand.is_cpu and operand.dtype in (torch.float32, torch.float64) and bool(find_compiler())
        )

    def forward(
        self,
        inputs: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],  # of the outputs
        indices: Sequence[Tensor] = (),  # each [rows]; without any, the first input has the loop's rows
    ) -> Sequence[Tensor]:
        if self.is_fused(inputs[0]):
            return run_fused(self.formula, self.channels, inputs, shapes, indices)
        rows = TorchRows(inputs, shapes, indices, self.channels)
        self.formula(rows)
        return rows.outputs


def set_fused(model: nn.Module, fused: bool) -> None:
    """Choose between generated C (the default, where it can run) and plain torch. Weights are the same for both."""
    for module in model.modules():
        if isinstance(module, Kernel):
            module.fused = fused
