"""Weights that switch masters on as structures grow, and keep them from all learning the same thing."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class SizeGate(nn.Module):
    """λ_1 = 1, and for the others λ = |p1| ^ |A (1 - n) + A tanh|p3| n| with A = 1 + |p2|."""

    def __init__(self, masters: int, atom_range: Sequence[int]) -> None:
        super().__init__()
        self.smallest, self.largest = atom_range
        self.p1 = nn.Parameter(0.5 + 0.1 * torch.randn(masters - 1))
        self.p2 = nn.Parameter(torch.full((masters - 1,), 4.0))
        self.p3 = nn.Parameter(torch.full((masters - 1,), 2.0))

    def forward(self, sizes: Tensor, periodic: Tensor) -> Tensor:  # [structures] both → [structures, masters]
        n = self.p1.new_ones(len(sizes))
        if self.largest > self.smallest:
            relative = (sizes.to(n.dtype) - self.smallest) / (self.largest - self.smallest)
            # A periodic structure counts as large, so that a supercell is gated like its cell.
            n = torch.where(periodic, n, relative.clamp(0, 1))
        exponent = (1 + self.p2.abs()) * (1 - n[:, None] + torch.tanh(self.p3.abs()) * n[:, None])
        return nn.functional.pad(self.p1.abs() ** exponent, (1, 0), value=1.0)

    def penalty(self) -> Tensor:
        return self.p1.abs().sum()
