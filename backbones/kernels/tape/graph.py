"""A GPU's counterpart of a tape: a CUDA graph, which starts all kernels of a computation with one call."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from backbones.kernels import torch_private
from backbones.kernels.tape.recording import Unrepeatable, one_at_a_time, shape_depends_on_values
from backbones.kernels.torch_private import DispatchMode, tensors_in


class Graph:
    """One run of `function` on a GPU, to be repeated on other values of `inputs`. One thread may use it at a time.

    `function` takes no arguments: it reads `inputs`, which then belong to the graph. It must have run before on other
    tensors, so that its kernels are compiled. Whatever else it reads, such as weights, must stay where it lies.
    Graphs that are never replayed at the same time can share their working memory: give one as the other's `sibling`.
    """

    def __init__(self, function: Callable[[], Any], inputs: Sequence[Tensor], sibling: "Graph | None" = None) -> None:
        self.inputs, self.device = list(inputs), inputs[0].device
        self.graph = torch.cuda.CUDAGraph()
        pool = None if sibling is None else sibling.graph.pool()
        with (
            one_at_a_time,
            torch.cuda.stream(_capturing_stream(self.device)),
            torch.autograd.set_multithreading_enabled(False),
        ):
            # cuBLAS must work in this graph's own memory. What it keeps for a stream is freed with any other graph.
            torch_private.release_cublas_workspaces()
            self.graph.capture_begin(pool, capture_error_mode="thread_local")  # a loader's thread may go on copying
            try:
                with NoHost():
                    self.results = function()
            finally:
                self.graph.capture_end()
                torch_private.release_cublas_workspaces()

        self.by_dtype: dict[torch.dtype, list[int]] = defaultdict(list)  # one launch copies all inputs of a dtype
        for number, tensor in enumerate(self.inputs):
            self.by_dtype[tensor.dtype].append(number)

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        """What the function would return, in new tensors, had it read these inputs."""
        with torch.no_grad():
            for numbers in self.by_dtype.values():
                torch_private.copy_each([self.inputs[n] for n in numbers], [inputs[n] for n in numbers])
        with torch.cuda.device(self.device):
            self.graph.replay()
        return torch_private.map_tensors(Tensor.clone, self.results)


class NoHost(DispatchMode):
    """Raises `Unrepeatable` at an operation that needs the host, before it runs: CUDA recovers badly from one."""

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        tensors = tensors_in((arguments, options))
        devices = {tensor.device.type for tensor in tensors if tensor.ndim > 0 or not tensor.is_cpu}
        if devices - {"cpu"}:
            if options.get("device") is not None:
                devices.add(options["device"].type)
            if "cpu" in devices or _waits(operation, arguments, tensors):
                raise Unrepeatable(f"{operation} needs the host")
        elif tensors and options.get("device") not in (None, torch.device("cpu")):
            raise Unrepeatable(f"{operation} copies from the host")
        return operation(*arguments, **options)


def _waits(operation: Any, arguments: Any, tensors: Sequence[Tensor]) -> bool:
    if operation in (torch.ops.aten.index_put.default, torch.ops.aten.index_put_.default):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    returns_a_number = torch.Tag.data_dependent_output in operation.tags
    calls_a_solver = "linalg" in operation.name() and not operation.name().endswith(("_cross", "_vector_norm"))
    return returns_a_number or calls_a_solver or shape_depends_on_values(operation, tensors)


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """CUDA captures on any stream but the default one. Its priority keeps it out of the pool that others draw from."""
    return torch.cuda.Stream(device, priority=-1)
