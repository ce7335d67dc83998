"""Compiled programs as one autograd function, whose backward pass is itself."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.backends.compiled import Compiled, Shapes
from backbones.kernels.backends.plain import PlainFormula
from backbones.kernels.formula import Formula, output_row
from backbones.kernels.program import Loop
from backbones.kernels.torch_private import backward_will_run
from backbones.kernels.tracing import trace


def wanted_gradients(ctx: Any) -> tuple[bool, ...]:
    """For each input of an autograd function but its first, which is no tensor: whether this pass needs its gradient.

    `needs_input_grad` alone says too much. The pass that gives a training step its forces wants none for the weights.
    """
    differentiable = ctx.needs_input_grad[1:]
    if not torch.is_grad_enabled():
        return differentiable
    places = [place for place, is_differentiable in enumerate(differentiable) if is_differentiable]
    nodes = [node for node, _ in ctx.next_functions if node is not None]  # one for each of those places
    wanted = [False] * len(differentiable)
    for place, node in zip(places, nodes, strict=True):
        wanted[place] = backward_will_run(node)
    return tuple(wanted)


def given_gradients(gradients: Sequence[Tensor | None]) -> tuple[bool, ...]:
    """For each output: whether anything depends on it."""
    return tuple([gradient is not None for gradient in gradients])


def shapes_of(tensors: Sequence[Tensor | None]) -> Shapes:
    """The shape of each tensor, which its gradient has too; None for an absent one."""
    return [None if tensor is None else tensor.shape for tensor in tensors]


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Compiled, Loop, Shapes], *inputs: Tensor | None) -> Any:
        ctx.compiled, ctx.loop, output_shapes = call
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return ctx.compiled.launch(ctx.loop, inputs, output_shapes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        inputs = ctx.saved_tensors
        derivative = ctx.compiled.derivative(wanted_gradients(ctx), given_gradients(gradients))
        if torch.is_grad_enabled():  # the result will be differentiated again
            return None, *_Launch.apply((derivative, ctx.loop, shapes_of(inputs)), *inputs, *gradients)
        return None, *derivative.launch(ctx.loop, (*inputs, *gradients), shapes_of(inputs))


class Fused:
    """A formula that is compiled for one back end, channel count and dtype. It takes and returns tensors by name."""

    def __init__(
        self, back_end: type[Compiled], formula: Formula, channels: int, dtype: torch.dtype, unsorted: str | None
    ) -> None:
        traced = trace(formula)
        self.formula = formula
        plain = PlainFormula(formula, traced, channels)
        unsorted_at = traced.indices.index(unsorted) if unsorted in traced.indices else None
        self.compiled = back_end(traced.program, channels, dtype, type(formula).__name__, plain, unsorted_at)
        self.inputs, self.indices, self.outputs = traced.inputs, traced.indices, traced.outputs
        self.input_lengths = self.compiled.row_lengths[: len(self.inputs)]
        self.output_layouts = [
            (output.indexed, output_row(output.block_shape, channels, output.channelwise))
            for output in self.outputs.values()
        ]

    def __call__(self, operands: Mapping[str, Any], output_rows: int | None) -> dict[str, Tensor]:
        """The outputs. `output_rows` is the length of those that an index picks rows of."""
        inputs = [operands[name] for name in self.inputs]
        indices = [operands[name].contiguous() for name in self.indices]
        rows = indices[0].shape[0] if indices else inputs[0].shape[0]
        self._check(inputs, indices, rows)
        shapes = [(output_rows if indexed else rows, *row) for indexed, row in self.output_layouts]
        results = _Launch.apply((self.compiled, Loop(rows, indices, output_rows), shapes), *inputs)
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
def fuse(back_end: type[Compiled], formula: Formula, channels: int, dtype: torch.dtype, unsorted: str | None) -> Fused:
    """The `Fused` of these arguments, which is built once in a process."""
    return Fused(back_end, formula, channels, dtype, unsorted)
