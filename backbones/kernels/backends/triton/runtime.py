"""Compile and launch Triton source, and do without Triton once it has failed."""

import linecache
import logging
import os
import time
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.tape import refuse_recording

logger = logging.getLogger(__name__)

NOTICEABLE_SECONDS = 2.0  # of one compilation; a kernel from the cache takes far less
ARGUMENT_TYPES: dict[Any, str] = {
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int32: "*i32",
    torch.int64: "*i64",
    int: "i64",
    float: "fp32",
}

failures: list[str] = []
"""Why this process does without Triton. It is empty while all is well."""


class TritonFailure(Exception):
    """A kernel could not be compiled, or gave a wrong result."""


def takes_triton(operand: Tensor) -> bool:
    """On a GPU, and on the meta device, where its work is counted. Triton's interpreter serves a CPU on request."""
    if failures:
        return False
    if operand.is_cuda or operand.is_meta:
        return True
    return os.environ.get("RANGE_E3_TRITON") == "1" and os.environ.get("TRITON_INTERPRET") == "1"


def give_up(reason: str) -> None:
    """From here on every kernel runs as plain torch. A compiler that got one wrong is not trusted with the others."""
    if not failures:
        logger.warning(
            "The GPU kernels are switched off, because %s. Results stay right, but plain torch takes much more time "
            "and memory. Check that Triton is the version that came with torch, and that a C compiler is installed.",
            reason,
        )
    failures.append(reason)


class TritonFunction:
    """The function `kernel` that `source` defines. Its arguments must have the same types at every launch.

    It is compiled for those types alone. Triton's usual launch would look at each argument's value and alignment,
    which takes longer than a small kernel runs, and compile again whenever they change.

    `registers` is the most that a thread may use. Without it the assembler picks a limit, and may spill to meet it.
    """

    def __init__(self, source: str, registers: int | None = None) -> None:
        self.source, self.registers = source, registers
        self._binaries: dict[tuple[int, int], Any] = {}  # by GPU and warps

    def launch(self, grid: Sequence[int], arguments: Sequence[Tensor | int | float], warps: int) -> None:
        """Run `grid` instances of `warps` warps each, on the device of the tensors among `arguments`."""
        device = next(argument.device for argument in arguments if isinstance(argument, Tensor))
        if device.type == "meta":
            return
        refuse_recording("Triton's launches are not seen")
        if device.type != "cuda":
            _defined(self.source)[tuple(grid)](*arguments)  # in the interpreter
            return
        with torch.cuda.device(device):
            if (device.index, warps) not in self._binaries:
                self._binaries[device.index, warps] = self._loaded(arguments, warps)
            self._binaries[device.index, warps][(*grid, 1, 1)[:3]](*arguments)

    def compile(self, arguments: Sequence[Tensor | int | float], warps: int, target: Any = None) -> Any:
        """Triton's binary for the types of `arguments`. With a `target`, such as sm_90, no GPU is needed."""
        import triton

        kernel = _defined(self.source)
        kinds = [argument.dtype if isinstance(argument, Tensor) else type(argument) for argument in arguments]
        signature = {name: ARGUMENT_TYPES[kind] for name, kind in zip(kernel.arg_names, kinds, strict=True)}
        options = {"num_warps": warps, "enable_fp_fusion": True, "maxnreg": self.registers}
        return triton.compile(triton.compiler.ASTSource(kernel, signature), target, options)

    def _loaded(self, arguments: Sequence[Tensor | int | float], warps: int) -> Any:
        started = time.perf_counter()
        try:
            binary = self.compile(arguments, warps)
            binary[1, 1, 1]  # this loads it, and builds its launcher with the C compiler
        except Exception as error:  # Triton may be absent, and its stages have no common kind of error
            last_line = str(error).strip().rpartition("\n")[2]
            raise TritonFailure(f"a kernel did not compile ({type(error).__name__}: {last_line})") from error
        if time.perf_counter() - started > NOTICEABLE_SECONDS:
            _announce_compiling()
        return binary


@cache
def _announce_compiling() -> None:
    logger.warning("Compiling the GPU kernels of this model. It can take a minute or two, and happens only once.")


@cache
def _defined(source: str) -> Any:
    """Triton reads a kernel's source through `inspect`, which finds it in the line cache."""
    name = f"<range-e3 kernel {sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, name, "exec"), namespace)
    return namespace["kernel"]
