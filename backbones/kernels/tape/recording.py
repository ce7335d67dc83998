"""Watch a computation, and list its steps with the memory that each reads and writes."""

import threading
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

# The commonest operations. These functions parse their arguments faster than `torch.ops` does.
_QUICKER: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.add.Tensor: torch.add,
    torch.ops.aten.mul.Tensor: torch.mul,
    torch.ops.aten.mm.default: torch.mm,
    torch.ops.aten.bmm.default: torch.bmm,
}


class Unrepeatable(Exception):
    """The computation's course depends on the values of its inputs."""


class Step(NamedTuple):
    """One operation of torch, one run of compiled code, or one place where values leave for Python."""

    bind: Callable[[], Call] | None  # makes the call that repeats it; None for values that leave
    reads: list[Tensor]
    writes: list[Tensor]
    picks_rows: bool = False  # it computes reads[0][reads[1]]


_steps: ContextVar[list[Step] | None] = ContextVar("steps", default=None)
one_at_a_time = threading.RLock()  # torch keeps a part of its modes' state in globals


def record(function: Callable[[], Any]) -> tuple[list[Step], Any]:
    """The steps that `function` takes, and what it returns."""
    steps: list[Step] = []
    token = _steps.set(steps)
    try:
        with one_at_a_time, _Exits(steps), _Operations(steps):
            return steps, function()
    finally:
        _steps.reset(token)


def run_compiled(bind: Binder, reads: Sequence[Any], writes: Sequence[Any]) -> None:
    """Run code that torch does not see, so that a recording does. `reads` and `writes` hold tensors or None."""
    bind(reads, writes)()
    steps = _steps.get()
    if steps is not None:
        reads, writes = aliases((list(reads), list(writes)))
        steps.append(Step(partial(bind, reads, writes), tensors_in(reads), tensors_in(writes)))


def refuse_recording(reason: str) -> None:
    """Call this from code that a tape cannot repeat. Outside a recording it does nothing."""
    if _steps.get() is not None:
        raise Unrepeatable(reason)


def aliases(nested: Any) -> Any:
    """The same memory, outside autograd, with shapes that later operations leave alone."""
    return torch_private.map_tensors(lambda tensor: tensor.data, nested)


def storage_ids(tensors: Sequence[Tensor]) -> set[int]:
    """The blocks of memory that the tensors lie in."""
    return set(map(storage_id, tensors))


class _Exits(TorchFunctionMode):
    """Sees the ways out to Python that pass the dispatcher by. torch turns it off during a backward pass."""

    def __init__(self, steps: list[Step]) -> None:
        super().__init__()
        self.steps = steps

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__):
            self.steps.append(Step(None, [arguments[0].data], []))
        return function(*arguments, **options or {})


class _Operations(DispatchMode):
    """Sees each operation of torch, in the forward and the backward pass."""

    def __init__(self, steps: list[Step]) -> None:
        super().__init__()
        self.steps = steps

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        results = operation(*arguments, **options)
        if torch.Tag.nondeterministic_seeded in operation.tags:
            raise Unrepeatable(f"{operation} draws random numbers")
        computes_nothing = operation.is_view or torch.Tag.inplace_view in operation.tags or "empty" in operation.name()
        if not computes_nothing:
            self._note(operation, *aliases((arguments, options, results)))
        return results

    def _note(self, operation: Any, arguments: Any, options: dict[str, Any], outputs: Any) -> None:
        reads, writes = tensors_in((arguments, options)), tensors_in(outputs)
        if shape_depends_on_values(operation, reads):
            self.steps.append(Step(None, reads, []))
        elif torch_private.is_in_place(operation):
            written = tensors_in(torch_private.written_arguments(operation, arguments, options))
            self.steps.append(Step(lambda: partial(operation, *arguments, **options), reads, written))
        elif not writes:  # it returns a number, as `item` does
            self.steps.append(Step(None, reads, []))
        elif not storage_ids(writes) <= storage_ids(reads):  # or it is a view in all but name
            bind = partial(_call_into, operation, arguments, options, outputs)
            self.steps.append(Step(bind, reads, writes, _picks_rows(operation, arguments)))


def _picks_rows(operation: Any, arguments: Any) -> bool:
    if operation == torch.ops.aten.index_select.default:
        return arguments[1] == 0
    return operation == torch.ops.aten.index.Tensor and len(arguments[1]) == 1


def shape_depends_on_values(operation: Any, reads: Sequence[Tensor]) -> bool:
    """Whether the host must see the tensors that an operation `reads` before it can allocate the result."""
    if operation == torch.ops.aten.index.Tensor:  # torch tags all indexing so, but it holds for masks only
        return any(index.dtype == torch.bool for index in reads[1:])
    return torch.Tag.dynamic_output_shape in operation.tags


def _call_into(operation: Any, arguments: Any, options: dict[str, Any], outputs: Any) -> Call:
    """A call that puts the operation's results where they were when it was recorded."""
    if operation in _QUICKER:
        return partial(_QUICKER[operation], *arguments, **options, out=outputs)
    # torch's own `out` variants of these two make a new tensor first, and then copy it.
    if torch_private.is_copy(operation):
        return partial(outputs.copy_, arguments[0])
    if operation == torch.ops.aten.new_zeros.default:
        return outputs.zero_

    places = _as_list(outputs)
    variant, keywords = torch_private.out_variant(operation)
    if len(keywords) == len(tensors_in(places)) == len(places):
        return partial(variant, *arguments, **options, **dict(zip(keywords, places, strict=True)))

    def compute_and_copy() -> None:
        results = _as_list(operation(*arguments, **options))
        for place, result in zip(places, results, strict=True):
            if place is not None:
                place.copy_(result)

    return compute_and_copy


def _as_list(results: Any) -> Sequence[Any]:
    return [results] if isinstance(results, Tensor) else results
