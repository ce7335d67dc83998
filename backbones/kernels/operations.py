"""The table of operations: each one's derivative, and its spelling in every back end."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from math import pi, sqrt
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Definition:
    """In a spelling, {0} and {1} stand for the arguments, and {constant} for the number that the node holds."""

    c: str  # on vectors; runtime.h has the functions
    triton: str
    slope: Callable[[Any], Any] | None  # ∂y/∂x at a `program.Site`; None where it is zero
    torch: Callable[[Tensor], Tensor] | None = None  # None for arithmetic, which tensors have as operators
    cost: int = 1  # in additions; it decides whether a second thread pays


def _arithmetic(spelling: str, slope: Callable[[Any], Any]) -> Definition:
    return Definition(c=spelling, triton=spelling, slope=slope)


def _of_x_and_y(slope: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    """The slope of y = f(x), written with whichever of the two is handier."""
    return lambda site: slope(site.x, site.y)


class Operation(Enum):
    """What a node of a program computes. A new function needs one entry here."""

    ADD = _arithmetic("{0} + {1}", slope=lambda site: 1)
    SHIFT = _arithmetic("{0} + {constant}", slope=lambda site: 1)
    MULTIPLY = _arithmetic("{0} * {1}", slope=lambda site: site.other)
    SCALE = _arithmetic("{0} * {constant}", slope=lambda site: site.constant)

    SIGMOID = Definition(
        torch=torch.sigmoid,
        slope=_of_x_and_y(lambda x, y: y * (1 - y)),
        c="vec_sigmoid({0})",
        triton="1 / (1 + tl.exp(-{0}))",
        cost=20,
    )
    EXP = Definition(
        torch=torch.exp,
        slope=_of_x_and_y(lambda x, y: y),
        c="vec_exp({0})",
        triton="tl.exp({0})",
        cost=15,
    )
    SIN = Definition(
        torch=torch.sin,
        slope=_of_x_and_y(lambda x, y: x.apply(Operation.COS)),
        c="vec_sin({0})",
        triton="tl.sin({0})",
        cost=100,
    )
    COS = Definition(
        torch=torch.cos,
        slope=_of_x_and_y(lambda x, y: x.apply(Operation.SIN) * -1),
        c="vec_cos({0})",
        triton="tl.cos({0})",
        cost=100,
    )
    ASINH = Definition(
        torch=torch.asinh,
        slope=_of_x_and_y(lambda x, y: (x * x + 1).apply(Operation.RSQRT)),
        c="vec_asinh({0})",
        triton=(  # near zero the logarithm loses digits, and the series needs few terms
            "tl.where(tl.abs({0}) < 0.01,"
            " {0} * (1 - {0} * {0} / 6 * (1 - {0} * {0} * 9 / 20 * (1 - {0} * {0} * 25 / 42))),"
            " tl.where({0} < 0, -1, 1) * tl.log(tl.abs({0}) + tl.sqrt({0} * {0} + 1)))"
        ),
        cost=100,
    )
    LOG = Definition(
        torch=torch.log,
        slope=_of_x_and_y(lambda x, y: x.apply(Operation.RECIPROCAL)),
        c="vec_log({0})",
        triton="tl.log({0})",
        cost=100,
    )
    ERF = Definition(
        torch=torch.erf,
        slope=_of_x_and_y(lambda x, y: (x * x * -1).apply(Operation.EXP) * (2 / sqrt(pi))),
        c="vec_erf({0})",
        triton="tl.erf({0})",
        cost=30,
    )
    RSQRT = Definition(
        torch=torch.rsqrt,
        slope=_of_x_and_y(lambda x, y: y * y * y * -0.5),
        c="vec_rsqrt({0})",
        triton="1 / tl.sqrt({0})",
        cost=20,
    )
    RECIPROCAL = Definition(
        torch=torch.reciprocal,
        slope=_of_x_and_y(lambda x, y: y * y * -1),
        c="vec_reciprocal({0})",
        triton="1 / {0}",
    )
    RELU = Definition(
        torch=torch.relu,
        slope=_of_x_and_y(lambda x, y: x.apply(Operation.STEP)),
        c="vec_relu({0})",
        triton="tl.where({0} < 0, zero, {0})",
    )
    STEP = Definition(
        torch=lambda x: (x > 0).to(x.dtype),
        slope=None,
        c="vec_step({0})",
        triton="tl.where({0} > 0, zero + 1, zero)",
    )
    FLOOR = Definition(
        torch=torch.floor,
        slope=None,
        c="vec_floor({0})",
        triton="tl.floor({0})",
    )


FUNCTIONS = {operation.name.lower(): operation for operation in Operation if operation.value.torch is not None}


def function_named(name: str) -> Operation:
    """The element-wise function that a formula calls "exp", say."""
    if name not in FUNCTIONS:
        raise ValueError(f"A formula applies {name!r}, but the functions are {', '.join(FUNCTIONS)}.")
    return FUNCTIONS[name]
