"""Run a program as a Triton kernel."""

import linecache
import os
from contextlib import nullcontext
from hashlib import sha256
from importlib.util import find_spec
from math import ceil
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.backends.compiled import Compiled, Loop, Shapes
from backbones.kernels.backends.triton.source import WARPS, TritonEmitter, accumulated_slots, tile_shape
from backbones.kernels.tape import refuse_recording


def wants_triton(operand: Tensor) -> bool:
    """Only on request, until the kernels have passed their tests on a GPU. Triton's interpreter runs them on a CPU."""
    if os.environ.get("RANGE_E3_TRITON") != "1":
        return False
    if not operand.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        return False
    if find_spec("triton") is None:
        raise RuntimeError("RANGE_E3_TRITON is set, but Triton is not installed. Install it, or unset that variable.")
    return True


class TritonCompiled(Compiled):
    """A program as a Triton kernel, which Triton compiles at its first launch and keeps."""

    comment = "#"

    def generate(self) -> str:
        return TritonEmitter(self.program, self.channels, self.dtype == torch.float32).source()

    def build(self, source: str) -> None:
        # Triton reads a kernel's source through `inspect`, which finds it in the line cache.
        name = f"<range-e3 kernel {sha256(source.encode()).hexdigest()[:16]}>"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        namespace: dict[str, Any] = {"__name__": __name__}
        exec(compile(source, name, "exec"), namespace)
        self.kernel = namespace["kernel"]
        self.accumulated = accumulated_slots(self.program, self.channels)
        self.used_indices = self.program.used_indices()

    def run(self, loop: Loop, inputs: list[Tensor], output_shapes: Shapes) -> list[Tensor]:
        first, outputs = inputs[0], []
        for slot in self.output_slots:
            allocate = first.new_zeros if slot in self.accumulated else first.new_empty
            outputs.append(allocate(output_shapes[slot]))
        if loop.rows == 0:
            return outputs
        refuse_recording("Triton's launches are not seen")
        tile_rows, lanes = tile_shape(self.channels)
        grid = ceil(loop.rows / tile_rows), ceil(self.channels / lanes)
        indices = [loop.indices[at] for at in self.used_indices]
        with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
            self.kernel[grid](loop.rows, *inputs, *outputs, *indices, num_warps=WARPS)
        return outputs
