"""What a formula may say."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

Block: TypeAlias = Any
"""The components of one row and one channel. Use it like an array, and index or sum its leading axes only.

Blocks can be added, subtracted and multiplied, with each other and with numbers.
"""

SHARED = "(shared)"
"""As `at`: the input has one row, which all rows use."""


class Rows(ABC):
    """A loop over rows and channels, seen from inside. It is implemented for tensors and for symbols.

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
    def bilinear(self, coefficients: np.ndarray, left: Block, right: Block) -> Block:
        """result_k = Σ_ij coefficients_ijk left_i right_j. Generated code leaves out the coefficients that are zero."""

    @abstractmethod
    def apply(self, function: str, block: Block) -> Block:
        """An element-wise function: one of `operations.FUNCTIONS`, such as "exp" or "rsqrt"."""

    @abstractmethod
    def stack(self, blocks: Sequence[Block], axis: int = 0) -> Block:
        """Join blocks along a new axis."""

    def silu(self, block: Block) -> Block:
        """x σ(x)."""
        return block * self.apply("sigmoid", block)

    def tanh(self, block: Block) -> Block:
        """2 σ(2 x) - 1."""
        return self.apply("sigmoid", block * 2) * 2 - 1


class Formula(Protocol):
    """Says what happens to one row and one channel. It is a frozen dataclass, so equal ones share compiled code."""

    def __call__(self, rows: Rows) -> None: ...

    def __hash__(self) -> int: ...


def output_row(block_shape: Sequence[int], channels: int, channelwise: bool) -> tuple[int, ...]:
    """The shape of one row of an output. Channels join the block's last axis: (a, b) → (a, b × channels)."""
    *leading, last = block_shape or (1,)
    return (*leading, last * channels if channelwise else last)
