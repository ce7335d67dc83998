"""Attention scores between atoms and the masters of their fragment.

Every atom meets every master, so a tensor axis replaces an edge list. In the formulas a row is an atom.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from backbones.kernels import SHARED, Block, Kernel, Rows
from range_e3.long_range.masters.options import RangeOptions

LEAK = 0.01  # the slope of LeakyReLU below zero


def bounded(rows: Rows, scores: Block, bound: float) -> Block:
    """b tanh(s / b), for the `scores` s and the `bound` b."""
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
        terms = [a * self.activate(rows, argument) for argument in arguments]
        rows.add("scores", rows.stack(terms), channelwise=False)  # summed over the head's channels

    def activate(self, rows: Rows, block: Block) -> Block:
        """SiLU, or the published LeakyReLU."""
        if self.smooth:
            return rows.silu(block)
        return block * LEAK + rows.apply("relu", block) * (1 - LEAK)


class Scores(nn.Module):
    """s = a · σ(atom + master) in each head. With `self_loop`, a last score is a · σ(own)."""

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
