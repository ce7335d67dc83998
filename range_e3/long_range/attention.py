"""Attention between atoms and the masters of their structure.

Every atom meets every master, so a tensor axis replaces an edge list. In the formulas a row is an atom, the channels
are those of one head, and index 0 is the atom's structure.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from backbones.kernels import SHARED, Block, Kernel, Rows
from backbones.linear import HeadLinear, Linear, apply_linears
from range_e3.config import ModelConfig

STRUCTURE = 0


@dataclass(frozen=True)
class ScoreFormula:
    """a · σ(master + atom) for each master, then a · σ(own) for the self-loop."""

    masters: int
    heads: int
    smooth: bool
    self_loop: bool

    def __call__(self, rows: Rows) -> None:
        atom, direction = rows.read(0, (self.heads,)), rows.read(1, (self.heads,), at=SHARED)
        sums = [master + atom for master in rows.read(2, (self.masters, self.heads), at=STRUCTURE)]
        if self.self_loop:
            sums.append(rows.read(3, (self.heads,)))
        rows.add(0, rows.stack([direction * self.activate(rows, total) for total in sums]), channelwise=False)

    def activate(self, rows: Rows, block: Block) -> Block:
        return rows.silu(block) if self.smooth else block * 0.01 + rows.apply("relu", block) * 0.99


@dataclass(frozen=True)
class SoftmaxFormula:
    """Over an atom's choices. Here the channels are the heads."""

    choices: int

    def __call__(self, rows: Rows) -> None:
        scores = rows.read(0, (self.choices,))
        largest = scores[0]
        for score in scores[1:]:
            largest = largest + rows.apply("relu", score - largest)
        weights = rows.apply("exp", scores - largest)
        rows.add(0, weights * rows.apply("reciprocal", weights.sum(0)))


@dataclass(frozen=True)
class PoolFormula:
    """Σ_i α_Ii v_i."""

    masters: int
    heads: int

    def __call__(self, rows: Rows) -> None:
        weights = rows.read(0, (self.masters, self.heads), channelwise=False)
        rows.add(0, weights * rows.read(1, (self.heads,)), at=STRUCTURE)


@dataclass(frozen=True)
class MixFormula:
    """(1 + factor_i) Σ_I β_iI v_I + β_ii v_i; the factor and the self-loop are optional, in that order."""

    masters: int
    heads: int
    factor: bool
    self_loop: bool

    def __call__(self, rows: Rows) -> None:
        weights = rows.read(0, (self.masters + self.self_loop, self.heads), channelwise=False)
        mixed = (weights[: self.masters] * rows.read(1, (self.masters, self.heads), at=STRUCTURE)).sum(0)
        if self.factor:
            mixed = mixed * (rows.read(2, (self.heads,)) + 1)
        if self.self_loop:
            mixed = mixed + weights[self.masters] * rows.read(2 + self.factor, (self.heads,))
        rows.add(0, mixed)


