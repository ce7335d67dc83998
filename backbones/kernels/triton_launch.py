"""The Triton back end. Its sums are atomic, so their rounding varies from call to call."""

import linecache
import os
from collections.abc import Sequence
from contextlib import nullcontext
from hashlib import sha256
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.fused import Compiled
from backbones.kernels.tape import refuse_recording
from backbones.kernels.triton_source import accumulated_slots, generate_triton, tile_shape


def wants_triton(operand: Tensor) -> bool:
    """Only on request, until the kernels have passed their tests on a GPU. Triton's interpreter runs them on a CPU."""
    if os.environ.get("RANGE_E3_TRITON") != "1" or not (operand.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        return False
    if find_spec("triton") is None:
        raise RuntimeError("RANGE_E3_TRITON is set, but Triton is not installed. Install it, or unset that variable.")
    return True


def load_kernel(source: str) -> Any:
    """Triton reads a kernel's source through `inspect`, which finds it in the line cache. It keeps what it compiles."""
    name = f"<range-e3 kernel {sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, name, "exec"), namespace)
    return namespace["kernel"]


class TritonCompiled(Compiled):
    def build(self) -> None:
        self.kernel = load_kernel(generate_triton(self.program, self.channels, self.dtype == torch.float32))
        self.accumulated, self.used = accumulated_slots(self.program, self.channels), self.program.used_indices()

    def run(self, rows: int, inputs: list[Tensor], shapes: Sequence[Any], indices: Sequence[Tensor]) -> list[Tensor]:
        first, (tile_rows, lanes) = inputs[0], tile_shape(self.channels)
        outputs = [
            (first.new_zeros if slot in self.accumulated else first.new_empty)(shapes[slot])
            for slot in self.output_slots
        ]
        if rows:
            with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
                grid = (-(-rows // tile_rows), -(-self.channels // lanes))
                refuse_recording("Triton's launches are not seen")
                self.kernel[grid](rows, *inputs, *outputs, *(indices[at] for at in self.used), num_warps=4)
        return outputs
