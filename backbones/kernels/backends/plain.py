"""A formula and its derivatives in plain torch, with the slots of their programs: the oracle of a compiled kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from backbones.kernels.backends.torch import TorchRows
from backbones.kernels.formula import Formula
from backbones.kernels.program import SHARED_ROW, Load, Loop
from backbones.kernels.tracing import SymbolicRows

SAMPLE_RANGE = (0.2, 0.55)  # positive for roots, and three of them make a vector shorter than 1
SAMPLE_TARGETS = 3  # rows that a sample's indices pick from, so that equal ones often follow each other


class Plain(ABC):
    """From a tensor or None in each input slot, to one in each output slot."""

    @abstractmethod
    def __call__(self, loop: Loop, inputs: Sequence[Any]) -> list[Any]:
        """With a graph for autograd."""

    @abstractmethod
    def sample(self, rows: int) -> tuple[Loop, list[Any]]:
        """Random indices and float64 inputs on the CPU, the same at every call."""

    def results(self, loop: Loop, inputs: Sequence[Any]) -> tuple[Tensor | None, ...]:
        """Outside the caller's graph, like a compiled kernel. The hooks hide what it saves from a checkpoint."""
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            outputs = self(loop, _detached(inputs))
        return tuple(_detached(outputs))


class PlainFormula(Plain):
    """`formula` on so many `channels`. `traced` gives each operand its slot."""

    def __init__(self, formula: Formula, traced: SymbolicRows, channels: int) -> None:
        self.formula, self.traced, self.channels = formula, traced, channels

    def __call__(self, loop: Loop, inputs: Sequence[Any]) -> list[Any]:
        names = [*self.traced.inputs, *self.traced.indices]
        rows = TorchRows(dict(zip(names, [*inputs, *loop.indices], strict=True)), self.channels, loop.output_rows)
        self.formula(rows)
        return [rows.outputs[name] for name in self.traced.outputs]

    def sample(self, rows: int) -> tuple[Loop, list[Any]]:
        program, generator = self.traced.program, torch.Generator().manual_seed(0)
        shared = {node.place.slot for node in program.nodes if isinstance(node, Load) and node.place.at == SHARED_ROW}
        inputs = []
        for slot, operand in sorted(program.inputs.items()):
            inputs.append(_random((1 if slot in shared else rows, operand.row_length(self.channels)), generator))
        indices = [torch.randint(SAMPLE_TARGETS, (rows,), generator=generator) for _ in self.traced.indices]
        return Loop(rows, indices, output_rows=rows), inputs


class PlainDerivative(Plain):
    """What `program.differentiate` makes of the program of `function`, but by autograd."""

    def __init__(self, function: Plain, wanted: Sequence[bool], given: Sequence[bool]) -> None:
        self.function, self.wanted, self.given = function, wanted, given

    def __call__(self, loop: Loop, inputs: Sequence[Any]) -> list[Any]:
        values, gradients = list(inputs[: len(self.wanted)]), inputs[len(self.wanted) :]
        slots = [slot for slot, is_wanted in enumerate(self.wanted) if is_wanted]
        for slot in slots:
            values[slot] = values[slot].clone().requires_grad_()  # one tensor may stand in two slots
        variables = [values[slot] for slot in slots]

        outputs = self.function(loop, values)
        used = [slot for slot, is_given in enumerate(self.given) if is_given and outputs[slot].requires_grad]
        found: Sequence[Tensor] = [torch.zeros_like(variable) for variable in variables]
        if used and variables:
            seeds = [gradients[slot] for slot in used]
            ends = [outputs[slot] for slot in used]
            found = torch.autograd.grad(ends, variables, seeds, create_graph=True, materialize_grads=True)
        by_slot = dict(zip(slots, found, strict=True))
        return [by_slot.get(slot) for slot in range(len(self.wanted))]

    def sample(self, rows: int) -> tuple[Loop, list[Any]]:
        loop, inputs = self.function.sample(rows)
        generator = torch.Generator().manual_seed(len(inputs))
        for output, is_given in zip(self.function.results(loop, inputs), self.given, strict=True):
            inputs.append(_random(output.shape, generator) if output is not None and is_given else None)
        return loop, inputs


def _random(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.empty(shape, dtype=torch.float64).uniform_(*SAMPLE_RANGE, generator=generator)


def _detached(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]
