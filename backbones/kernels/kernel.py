"""A formula as a module, which picks its back end."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from backbones.kernels.c_launch import CCompiled
from backbones.kernels.compiler import find_compiler
from backbones.kernels.formula import Formula
from backbones.kernels.fused import Compiled, run_fused
from backbones.kernels.plain import TorchRows
from backbones.kernels.triton_launch import TritonCompiled, wants_triton


class Fusable(nn.Module):
    fused = True


class Kernel(Fusable):
    def __init__(self, formula: Formula, channels: int = 1) -> None:
        super().__init__()
        self.formula, self.channels = formula, channels

    def back_end(self, operand: Tensor) -> type[Compiled] | None:
        """None for plain torch."""
        if not self.fused or operand.dtype not in (torch.float32, torch.float64):
            return None
        return TritonCompiled if wants_triton(operand) else CCompiled if operand.is_cpu and find_compiler() else None

    def forward(
        self,
        inputs: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],  # of the outputs
        indices: Sequence[Tensor] = (),  # each [rows]; without any, the first input has the loop's rows
    ) -> Sequence[Tensor]:
        if back_end := self.back_end(inputs[0]):
            return run_fused(back_end, self.formula, self.channels, inputs, shapes, indices)
        rows = TorchRows(inputs, shapes, indices, self.channels)
        self.formula(rows)
        return rows.outputs


def set_fused(model: nn.Module, fused: bool) -> None:
    """Choose between generated kernels, where they can run, and plain torch. Weights are the same for both."""
    for module in model.modules():
        if isinstance(module, Fusable):
            module.fused = fused
