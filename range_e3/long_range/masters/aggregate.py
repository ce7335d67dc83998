"""Each master reads the atoms of its fragment, and those of near fragments."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from backbones.kernels import Kernel, Rows
from backbones.linear import Linear, apply_linears
from range_e3.long_range.masters.options import RangeOptions
from range_e3.long_range.masters.scores import Scores, bounded
from range_e3.long_range.masters.sharing import Sharing

SCORE_BOUND = 5.0  # one atom can outweigh 22,000 others, but no fragment swamps another through a faint link


@dataclass(frozen=True)
class WeightFormula:
    """p_Ii = exp(s_Ii), and their sum over a fragment. A row is an atom, and the channels are the heads."""

    masters: int
    bounded: bool

    def __call__(self, rows: Rows) -> None:
        scores = rows.read("scores", (self.masters, 1))
        if self.bounded:
            scores = bounded(rows, scores, SCORE_BOUND)
        weights = rows.apply("exp", scores)
        rows.add("weights", weights)
        rows.add("totals", weights, at="fragment")


@dataclass(frozen=True)
class PoolFormula:
    """Σ_i p_Ii v_i over a fragment. A row is an atom, and the channels are those of one head."""

    masters: int
    heads: int

    def __call__(self, rows: Rows) -> None:
        weights = rows.read("weights", (self.masters, self.heads), channelwise=False)
        rows.add("sums", weights * rows.read("values", (self.heads,)), at="fragment")


@dataclass(frozen=True)
class RatioFormula:
    """Sums over their head's total. A row is one master of a fragment, and the channels are those of one head."""

    components: tuple[int, ...]  # empty for scalars
    heads: int

    def __call__(self, rows: Rows) -> None:
        for_every_component = (1,) * len(self.components)
        totals = rows.read("totals", (*for_every_component, self.heads), channelwise=False)
        sums = rows.read("sums", (*self.components, self.heads))
        rows.add("means", sums * rows.apply("reciprocal", totals))


class Alpha(NamedTuple):
    """The attention of the masters of fragment A: α_Ii = Γ_AB p_Ii / Σ_C Γ_AC Σ_{j in C} p_Ij, for an atom i in B."""

    weights: Tensor  # [atoms, masters, heads] p
    totals: Tensor  # [fragments × masters, heads] the denominator
    sharing: Sharing


class Average(nn.Module):
    """Σ_i α_Ii v_i, from each fragment's own Σ_i p_Ii v_i. A value has `channels`, and a tensor also `components`."""

    def __init__(self, options: RangeOptions, channels: int, components: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.kernel = Kernel(RatioFormula(components, options.heads), channels // options.heads)

    def forward(self, sums: Tensor, alpha: Alpha) -> Tensor:  # [fragments, masters, *components, channels] both
        shared = alpha.sharing.share(sums).flatten(0, 1)
        return self.kernel(sums=shared, totals=alpha.totals)["means"].view_as(sums)


class Aggregate(nn.Module):
    """The masters' attention over atoms, which have `channels` scalars h_i and `encoding_width` numbers e_i."""

    def __init__(self, options: RangeOptions, channels: int, encoding_width: int) -> None:
        super().__init__()
        width = options.master_channels
        self.encoded_values = options.encoded_values
        self.bounded = bool(options.bounded_scores)
        self.query = Linear(width, width)  # Q
        self.key = Linear(channels + encoding_width, width)  # K and E
        self.value = Linear(channels + encoding_width if self.encoded_values else channels, width)  # V and E_v
        self.scores = Scores(options, self_loop=False)
        self.weigh = Kernel(WeightFormula(options.masters, self.bounded), options.heads)
        self.pool = Kernel(PoolFormula(options.masters, options.heads), width // options.heads)
        self.average = Average(options, width)

    def forward(
        self,
        scalars: Tensor,  # [atoms, channels] h_i
        encoded: Tensor,  # [atoms, channels + encoding] h_i and e_i
        masters: Tensor,  # [fragments, masters, master_channels] H_I
        sharing: Sharing,
    ) -> tuple[Tensor, Alpha]:  # the first like `masters`
        """Σ_i α_Ii (V h_i + E_v e_i), from the scores a · σ(Q H_I + K h_i + E e_i)."""
        value_inputs = encoded if self.encoded_values else scalars
        queries, keys, values = apply_linears([self.query, self.key, self.value], [masters, encoded, value_inputs])
        scores = self.scores(atoms=keys, masters=queries, fragment=sharing.fragment)
        if not self.bounded:
            scores = scores - _largest(scores.detach(), sharing)  # or the exponential could overflow

        weighed = self.weigh(len(sharing), scores=scores, fragment=sharing.fragment)
        totals = sharing.share(weighed["totals"]).flatten(0, 1)
        alpha = Alpha(weighed["weights"], totals, sharing)
        pooled = self.pool(len(sharing), weights=alpha.weights, values=values, fragment=sharing.fragment)
        return self.average(pooled["sums"], alpha), alpha


def _largest(scores: Tensor, sharing: Sharing) -> Tensor:  # [atoms, masters, heads] both
    """The largest score in each atom's fragment."""
    if len(sharing) == 1:
        return scores.amax(0)
    index = sharing.fragment[:, None, None].expand_as(scores)
    zeros = scores.new_zeros(len(sharing), *scores.shape[1:])
    largest = zeros.scatter_reduce(0, index, scores, "amax", include_self=False)
    return sharing.to_atoms(largest)
