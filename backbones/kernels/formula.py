"""What a formula may say. Every back end implements `Rows`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import torch
from e3nn import o3

Block: TypeAlias = Any
"""The components of one row and one channel. Use it like an array, and index or sum its leading axes only."""

Function: TypeAlias = Literal["sigmoid", "exp", "sin", "cos", "rsqrt", "reciprocal", "relu"]

SHARED = "(shared)"
"""As `at`: the operand has one row, which all rows use."""


class Rows(ABC):
    """A loop over rows (pairs or atoms) and channels, seen from inside.

    Operands are named as the keywords of the kernel's call. `at` names the index tensor that picks an operand's row;
    None is the loop's own row. An operand that is not `channelwise` has no channel axis: all channels read the same
    value, and what they write is summed.
    """

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...] = (), at: str | None = None, channelwise: bool = True) -> Block:
        """Components of an input, a tensor laid out [rows, *shape, channels]."""

    @abstractmethod
    def add(self, name: str, block: Block, at: str | None = None, channelwise: bool = True) -> None:
        """Add to an output, which starts at zero. `output_row` gives its shape."""

    @abstractmethod
    def couple(self, left: Block, right: Block, degree: int) -> Block:
        """The part of the tensor product of two irreps that has the given degree."""

    @abstractmethod
    def apply(self, function: Function, block: Block) -> Block:
        """An element-wise function."""

    @abstractmethod
    def stack(self, blocks: Sequence[Block], axis: int = 0) -> Block:
        """Join blocks along a new axis."""

    def silu(self, block: Block) -> Block:
        return block * self.apply("sigmoid", block)

    def tanh(self, block: Block) -> Block:
        return self.apply("sigmoid", block * 2) * 2 - 1


class Formula(Protocol):
    """A frozen dataclass, so that equal formulas share their compiled code."""

    def __call__(self, rows: Rows) -> None: ...

    def __hash__(self) -> int: ...


def output_row(block_shape: Sequence[int], channels: int, channelwise: bool) -> tuple[int, ...]:
    """The shape of one row of an output. Channels join the block's last axis: (masters, heads) → (masters, width)."""
    *leading, last = block_shape or (1,)
    return (*leading, last * channels if channelwise else last)


@cache
def clebsch_gordan(left: int, right: int, degree: int) -> np.ndarray:
    """Coefficients [2 left + 1, 2 right + 1, 2 degree + 1] that map unit-variance components to unit variance."""
    return o3.wigner_3j(left, right, degree, dtype=torch.float64, device="cpu").numpy() * (2 * degree + 1) ** 0.5
