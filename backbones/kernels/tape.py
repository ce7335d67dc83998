"""Record a computation on the CPU once, and run it again on new inputs without Python's modules or autograd.

As in a CUDA graph, shapes are fixed and every tensor keeps its memory. So views cost nothing, and whatever does not
depend on the inputs is not computed again.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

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
        steps.append(_Step(partial(bind, reads, writes), _tensors(reads), _tensors(writes)))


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
        _share_memory(varying, [*self.inputs, *_tensors(self.results)])
        self.calls = [step.bind() for step in varying if step.bind is not None]
        self.leaves, self.nesting = tree_flatten(self.results)
        self.steps = varying  # compiled code holds bare pointers to their tensors

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        with torch.inference_mode():  # the cheapest way through the dispatcher
            torch._foreach_copy_(self.inputs, list(inputs))
            for call in self.calls:
                call()
        return self.nesting.unflatten([leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in self.leaves])


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _aliases(nested: Any) -> Any:
    """The same memory, outside autograd, with shapes that later operations leave alone."""
    return tree_map_only(Tensor, lambda tensor: tensor.data, nested)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Exits(TorchFunctionMode):
    """The ways out to Python that pass the dispatcher by."""

    def __init__(self, steps: list[_Step]) -> None:
        super().__init__()
        self.steps = steps

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__):
            self.steps.append(_Step(None, [arguments[0].data], []))
        return function(*arguments, **options or {})


class _Operations(TorchDispatchMode):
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
        reads, writes = _tensors((arguments, options)), _tensors(outputs)
        masks = any(tensor.dtype == torch.bool for tensor in reads[1:])
        if torch.Tag.dynamic_output_shape in operation.tags and (masks or operation != torch.ops.aten.index.Tensor):
            self.steps.append(_Step(None, reads, []))
        elif operation._schema.is_mutable:
            written = _written_arguments(operation, arguments, options)
            self.steps.append(_Step(lambda: partial(operation, *arguments, **options), reads, _tensors(written)))
        elif not writes:
            self.steps.append(_Step(None, reads, []))
        elif not set(map(_memory, writes)) <= set(map(_memory, reads)):
            self.steps.append(_Step(partial(_into, operation, arguments, options, outputs), reads, writes))
        return results


def _written_arguments(operation: Any, arguments: Any, options: dict[str, Any]) -> list[Any]:
    formal = operation._schema.arguments
    given = dict(zip((argument.name for argument in formal), arguments, strict=False)) | options
    return [given.get(argument.name) for argument in formal if argument.alias_info and argument.alias_info.is_write]


def _into(operation: Any, arguments: Any, options: dict[str, Any], outputs: Any) -> Call:
    """A call that puts the operation's results where they were when it was recorded."""
    # torch's own variants of these make a new tensor first, and then copy it.
    if operation in (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default):
        return partial(outputs.copy_, arguments[0])
    if operation == torch.ops.aten.new_zeros.default:
        return outputs.zero_
    single = isinstance(outputs, Tensor)
    places, (variant, names) = [outputs] if single else outputs, _out_variant(operation)
    if len(names) == len(_tensors(places)) == len(places):
        return partial(variant, *arguments, **options, **dict(zip(names, places, strict=True)))

    def call() -> None:
        results = operation(*arguments, **options)
        for place, result in zip(places, [results] if single else results, strict=True):
            if place is not None:
                place.copy_(result)

    return call


@cache
def _out_variant(operation: Any) -> tuple[Any, list[str]]:
    """The overload that writes into given tensors, and their names; no names if there is none."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(formal.name, str(formal.type)) for formal in overload._schema.arguments if not formal.is_out]

    for variant in (getattr(operation.overloadpacket, name) for name in operation.overloadpacket.overloads()):
        outs = [formal for formal in variant._schema.arguments if formal.is_out]
        if outs and inputs(variant) == inputs(operation) and all(str(formal.type) == "Tensor" for formal in outs):
            return variant, [formal.name for formal in outs]
    return None, []


def _varying_steps(steps: Sequence[_Step], inputs: Sequence[Tensor]) -> list[_Step]:
    """Those that depend on the inputs, or on memory that is written in place and so has lost its earlier values."""
    varying, chosen = set(map(_memory, inputs)), []
    written: set[int] = set()
    for step in steps:
        read, writes = set(map(_memory, step.reads)), set(map(_memory, step.writes))
        varying |= writes & (written | read)
        written |= writes
    for step in steps:
        if not varying.isdisjoint(map(_memory, step.reads + step.writes)):
            if step.bind is None:
                raise Unrepeatable("a value or a shape that depends on the inputs is used in Python")
            varying.update(map(_memory, step.writes))
            chosen.append(step)
    return chosen


def _share_memory(varying: Sequence[_Step], kept: Sequence[Tensor]) -> None:
    """Give a result the memory of an equally large one that is no longer needed, which the cache still holds."""
    last_use, users = {}, defaultdict(list)
    for number, step in enumerate(varying):
        for tensor in step.reads + step.writes:
            last_use[_memory(tensor)] = number
            users[_memory(tensor)].append(tensor)
    seen, moves = set(map(_memory, kept)), []
    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
    ending: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
    for number, step in enumerate(varying):
        seen.update(map(_memory, step.reads))  # what is read before it is written comes from outside
        for tensor in step.writes:
            if (memory := _memory(tensor)) not in seen:
                seen.add(memory)
                spare = free[tensor.untyped_storage().nbytes()]
                storage = spare.pop() if spare else tensor.untyped_storage()
                moves += [(user, storage) for user in users[memory]]
                ending[last_use[memory]].append(storage)
        for storage in ending.pop(number, ()):
            free[storage.nbytes()].append(storage)
    for tensor, storage in moves:
        tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
