"""Record a computation on the CPU once, and run it again on new inputs without Python's modules or autograd.

As in a CUDA graph, shapes are fixed and every tensor keeps its memory. So views cost nothing, and whatever does not
depend on the inputs is not computed again.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backbones.kernels import torch_private
from backbones.kernels.torch_private import DispatchMode, storage_id, tensors_in

Call = Callable[[], Any]
Binder = Callable[[Sequence[Any], Sequence[Any]], Call]
"""From the tensors that compiled code reads and writes, to a call that runs it on their memory."""


class Unrepeatable(Exception):
    """The computation's course depends on the values of its inputs."""


class _Step(NamedTuple):
    bind: Callable[[], Call] | None  # None where values leave for Python, which cannot be repeated
    reads: list[Tensor]
    writes: list[Tensor]


_steps: ContextVar[list[_Step] | None] = ContextVar("steps", default=None)


def run_compiled(bind: Binder, reads: Sequence[Any], writes: Sequence[Any]) -> None:
    """Compiled code runs through here, since torch does not see it. Entries may be None."""
    bind(reads, writes)()
    if (steps := _steps.get()) is not None:
        reads, writes = _aliases((list(reads), list(writes)))
        steps.append(_Step(partial(bind, reads, writes), tensors_in(reads), tensors_in(writes)))


def refuse_recording(reason: str) -> None:
    if _steps.get() is not None:
        raise Unrepeatable(reason)


class Tape:
    def __init__(self, function: Callable[[], Any], inputs: Sequence[Tensor]) -> None:
        """`function` reads `inputs`, which now belong to the tape. All else that it reads must never change."""
        steps: list[_Step] = []
        token = _steps.set(steps)
        try:
            with _Exits(steps), _Operations(steps):
                results = function()
        finally:
            _steps.reset(token)
        self.inputs, self.results = _aliases((list(inputs), results))
        varying = _varying_steps(steps, self.inputs)
        _share_memory(varying, [*self.inputs, *tensors_in(self.results)])
        self.calls = [step.bind() for step in varying if step.bind is not None]
        self.leaves, self.nesting = torch_private.flatten(self.results)
        self.steps = varying  # compiled code holds bare pointers to their tensors

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        with torch.inference_mode():  # the cheapest way through the dispatcher
            torch_private.copy_each(self.inputs, inputs)
            for call in self.calls:
                call()
        return self.nesting([leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in self.leaves])


def _aliases(nested: Any) -> Any:
    """The same memory, outside autograd, with shapes that later operations leave alone."""
    return torch_private.map_tensors(lambda tensor: tensor.data, nested)


class _Exits(TorchFunctionMode):
    """The ways out to Python that pass the dispatcher by."""

    def __init__(self, steps: list[_Step]) -> None:
        super().__init__()
        self.steps = steps

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__):
            self.steps.append(_Step(None, [arguments[0].data], []))
        return function(*arguments, **options or {})


class _Operations(DispatchMode):
    def __init__(self, steps: list[_Step]) -> None:
        super().__init__()
        self.steps = steps

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        results = operation(*arguments, **options or {})
        if torch.Tag.nondeterministic_seeded in operation.tags:
            raise Unrepeatable(f"{operation} draws random numbers")
        if operation.is_view or torch.Tag.inplace_view in operation.tags or "empty" in operation.name():
            return results
        arguments, options, outputs = _aliases((arguments, options or {}, results))
        reads, writes = tensors_in((arguments, options)), tensors_in(outputs)
        masks = any(tensor.dtype == torch.bool for tensor in reads[1:])
        if torch.Tag.dynamic_output_shape in operation.tags and (masks or operation != torch.ops.aten.index.Tensor):
            self.steps.append(_Step(None, reads, []))
        elif torch_private.is_in_place(operation):
            written = torch_private.written_arguments(operation, arguments, options)
            self.steps.append(_Step(lambda: partial(operation, *arguments, **options), reads, tensors_in(written)))
        elif not writes:
            self.steps.append(_Step(None, reads, []))
        elif not set(map(storage_id, writes)) <= set(map(storage_id, reads)):
            self.steps.append(_Step(partial(_into, operation, arguments, options, outputs), reads, writes))
        return results


def _into(operation: Any, arguments: Any, options: dict[str, Any], outputs: Any) -> Call:
    """A call that puts the operation's results where they were when it was recorded."""
    # torch's own variants of these make a new tensor first, and then copy it.
    if torch_private.is_copy(operation):
        return partial(outputs.copy_, arguments[0])
    if operation == torch.ops.aten.new_zeros.default:
        return outputs.zero_
    single = isinstance(outputs, Tensor)
    places, (variant, names) = [outputs] if single else outputs, torch_private.out_variant(operation)
    if len(names) == len(tensors_in(places)) == len(places):
        return partial(variant, *arguments, **options, **dict(zip(names, places, strict=True)))

    def call() -> None:
        results = operation(*arguments, **options)
        for place, result in zip(places, [results] if single else results, strict=True):
            if place is not None:
                place.copy_(result)

    return call


def _varying_steps(steps: Sequence[_Step], inputs: Sequence[Tensor]) -> list[_Step]:
    """Those that depend on the inputs, or on memory that is written in place and so has lost its earlier values."""
    varying, chosen = set(map(storage_id, inputs)), []
    written: set[int] = set()
    for step in steps:
        read, writes = set(map(storage_id, step.reads)), set(map(storage_id, step.writes))
        varying |= writes & (written | read)
        written |= writes
    for step in steps:
        if not varying.isdisjoint(map(storage_id, step.reads + step.writes)):
            if step.bind is None:
                raise Unrepeatable("a value or a shape that depends on the inputs is used in Python")
            varying.update(map(storage_id, step.writes))
            chosen.append(step)
    return chosen


def _share_memory(varying: Sequence[_Step], kept: Sequence[Tensor]) -> None:
    """Give a result the memory of an equally large one that is no longer needed, which the cache still holds."""
    last_use, users = {}, defaultdict(list)
    for number, step in enumerate(varying):
        for tensor in step.reads + step.writes:
            last_use[storage_id(tensor)] = number
            users[storage_id(tensor)].append(tensor)
    seen, moves = set(map(storage_id, kept)), []
    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
    ending: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
    for number, step in enumerate(varying):
        seen.update(map(storage_id, step.reads))  # what is read before it is written comes from outside
        for tensor in step.writes:
            if (memory := storage_id(tensor)) not in seen:
                seen.add(memory)
                spare = free[tensor.untyped_storage().nbytes()]
                storage = spare.pop() if spare else tensor.untyped_storage()
                moves += [(user, storage) for user in users[memory]]
                ending[last_use[memory]].append(storage)
        for storage in ending.pop(number, ()):
            free[storage.nbytes()].append(storage)
    for tensor, storage in moves:
        tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