class Scores(nn.Module):
    def __init__(self, config: ModelConfig, self_loop: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, config.master_channels))
        self.shape = (config.masters + self_loop, config.heads)
        formula = ScoreFormula(config.masters, config.heads, bool(config.smooth_scores), self_loop)
        self.kernel = Kernel(formula, config.master_channels // config.heads)
        self.scale = self.kernel.channels**-0.5

    def forward(
        self,
        structure: Tensor,  # [atoms]
        atoms: Tensor,  # [atoms, master_channels]
        masters: Tensor,  # [structures, masters, master_channels]
        *own: Tensor,  # [atoms, master_channels], for the self-loop
    ) -> Tensor:  # [atoms, masters + self-loop, heads]
        inputs = [atoms, self.weight * self.scale, masters, *own]
        return self.kernel(inputs, [(len(atoms), *self.shape)], [structure])[0]


def softmax_over_atoms(scores: Tensor, structure: Tensor, structures: int) -> Tensor:  # [atoms, masters, heads]
    if structures == 1:
        return scores.movedim(0, -1).softmax(-1).movedim(-1, 0)  # several times faster along the last axis
    zeros = scores.new_zeros(structures, *scores.shape[1:])
    index = structure[:, None, None].expand_as(scores)
    largest = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    weights = torch.exp(scores - largest.index_select(0, structure))
    return weights / zeros.index_add(0, structure, weights).index_select(0, structure)


class Aggregate(nn.Module):
    """Each master reads every atom of its structure."""

    def __init__(self, config: ModelConfig, channels: int, encoding: int) -> None:
        super().__init__()
        width = config.master_channels
        self.encoded_values = config.encoded_values
        self.query = Linear(width, width)
        self.key = Linear(channels + encoding, width)
        self.value = Linear(channels + encoding * bool(config.encoded_values), width)
        self.scores = Scores(config, self_loop=False)
        self.pool = Kernel(PoolFormula(config.masters, config.heads), width // config.heads)

    def forward(
        self,
        scalars: Tensor,  # [atoms, channels]
        encoded: Tensor,  # [atoms, channels + encoding]
        masters: Tensor,  # [structures, masters, master_channels]
        structure: Tensor,  # [atoms]
    ) -> tuple[Tensor, Tensor]:  # like `masters`; α [atoms, masters, heads]
        inputs = [masters, encoded, encoded if self.encoded_values else scalars]
        queries, keys, values = apply_linears([self.query, self.key, self.value], inputs)
        weights = softmax_over_atoms(self.scores(structure, keys, queries), structure, len(masters))
        return self.pool([weights, values], [masters.shape], [structure])[0], weights


class Broadcast(nn.Module):
    """Each atom reads the masters of its structure, and itself."""

    def __init__(self, config: ModelConfig, channels: int, encoding: int) -> None:
        super().__init__()
        width, heads = config.master_channels, config.heads
        self.heads, self.self_loop = heads, config.self_loop
        # With one thing to attend to, its weight is 1 and scores would be parameters without a gradient.
        self.has_choice = config.masters + config.self_loop > 1
        if self.has_choice:
            self.query = Linear(channels + encoding, width)
            self.key = HeadLinear(heads, width)
            self.scores = Scores(config, config.self_loop)
            self.softmax = Kernel(SoftmaxFormula(config.masters + config.self_loop), heads)
        if self.self_loop:
            self.own_key = Linear(channels, width)  # the paper's Q + K_self, which only ever act as a sum
            self.own_value = Linear(channels, width)
        self.value = HeadLinear(heads, width)
        self.factor = Linear(encoding, width) if encoding and config.encoded_values else None
        self.mix = Kernel(MixFormula(config.masters, heads, self.factor is not None, self.self_loop), width // heads)

    def forward(
        self,
        scalars: Tensor,  # [atoms, channels]
        encoding: Tensor,  # [atoms, encoding]
        encoded: Tensor,  # [atoms, channels + encoding]
        masters: Tensor,  # [structures, masters, master_channels]
        gate: Tensor | None,  # [structures, masters, 1]
        structure: Tensor,  # [atoms]
    ) -> tuple[Tensor, Tensor]:  # [atoms, master_channels]; β [atoms, masters + self-loop, heads]
        sources = {"query": encoded, "own_key": scalars, "factor": encoding, "own_value": scalars}
        present = {name: linear for name in sources if (linear := self._modules.get(name)) is not None}
        mapped = dict(
            zip(present, apply_linears(list(present.values()), [sources[name] for name in present]), strict=True)
        )
        if self.has_choice:
            own = [mapped.pop("own_key")] if self.self_loop else []
            scores = self.scores(structure, mapped.pop("query"), self.key(masters), *own)
            (weights,) = self.softmax([scores], [scores.shape])
        else:
            weights = scalars.new_ones(len(scalars), 1, self.heads)
        inputs = [weights, self.value(masters) if gate is None else self.value(masters) * gate, *mapped.values()]
        return self.mix(inputs, [(len(scalars), masters.shape[-1])], [structure])[0], weights
