"""Generated kernels as one autograd function, whose backward pass is itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.formula import Formula, output_row
from backbones.kernels.program import Program, differentiate, row_length
from backbones.kernels.torch_private import backward_will_run
from backbones.kernels.tracing import trace


class Compiled(ABC):
    """A program for one channel count and dtype, and those of its derivatives that were asked for."""

    def __init__(self, program: Program, channels: int, dtype: torch.dtype) -> None:
        self.program, self.channels, self.dtype = program, channels, dtype
        self.input_slots, self.output_slots = sorted(program.inputs), sorted(program.outputs)
        operands = [program.inputs[k] for k in self.input_slots] + [program.outputs[k] for k in self.output_slots]
        self.row_lengths = [row_length(operand, channels) for operand in operands]
        self.derivatives: dict[tuple[tuple[bool, ...], tuple[bool, ...]], Compiled] = {}
        if program.stores:
            self.build()

    @abstractmethod
    def build(self) -> None: ...

    @abstractmethod
    def run(self, rows: int, inputs: list[Tensor], shapes: Sequence[Any], indices: Sequence[Tensor]) -> list[Tensor]:
        """From the contiguous tensors of `input_slots` to those of `output_slots`."""

    def derivative(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Compiled:
        if (wanted, given) not in self.derivatives:
            program = differentiate(self.program, wanted, given)
            self.derivatives[wanted, given] = type(self)(program, self.channels, self.dtype)
        return self.derivatives[wanted, given]

    def launch(
        self, rows: int, indices: Sequence[Tensor], shapes: Sequence[Any], inputs: Sequence[Any]
    ) -> tuple[Tensor | None, ...]:
        """One tensor for each of `shapes`; None where the program writes nothing."""
        outputs: list[Tensor | None] = [None] * len(shapes)
        if self.output_slots:
            written = self.run(rows, [inputs[slot].contiguous() for slot in self.input_slots], shapes, indices)
            for slot, tensor in zip(self.output_slots, written, strict=True):
                outputs[slot] = tensor
        return tuple(outputs)


def wanted_gradients(ctx: Any) -> tuple[bool, ...]:
    """For each tensor input. The pass that gives a training step its forces wants none for the weights."""
    needs = ctx.needs_input_grad[1:]
    if not torch.is_grad_enabled():
        return needs
    nodes = iter([node for node, _ in ctx.next_functions if node is not None])
    return tuple([needed and backward_will_run(next(nodes)) for needed in needs])


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Compiled, int, Sequence[Tensor], Sequence[Any]], *inputs: Tensor | None) -> Any:
        ctx.call = call
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return call[0].launch(*call[1:], inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        compiled, rows, indices, _ = ctx.call
        inputs = ctx.saved_tensors
        derivative = compiled.derivative(wanted_gradients(ctx), tuple([g is not None for g in gradients]))
        shapes = [None if tensor is None else tensor.shape for tensor in inputs]
        if torch.is_grad_enabled():
            return None, *_Launch.apply((derivative, rows, indices, shapes), *inputs, *gradients)
        return None, *derivative.launch(rows, indices, shapes, (*inputs, *gradients))


class Fused:
    """A compiled formula, called with operands by name."""

    def __init__(self, back_end: type[Compiled], formula: Formula, channels: int, dtype: torch.dtype) -> None:
        traced = trace(formula)
        self.formula, self.compiled = formula, back_end(traced.program, channels, dtype)
        self.inputs, self.indices, self.outputs = traced.inputs, traced.indices, traced.outputs
        self.output_rows = [
            (output.indexed, output_row(output.block_shape, channels, output.channelwise))
            for output in self.outputs.values()
        ]
        self.input_lengths = self.compiled.row_lengths[: len(self.inputs)]

    def __call__(self, operands: Mapping[str, Any], output_rows: int | None) -> dict[str, Tensor]:
        inputs = [operands[name] for name in self.inputs]
        indices = [operands[name].contiguous() for name in self.indices]
        rows = (indices or inputs)[0].shape[0]
        self._check(inputs, indices, rows)
        shapes = [(output_rows if indexed else rows, *row) for indexed, row in self.output_rows]
        results = _Launch.apply((self.compiled, rows, indices, shapes), *inputs)
        return dict(zip(self.outputs, results, strict=True))

    def _check(self, inputs: Sequence[Tensor], indices: Sequence[Tensor], rows: int) -> None:
        """Kernels see bare pointers, so what torch would have checked is checked here. C checks the indices' values."""
        dtype, device = self.compiled.dtype, inputs[0].device
        for name, tensor, length in zip(self.inputs, inputs, self.input_lengths, strict=True):
            if prod(tensor.shape[1:]) != length or tensor.dtype != dtype or tensor.device != device:
                raise ValueError(
                    f"{self.formula} needs {name} as {dtype} on {device} with rows of {length} numbers, but it is "
                    f"{tensor.dtype} on {tensor.device} with the shape {list(tensor.shape)}."
                )
        if any(index.dtype != torch.int64 or index.shape != (rows,) or index.device != device for index in indices):
            raise ValueError(f"{self.formula} needs int64 indices of one length, on the device of its inputs.")


@cache
def fuse(back_end: type[Compiled], formula: Formula, channels: int, dtype: torch.dtype) -> Fused:
    return Fused(back_end, formula, channels, dtype)
