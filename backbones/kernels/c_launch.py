"""The generated-C back end."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.compiler import find_compiler, load_library
from backbones.kernels.fused import Compiled
from backbones.kernels.generate import generate_c
from backbones.kernels.tape import run_compiled

_COSTS = {"sigmoid": 20, "exp": 15, "sin": 100, "cos": 100, "rsqrt": 20}  # in additions
_OPERATIONS_PER_THREAD = 20_000  # vector operations; fewer finish before a second thread has woken


class CCompiled(Compiled):
    def build(self) -> None:
        compiler = find_compiler()
        assert compiler is not None
        source = generate_c(self.program, self.channels, self.dtype == torch.float32, compiler.vector_bytes)
        self.function = load_library(source, compiler).run
        self.work_per_row = -(-self.channels // 16) * sum(_COSTS.get(node.operation, 1) for node in self.program.nodes)

    def run(self, rows: int, inputs: list[Tensor], shapes: Sequence[Any], indices: Sequence[Tensor]) -> list[Tensor]:
        outputs = [inputs[0].new_empty(shapes[slot]) for slot in self.output_slots]
        run_compiled(partial(self._bind, rows), [*inputs, *indices], outputs)
        return outputs

    def _bind(self, rows: int, reads: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        tensors, indices = [*reads[: len(self.input_slots)], *outputs], reads[len(self.input_slots) :]
        parts = torch.get_num_threads() if rows * self.work_per_row > 2 * _OPERATIONS_PER_THREAD else 1
        call = [rows, max(1, min(parts, rows))]
        call += [tensor.data_ptr() for tensor in tensors]
        call += [tensor.numel() // length for tensor, length in zip(tensors, self.row_lengths, strict=True)]
        call += [index.data_ptr() for index in indices]
        return partial(self._call, struct.pack(f"{len(call)}q", *call))

    def _call(self, packed: bytes) -> None:
        if status := self.function(packed):
            raise IndexError("A kernel's index is out of range.") if status == 1 else MemoryError()
