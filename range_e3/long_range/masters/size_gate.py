"""Weights that switch masters on as structures grow, and keep them from all learning the same thing."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class SizeGate(nn.Module):
    """λ_1 = 1, and the other `masters` have λ = |p1| ^ ((1 + |p2|) (1 - n + n tanh|p3|)).

    n runs from 0 to 1 over `atom_range`, the fewest and the most atoms of a training structure.
    """

    def __init__(self, masters: int, atom_range: Sequence[int]) -> None:
        super().__init__()
        self.smallest, self.largest = atom_range
        self.p1 = nn.Parameter(0.5 + 0.1 * torch.randn(masters - 1))
        self.p2 = nn.Parameter(torch.full((masters - 1,), 4.0))
        self.p3 = nn.Parameter(torch.full((masters - 1,), 2.0))

    def forward(
        self,
        sizes: Tensor,  # [structures] numbers of atoms
        periodic: Tensor,  # [structures]
    ) -> Tensor:  # [structures, masters] λ
        n = self._relative_sizes(sizes, periodic)[:, None]
        exponent = (1 + self.p2.abs()) * (1 - n + torch.tanh(self.p3.abs()) * n)
        others = self.p1.abs() ** exponent
        return nn.functional.pad(others, (1, 0), value=1.0)

    def penalty(self) -> Tensor:
        """Σ |p1|. In the loss, it switches off the masters that do not earn their place."""
        return self.p1.abs().sum()

    def _relative_sizes(self, sizes: Tensor, periodic: Tensor) -> Tensor:  # [structures] n
        ones = self.p1.new_ones(len(sizes))
        if self.largest <= self.smallest:
            return ones
        relative = (sizes.to(ones.dtype) - self.smallest) / (self.largest - self.smallest)
        # A periodic structure counts as large, so that a supercell is gated like its cell.
        return torch.where(periodic, ones, relative.clamp(0, 1))
