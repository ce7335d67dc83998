"""Matrix multiplications on a GPU. Small ones share one launch of a Triton kernel, and the others go to cuBLAS."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from math import ceil, prod
from typing import Any, TypeAlias

import torch
from torch import Tensor

from backbones.kernels.backends.compiled import Shapes
from backbones.kernels.backends.terms import Factor, Term, tensors_for
from backbones.kernels.backends.triton import matmul_source as source
from backbones.kernels.backends.triton.runtime import TritonFailure, TritonFunction, give_up, takes_triton

LARGEST = 200_000_000  # multiplications of a term; cuBLAS is faster at more
DEEPEST = 1500  # the longest sum; cuBLAS shares a longer one among several processors
TOLERANCE = 1e-5  # of the kernel against torch; TF32 alone would miss it

KERNEL = TritonFunction(source.SOURCE, source.REGISTERS)

Sum: TypeAlias = list[Term]
"""All terms of one output."""


def can_take(values: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Whether each value @ weight can run here. Shapes and types that do not fit are left to torch's error."""
    for value, weight in zip(values, weights, strict=True):
        if not (takes_triton(value) and value.device == weight.device and value.dtype == weight.dtype):
            return False
        if value.shape[-1] != weight.shape[:-1].numel():
            return False
    return len(values) > 0


def launch(terms: Sequence[Term], inputs: Sequence[Any], output_shapes: Shapes) -> tuple[Tensor | None, ...]:
    """One tensor for each of `output_shapes`; None where no term adds to it."""
    inputs, outputs = tensors_for(terms, inputs, output_shapes)
    sums: dict[int, Sum] = defaultdict(list)
    for term in terms:
        sums[term.output].append(term)

    small = []
    for summed in sums.values():
        if _suits_kernel(summed, inputs, outputs):
            small.append(summed)
        else:
            _run_in_torch(summed, inputs, outputs)
    for group in _groups(small):
        first = inputs[group[0].left.slot]
        if len(group) > 1 and takes_triton(first) and _kernel_works(first.device):
            _run_in_kernel(group, inputs, outputs)
        else:
            _run_in_torch(group, inputs, outputs)
    return tuple(outputs)


def _suits_kernel(summed: Sum, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    if len(summed) > source.TERMS or any(term.heads != summed[0].heads for term in summed):
        return False
    for term in summed:
        rows, columns, depth = term.sizes(inputs, outputs)
        if depth > DEEPEST or not 0 < term.heads * rows * columns * depth <= LARGEST:
            return False
        left_width = rows if term.left.transposed else depth
        if left_width % source.VECTOR != 0 or columns % source.VECTOR != 0:
            return False
        if not (_is_aligned_float32(inputs[term.left.slot]) and _is_aligned_float32(inputs[term.right.slot])):
            return False
    return True


def _is_aligned_float32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.data_ptr() % source.VECTOR_BYTES == 0


def _groups(sums: Sequence[Sum]) -> list[list[Term]]:
    """The terms of each launch. Gradients of weights have the longest sums, so their tiles start first."""
    groups: list[list[Term]] = []
    for summed in sorted(sums, key=lambda summed: summed[0].left.transposed, reverse=True):
        if not groups or len(groups[-1]) + len(summed) > source.TERMS:
            groups.append([])
        groups[-1] += summed
    return groups


def _run_in_torch(terms: Sequence[Term], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    started: set[int] = set()  # the first term of an output overwrites it, and the others add
    for output, left, right, scale, heads in terms:
        left_matrix = _matrices(inputs[left.slot], heads, stacked=False)
        right_matrix = _matrices(inputs[right.slot], heads, stacked=not left.transposed)
        result = _matrices(outputs[output], heads, stacked=left.transposed)
        multiply = result.addmm_ if heads == 1 else result.baddbmm_
        multiply(
            left_matrix.mT if left.transposed else left_matrix,
            right_matrix.mT if right.transposed else right_matrix,
            beta=1 if output in started else 0,
            alpha=scale,
        )
        started.add(output)


def _matrices(tensor: Tensor, heads: int, stacked: bool) -> Tensor:  # [rows, columns] or [heads, rows, columns]
    """A view, as `Term` describes it."""
    *leading, columns = tensor.shape
    if heads == 1:
        return tensor.view(prod(leading), columns)
    return tensor if stacked else tensor.view(prod(leading), heads, columns // heads).transpose(0, 1)


def _run_in_kernel(terms: Sequence[Term], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    arguments: list[Any] = []
    first_tiles: dict[int, int] = {}  # by output
    tiles = 0
    for term in terms:
        rows, columns, depth = term.sizes(inputs, outputs)
        if term.output not in first_tiles:
            first_tiles[term.output] = tiles
            tiles += term.heads * ceil(rows / source.TILE_ROWS) * ceil(columns / source.TILE_COLUMNS)
        arguments += inputs[term.left.slot], inputs[term.right.slot], outputs[term.output], float(term.scale)
        arguments += _layout(term), term.heads, rows, columns, depth, first_tiles[term.output]
    unreached = [*arguments[: len(source.FIELDS) - 1], tiles]  # a term that starts after the last tile
    arguments += unreached * (source.TERMS - len(terms))
    KERNEL.launch([tiles], arguments, source.WARPS)


def _layout(term: Term) -> int:
    if term.left.transposed:
        return source.LEFT_TRANSPOSED
    return source.RIGHT_TRANSPOSED if term.right.transposed else source.PLAIN


@cache
def _kernel_works(device: torch.device) -> bool:
    """Whether it compiles and agrees with torch: in each layout, with heads, in a sum, and on partly filled tiles."""
    if device.type == "meta":
        return True
    heads, width, rows = 2, source.TILE_COLUMNS + source.VECTOR, source.TILE_ROWS + 1
    values, weights = Factor(0), Factor(1)
    terms = [
        Term(0, values, weights, 0.5, heads),
        Term(0, values, weights.T, -2.0, heads),
        Term(1, values.T, values, 1.0, heads),
    ]
    shapes = [(rows, heads * width), (heads, width, width)]
    inputs = [torch.arange(prod(shape), device=device).double().square().sin().view(shape) for shape in shapes]
    single = [tensor.float() for tensor in inputs]
    found, expected = list(map(torch.zeros_like, single)), list(map(torch.zeros_like, inputs))
    _run_in_torch(terms, inputs, expected)
    try:
        _run_in_kernel(terms, single, found)
    except TritonFailure as failure:
        give_up(str(failure))
        return False
    agrees = all((ours - right).norm() <= TOLERANCE * right.norm() for ours, right in zip(found, expected, strict=True))
    if not agrees:
        give_up("the kernel for matrix multiplications disagrees with torch")
    return agrees
