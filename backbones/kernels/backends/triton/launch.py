"""Run a program as Triton kernels, once they have given plain torch's results on a small input."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from backbones.kernels.backends.compiled import Compiled, Shapes
from backbones.kernels.backends.triton import runtime
from backbones.kernels.backends.triton.passes import WARPS, Pass, Tiling, accumulated_slots, plan_passes
from backbones.kernels.backends.triton.runtime import TritonFailure, TritonFunction
from backbones.kernels.backends.triton.source import TritonEmitter
from backbones.kernels.program import Loop
from backbones.kernels.torch_private import zero_each

REGISTERS = 255  # all that a thread can have
SAMPLE_RUN_LENGTH = 2
TOLERANCE = {
    torch.float32: 1e-3,
    torch.float64: 1e-9,
}  # of an output's largest value
SMALLEST_SCALE = 0.01  # in place of that value, where terms cancel

_orders = WeakIdKeyDictionary()  # by index tensor, so that all layers and derivatives share one sort


class TritonCompiled(Compiled):
    """A program as one Triton kernel for each of its passes. Triton compiles them at first use, and keeps them."""

    comment = "#"

    def generate(self) -> str:
        self.tiling = Tiling.of(self.channels)
        self.accumulated = accumulated_slots(self.program, self.tiling)
        self.passes = plan_passes(self.program, self.unsorted)
        single = self.dtype == torch.float32
        emitters = [TritonEmitter(part, self.channels, single, self.accumulated) for part in self.passes]
        self.functions = [TritonFunction(emitter.source(self.title), REGISTERS) for emitter in emitters]
        return "\n".join(function.source for function in self.functions)

    def build(self, source: str) -> None:
        self.used_indices = [part.program.used_indices() for part in self.passes]
        self.checked_on = {torch.device("meta")}  # which has no values to check

    def launch(self, loop: Loop, inputs: Sequence[Any], output_shapes: Shapes) -> tuple[Tensor | None, ...]:
        if self.output_slots:
            self._check_once(inputs[self.input_slots[0]].device)
        if runtime.failures:  # also amid a backward pass, whose forward pass was Triton's
            return self.plain.results(loop, inputs)
        return super().launch(loop, inputs, output_shapes)

    def run(self, loop: Loop, inputs: list[Tensor], output_shapes: Shapes, run_length: int = 0) -> list[Tensor]:
        """A `run_length` replaces the one that suits the number of rows."""
        outputs = {slot: inputs[0].new_empty(output_shapes[slot]) for slot in self.output_slots}
        if self.accumulated:
            zero_each([outputs[slot] for slot in self.accumulated])
        if loop.rows == 0:
            return list(outputs.values())
        run_length = run_length or self.tiling.run_length(loop.rows)
        for part, function, used in zip(self.passes, self.functions, self.used_indices, strict=True):
            length = run_length if part.kept else 1
            indices = [loop.indices[at] for at in used]
            tensors = [*inputs, *outputs.values(), *indices, *_order_of(part, loop)]
            function.launch(self.tiling.grid(loop.rows, length), [loop.rows, length, *tensors], WARPS)
        return list(outputs.values())

    def _check_once(self, device: torch.device) -> None:
        if device in self.checked_on or runtime.failures:
            return
        # A new thread has none of the caller's modes, such as no_grad or the hooks of a checkpoint.
        with ThreadPoolExecutor(1) as thread:
            try:
                thread.submit(self._check, device).result()
            except TritonFailure as failure:
                runtime.give_up(str(failure))
        self.checked_on.add(device)

    def _check(self, device: torch.device) -> None:
        """Against the formula in float64 on the CPU, with derivatives by autograd."""
        rows = SAMPLE_RUN_LENGTH * self.tiling.strands + 3  # a second instance, which ends amid a run
        loop, inputs = self.plain.sample(rows)
        expected = self.plain.results(loop, inputs)
        shapes = [None if tensor is None else tensor.shape for tensor in expected]
        moved_loop = loop._replace(indices=[index.to(device) for index in loop.indices])
        moved_inputs = [inputs[slot].to(device, self.dtype) for slot in self.input_slots]
        found = self.run(moved_loop, moved_inputs, shapes, SAMPLE_RUN_LENGTH)
        for slot, tensor in zip(self.output_slots, found, strict=True):
            if not _agree(tensor, expected[slot]):
                name = self.program.outputs[slot].name
                raise TritonFailure(f"{name} of the kernel {self.title!r} differed from plain torch's")


def _order_of(part: Pass, loop: Loop) -> list[Tensor]:
    """The rows in the order of the pass's index, if it has one. Any order gives the same sums, even an outdated one."""
    if part.sorted_by is None:
        return []
    index = loop.indices[part.sorted_by]
    if index not in _orders:
        _orders[index] = index.int().argsort()  # a radix sort takes half as long on 32 bits
    return [_orders[index]]


def _agree(found: Tensor, expected: Any) -> bool:
    """Wherever the formula is defined on the sample."""
    defined = expected.isfinite()
    scale = expected.where(defined, 0).abs().max() + SMALLEST_SCALE
    is_near = (found.cpu() - expected).abs() <= TOLERANCE[found.dtype] * scale
    return bool(is_near[defined].all())
