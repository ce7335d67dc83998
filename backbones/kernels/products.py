"""Several scaled matrix products in one call, and in one node of the graph.

torch's MKL leaves AVX-512 unused on AMD processors, and oneDNN compiles anew for each number of rows. So on those
processors the products run in products.c.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backbones.kernels.compiler import find_compiler, load_library
from backbones.kernels.fused import wanted_gradients
from backbones.kernels.tape import run_compiled

SMALLEST = 200_000  # multiplications; below this, torch's lighter call wins
SOURCE = files("backbones.kernels") / "products.c"
_PRODUCT = struct.Struct("9qd")


class Term(NamedTuple):
    """outputs[out] += scale · inputs[left] @ inputs[right]. A tensor's last axis is its columns, and the rest rows."""

    out: int
    left: int
    left_transposed: bool
    right: int
    right_transposed: bool
    scale: float


@cache
def _library() -> Any:
    compiler = find_compiler()
    if compiler is None or compiler.vector_bytes < 64 or "__znver" not in compiler.macros:
        return None
    return load_library(SOURCE.read_text(encoding="utf-8"), compiler).run


def multiply(
    values: Sequence[Tensor],  # each [..., inputs]
    weights: Sequence[Tensor],  # each [inputs, outputs]
    scales: Sequence[float],
    fused: bool = True,
) -> Sequence[Tensor]:  # each [..., outputs]
    suitable, size = fused, 0
    for value, weight in zip(values, weights, strict=True):
        suitable = suitable and value.is_cpu and weight.is_cpu and value.dtype == weight.dtype == torch.float32
        suitable = suitable and weight.ndim == 2 and value.shape[-1] == len(weight) > 0
        size += value.numel() * weight.shape[-1]
    if not suitable or size < SMALLEST or _library() is None:
        return [value @ (weight * scale) for value, weight, scale in zip(values, weights, scales, strict=True)]
    distinct = {id(value): value for value in values}  # one gradient for a value that several products read
    slots = tuple([list(distinct).index(id(value)) for value in values])
    shapes = [(*value.shape[:-1], weight.shape[1]) for value, weight in zip(values, weights, strict=True)]
    return _Products.apply((_forward_terms(slots, tuple(scales)), shapes), *distinct.values(), *weights)


@cache
def _forward_terms(slots: tuple[int, ...], scales: tuple[float, ...]) -> tuple[Term, ...]:
    return tuple(Term(n, slot, False, max(slots) + 1 + n, False, scales[n]) for n, slot in enumerate(slots))


@cache
def _derivative(terms: tuple[Term, ...], wanted: tuple[bool, ...], given: tuple[bool, ...]) -> tuple[Term, ...]:
    """Its inputs are those of `terms`, then the gradient G of each output. A B gives G Bᵀ and Aᵀ G."""
    result = []
    for out, a, a_turned, b, b_turned, scale in (term for term in terms if given[term.out]):
        g = len(wanted) + out
        if wanted[a]:
            result.append(Term(a, *((b, b_turned, g, True) if a_turned else (g, False, b, not b_turned)), scale))
        if wanted[b]:
            result.append(Term(b, *((g, True, a, a_turned) if b_turned else (a, not a_turned, g, False)), scale))
    return tuple(result)


def _launch(terms: Sequence[Term], shapes: Sequence[Any], inputs: Sequence[Any]) -> tuple[Tensor | None, ...]:
    reads: list[Any] = [None] * len(inputs)
    outputs: list[Any] = [None] * len(shapes)
    for out, a, _, b, _, _ in terms:
        reads[a], reads[b] = (inputs[slot].contiguous() if reads[slot] is None else reads[slot] for slot in (a, b))
        if outputs[out] is None:
            outputs[out] = reads[a].new_empty(shapes[out])
    run_compiled(partial(_bind, terms), reads, outputs)
    return tuple(outputs)


def _bind(terms: Sequence[Term], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
    packed, size, started = b"", 0, set()
    for out, a, a_turned, b, b_turned, scale in terms:
        sides, columns = (inputs[a].shape[:-1].numel(), inputs[a].shape[-1]), outputs[out].shape[-1]
        rows, depth = sides[::-1] if a_turned else sides
        pointers = (outputs[out].data_ptr(), inputs[a].data_ptr(), inputs[b].data_ptr())
        packed += _PRODUCT.pack(*pointers, rows, columns, depth, a_turned, b_turned, out in started, scale)
        size += rows * columns * depth
        started.add(out)
    return partial(_library(), packed, len(terms), max(1, min(torch.get_num_threads(), size // SMALLEST)))


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[tuple[Term, ...], Sequence[Any]], *inputs: Tensor | None) -> Any:
        terms, shapes = call
        # An operand is kept only if its partner needs a gradient, so a frozen model keeps no activation.
        needs = ctx.needs_input_grad[1:]
        kept = {term.left for term in terms if needs[term.right]} | {term.right for term in terms if needs[term.left]}
        ctx.terms, ctx.shapes = terms, [None if tensor is None else tensor.shape for tensor in inputs]
        ctx.save_for_backward(*[tensor if slot in kept else None for slot, tensor in enumerate(inputs)])
        ctx.set_materialize_grads(False)
        return _launch(terms, shapes, inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        terms = _derivative(ctx.terms, wanted_gradients(ctx), tuple([g is not None for g in gradients]))
        if torch.is_grad_enabled():
            return None, *_Products.apply((terms, ctx.shapes), *ctx.saved_tensors, *gradients)
        return None, *_launch(terms, ctx.shapes, (*ctx.saved_tensors, *gradients))
