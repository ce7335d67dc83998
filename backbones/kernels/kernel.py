"""A formula as a module, which picks its back end."""

import torch
from torch import Tensor, nn

from backbones.kernels.c_launch import CCompiled
from backbones.kernels.compiler import find_compiler
from backbones.kernels.formula import Formula
from backbones.kernels.fused import Compiled, fuse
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

    def forward(self, output_rows: int | None = None, **operands: Tensor | None) -> dict[str, Tensor]:
        """The outputs by name. An operand that the formula does not read may be None.

        `output_rows` is the length of the outputs that an index picks rows of. The others have the loop's rows.
        """
        first = next(operand for operand in operands.values() if operand is not None and operand.is_floating_point())
        if back_end := self.back_end(first):
            return fuse(back_end, self.formula, self.channels, first.dtype)(operands, output_rows)
        rows = TorchRows(operands, self.channels, output_rows)
        self.formula(rows)
        return rows.outputs


def set_fused(model: nn.Module, fused: bool) -> None:
    """Choose between generated kernels, where they can run, and plain torch. Weights are the same for both."""
    for module in model.modules():
        if isinstance(module, Fusable):
            module.fused = fused
