"""Every private name of torch that the project uses, behind a plain one.

torch may change these in any release, so look here first when a new one breaks something.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

DispatchMode = _python_dispatch.TorchDispatchMode
"""A context that sees every operation below autograd, in its method `__torch_dispatch__`."""


# One call for a whole list of tensors.


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """target ← source."""
    torch._foreach_copy_(list(targets), list(sources))


def zero_each(targets: Sequence[Tensor]) -> None:
    """target ← 0."""
    torch._foreach_zero_(list(targets))


def scale_each(targets: Sequence[Tensor], factor: float) -> None:
    """target ← factor · target."""
    torch._foreach_mul_(list(targets), factor)


def add_each(targets: Sequence[Tensor], sources: Sequence[Tensor], factor: float) -> None:
    """target ← target + factor · source."""
    torch._foreach_add_(list(targets), list(sources), alpha=factor)


def lerp_each(targets: Sequence[Tensor], sources: Sequence[Tensor], share: float) -> None:
    """target ← target + share · (source - target)."""
    torch._foreach_lerp_(list(targets), list(sources), share)


# Tensors within nested lists, tuples and dicts.


def flatten(nested: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves, and a function that nests other leaves in the same way."""
    leaves, nesting = _pytree.tree_flatten(nested)
    return leaves, nesting.unflatten


def tensors_in(nested: Any) -> list[Tensor]:
    """The leaves that are tensors."""
    return [leaf for leaf in _pytree.tree_leaves(nested) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """The same nesting, with `function` applied to each tensor."""
    return _pytree.tree_map_only(Tensor, function, nested)


# Memory and autograd.


def storage_id(tensor: Tensor) -> int:
    """A number that all views of one block of memory share, even an empty block."""
    return tensor.untyped_storage()._cdata


def tensor_slots(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The live dicts that hold a model's parameters and buffers. Reading them is far quicker than `parameters()`."""
    parameters = [module._parameters for module in model.modules()]
    buffers = [module._buffers for module in model.modules()]
    return [slots for slots in parameters + buffers if slots]


def release_cublas_workspaces() -> None:
    """cuBLAS then takes new working memory at its next call on each stream."""
    torch._C._cuda_clearCublasWorkspaces()


def backward_will_run(node: Any) -> bool:
    """Whether the backward pass in progress needs a gradient for this node of the graph."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # its answer for a leaf whose gradient was asked for
        return True


# The operations that a `DispatchMode` sees.


def is_copy(operation: Any) -> bool:
    """Whether it returns its first argument's values in new memory, perhaps in another dtype."""
    return operation in (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)


def is_in_place(operation: Any) -> bool:
    """Whether it writes to any of its arguments."""
    return operation._schema.is_mutable


def written_arguments(operation: Any, arguments: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    """Those of a call's positional `arguments` and keyword `options` that it writes to."""
    parameters = operation._schema.arguments
    names = [parameter.name for parameter in parameters]
    given = dict(zip(names, arguments, strict=False)) | options
    written = [parameter for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    return [given.get(parameter.name) for parameter in written]


@cache
def out_variant(operation: Any) -> tuple[Any, list[str]]:
    """The overload that writes into given tensors, and the keywords for them; no keywords if there is none."""
    for name in operation.overloadpacket.overloads():
        variant = getattr(operation.overloadpacket, name)
        outputs = [parameter for parameter in variant._schema.arguments if parameter.is_out]
        only_tensors = all(str(parameter.type) == "Tensor" for parameter in outputs)
        if outputs and only_tensors and _input_signature(variant) == _input_signature(operation):
            return variant.op, [parameter.name for parameter in outputs]
    return None, []


def _input_signature(operation: Any) -> list[tuple[str, str]]:
    return [(parameter.name, str(parameter.type)) for parameter in operation._schema.arguments if not parameter.is_out]
