"""Several scaled matrix multiplications in one call, and in one node of the graph."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.autograd import given_gradients, shapes_of, wanted_gradients
from backbones.kernels.backends.c import matmul as c_matmul
from backbones.kernels.backends.c.matmul import Factor, Term
from backbones.kernels.backends.compiled import Shapes


def matmul_each(
    values: Sequence[Tensor],  # each [..., inputs]
    weights: Sequence[Tensor],  # each [inputs, outputs]
    scales: Sequence[float],
    fused: bool = True,
) -> Sequence[Tensor]:  # each [..., outputs]
    """scale · value @ weight for each triple. With `fused`, that runs in C where C is faster than torch."""
    if not fused or not c_matmul.pays(values, weights):
        return [value @ (weight * scale) for value, weight, scale in zip(values, weights, scales, strict=True)]
    distinct = {id(value): value for value in values}  # one gradient for a value that several terms read
    value_slots = tuple([list(distinct).index(id(value)) for value in values])
    shapes = [(*value.shape[:-1], weight.shape[1]) for value, weight in zip(values, weights, strict=True)]
    return _Matmuls.apply((_forward_terms(value_slots, tuple(scales)), shapes), *distinct.values(), *weights)


@cache
def _forward_terms(value_slots: tuple[int, ...], scales: tuple[float, ...]) -> tuple[Term, ...]:
    first_weight = max(value_slots) + 1
    return tuple(Term(n, Factor(slot), Factor(first_weight + n), scales[n]) for n, slot in enumerate(value_slots))


@cache
def _derivative(terms: tuple[Term, ...], wanted: tuple[bool, ...], given: tuple[bool, ...]) -> tuple[Term, ...]:
    """Y = A B gives Ā = Ȳ Bᵀ and B̄ = Aᵀ Ȳ. The inputs are those of `terms`, then the gradient of each output."""
    result = []
    for output, left, right, scale in terms:
        if not given[output]:
            continue
        gradient = Factor(len(wanted) + output)
        if wanted[left.slot]:
            result.append(_gradient_term(left, gradient, right.T, scale))
        if wanted[right.slot]:
            result.append(_gradient_term(right, left.T, gradient, scale))
    return tuple(result)


def _gradient_term(factor: Factor, left: Factor, right: Factor, scale: float) -> Term:
    """The gradient of `factor` is left @ right. If its tensor is stored transposed, it gets rightᵀ @ leftᵀ."""
    if factor.transposed:
        return Term(factor.slot, right.T, left.T, scale)
    return Term(factor.slot, left, right, scale)


class _Matmuls(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[tuple[Term, ...], Shapes], *inputs: Tensor | None) -> Any:
        terms, output_shapes = call
        # A factor is kept only if its partner needs a gradient, so a frozen model keeps no activation.
        differentiable = ctx.needs_input_grad[1:]
        kept = {term.left.slot for term in terms if differentiable[term.right.slot]}
        kept |= {term.right.slot for term in terms if differentiable[term.left.slot]}
        ctx.terms, ctx.input_shapes = terms, shapes_of(inputs)
        ctx.save_for_backward(*[tensor if slot in kept else None for slot, tensor in enumerate(inputs)])
        ctx.set_materialize_grads(False)
        return c_matmul.launch(terms, inputs, output_shapes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        terms = _derivative(ctx.terms, wanted_gradients(ctx), given_gradients(gradients))
        inputs = (*ctx.saved_tensors, *gradients)
        if torch.is_grad_enabled():  # the result will be differentiated again
            return None, *_Matmuls.apply((terms, ctx.input_shapes), *inputs)
        return None, *c_matmul.launch(terms, inputs, ctx.input_shapes)
