"""The generated-C back end, as one autograd function whose backward pass is itself."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.compiler import find_compiler, load_library
from backbones.kernels.formula import Formula
from backbones.kernels.generate import generate_c, row_length
from backbones.kernels.program import Program, differentiate
from backbones.kernels.tracing import trace

_OPERATIONS_PER_THREAD = 400_000  # scalar operations; fewer finish before a second thread has woken


class Compiled:
    """A program for one channel count and dtype, and those of its derivatives that were asked for."""

    def __init__(self, program: Program, channels: int, dtype: torch.dtype) -> None:
        compiler = find_compiler()
        assert compiler is not None
        self.program, self.channels, self.dtype = program, channels, dtype
        self.input_slots, self.output_slots = sorted(program.inputs), sorted(program.outputs)
        operands = [program.inputs[k] for k in self.input_slots] + [program.outputs[k] for k in self.output_slots]
        self.row_lengths = [row_length(operand, channels) for operand in operands]
        self.derivatives: dict[tuple[tuple[bool, ...], tuple[bool, ...]], Compiled] = {}
        if program.stores:
            source = generate_c(program, channels, dtype == torch.float32, compiler.vector_bytes)
            self.run = load_library(source, compiler).run

    def derivative(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Compiled:
        if (wanted, given) not in self.derivatives:
            program = differentiate(self.program, wanted, given)
            self.derivatives[wanted, given] = Compiled(program, self.channels, self.dtype)
        return self.derivatives[wanted, given]

    def launch(
        self, rows: int, indices: Sequence[Tensor], shapes: Sequence[Any], inputs: Sequence[Any]
    ) -> tuple[Tensor | None, ...]:
        """One tensor for each of `shapes`; None where the program writes nothing."""
        outputs: list[Any] = [None] * len(shapes)
        if not self.output_slots:
            return tuple(outputs)
        tensors = [inputs[slot].contiguous() for slot in self.input_slots]
        for slot in self.output_slots:
            outputs[slot] = tensors[0].new_empty(shapes[slot])
            tensors.append(outputs[slot])
        work = rows * self.channels * len(self.program.nodes)
        parts = torch.get_num_threads() if work > 2 * _OPERATIONS_PER_THREAD else 1
        call = [rows, max(1, min(parts, rows))]
        call += [tensor.data_ptr() for tensor in tensors]
        call += [tensor.numel() // length for tensor, length in zip(tensors, self.row_lengths, strict=True)]
        call += [index.data_ptr() for index in indices]
        if status := self.run(struct.pack(f"{len(call)}q", *call)):
            raise IndexError("A kernel's index is out of range.") if status == 1 else MemoryError()
        return tuple(outputs)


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
        derivative = compiled.derivative(ctx.needs_input_grad[1:], tuple([g is not None for g in gradients]))
        shapes = [None if tensor is None else tensor.shape for tensor in inputs]
        if torch.is_grad_enabled():
            return None, *_Launch.apply((derivative, rows, indices, shapes), *inputs, *gradients)
        return None, *derivative.launch(rows, indices, shapes, (*inputs, *gradients))


@cache
def _compile(formula: Formula, channels: int, dtype: torch.dtype) -> Compiled:
    return Compiled(trace(formula), channels, dtype)


def run_fused(
    formula: Formula,
    channels: int,
    inputs: Sequence[Tensor],
    shapes: Sequence[Sequence[int]],
    indices: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    dtype = inputs[0].dtype
    compiled = _compile(formula, channels, dtype)
    rows = len(indices[0]) if indices else len(inputs[0])
    # C sees bare pointers, so what torch would have checked is checked here. It checks the indices' values itself.
    found = [prod(shape[1:]) for shape in (*(inputs[slot].shape for slot in compiled.input_slots), *shapes)]
    if found != compiled.row_lengths or any(tensor.dtype != dtype or not tensor.is_cpu for tensor in inputs):
        raise ValueError(f"{formula} needs CPU tensors of one dtype and rows of {compiled.row_lengths}, not {found}.")
    if any(index.dtype != torch.int64 or index.shape != (rows,) or not index.is_cpu for index in indices):
        raise ValueError(f"{formula} needs int64 CPU indices of one length.")
    return _Launch.apply((compiled, rows, [index.contiguous() for index in indices], shapes), *inputs)
