"""Attention scores between atoms and the masters of their fragment.

Every atom meets every master, so a tensor axis replaces an edge list. In the formulas a row is an atom.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from backbones.kernels import SHARED, Block, Kernel, Rows
from range_e3.long_range.masters.options import RangeOptions


def bounded(rows: Rows, scores: Block, bound: float) -> Block:
    """b tanh(s / b)."""
    return rows.tanh(scores * (1 / bound)) * bound


@dataclass(frozen=True)
class ScoreFormula:
    """a · σ(master + atom) for each master, then a · σ(own) for the self-loop. The channels are those of one head."""

    masters: int
    heads: int
    smooth: bool
    self_loop: bool

    def __call__(self, rows: Rows) -> None:
        atom = rows.read("atoms", (self.heads,))
        a = rows.read("a", (self.heads,), at=SHARED)
        arguments = [master + atom for master in rows.read("masters", (self.masters, self.heads), at="fragment")]
        if self.self_loop:
            arguments.append(rows.read("own", (self.heads,)))
        rows.add("scores", rows.stack([a * self.activate(rows, argument) for argument in arguments]), channelwise=False)

    def activate(self, rows: Rows, block: Block) -> Block:
        """SiLU, or the published LeakyReLU."""
        return rows.silu(block) if self.smooth else block * 0.01 + rows.apply("relu", block) * 0.99


class Scores(nn.Module):
    def __init__(self, options: RangeOptions, self_loop: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, options.master_channels))
        formula = ScoreFormula(options.masters, options.heads, bool(options.smooth_scores), self_loop)
        self.kernel = Kernel(formula, options.master_channels // options.heads)
        self.scale = self.kernel.channels**-0.5

    def forward(
        self,
        atoms: Tensor,  # [atoms, master_channels]
        masters: Tensor,  # [fragments, masters, master_channels]
        fragment: Tensor,  # [atoms]
        own: Tensor | None = None,  # [atoms, master_channels], for the self-loop
    ) -> Tensor:  # [atoms, masters + self-loop, heads]
        a = self.weight * self.scale
        return self.kernel(atoms=atoms, masters=masters, own=own, a=a, fragment=fragment)["scores"]
