"""Each atom reads the masters of its fragment, and itself."""

from dataclasses import dataclass

from torch import Tensor, nn

from backbones.kernels import Kernel, Rows
from backbones.linear import HeadLinear, Linear, apply_linears
from range_e3.long_range.masters.options import RangeOptions
from range_e3.long_range.masters.scores import Scores, bounded

SCORE_BOUND = 2.0  # two choices differ by a factor of 55 at most, so training cannot switch a master off


@dataclass(frozen=True)
class SoftmaxFormula:
    """β over an atom's choices. A row is an atom, and the channels are the heads."""

    choices: int
    bounded: bool

    def __call__(self, rows: Rows) -> None:
        scores = rows.read("scores", (self.choices, 1))
        if self.bounded:
            scores = bounded(rows, scores, SCORE_BOUND)
        else:  # less the largest, or the exponential could overflow
            largest = scores[0]
            for score in scores[1:]:
                largest = largest + rows.apply("relu", score - largest)  # the greater of the two
            scores = scores - largest
        weights = rows.apply("exp", scores)
        rows.add("beta", weights * rows.apply("reciprocal", weights.sum(0)))


@dataclass(frozen=True)
class MixFormula:
    """(1 + factor_i) Σ_I β_iI v_I + β_ii own_i. A row is an atom, and the channels are those of one head."""

    masters: int
    heads: int
    factor: bool
    self_loop: bool

    def __call__(self, rows: Rows) -> None:
        choices = self.masters + 1 if self.self_loop else self.masters
        beta = rows.read("beta", (choices, self.heads), channelwise=False)
        values = rows.read("values", (self.masters, self.heads), at="fragment")
        message = (beta[: self.masters] * values).sum(0)
        if self.factor:
            message = message * (rows.read("factor", (self.heads,)) + 1)
        if self.self_loop:
            message = message + beta[self.masters] * rows.read("own", (self.heads,))
        rows.add("message", message)


class Broadcast(nn.Module):
    """The attention of atoms, which have `channels` scalars h_i and `encoding_width` numbers e_i, over their choices.

    The choices are the masters and the self-loop. β is the softmax over them of the scores

        s_iI = a · σ(Q h_i + H_I K + E e_i)      s_ii = a · σ(K_self h_i).
    """

    def __init__(self, options: RangeOptions, channels: int, encoding_width: int) -> None:
        super().__init__()
        width = options.master_channels
        heads = options.heads
        choices = options.masters + 1 if options.self_loop else options.masters
        self.heads = heads
        # With one choice, its weight is 1 and scores would be parameters without a gradient.
        self.query = Linear(channels + encoding_width, width) if choices > 1 else None  # Q and E
        self.key = HeadLinear(heads, width) if choices > 1 else None  # K
        if choices > 1:
            self.scores = Scores(options, options.self_loop)
            self.softmax = Kernel(SoftmaxFormula(choices, bool(options.bounded_scores)), heads)
        # own_key is the paper's Q + K_self, which only ever act as a sum.
        self.own_key = Linear(channels, width) if options.self_loop else None
        self.own_value = Linear(channels, width) if options.self_loop else None  # V_self
        self.value = HeadLinear(heads, width)  # V
        has_factor = encoding_width > 0 and bool(options.encoded_values)
        self.factor = Linear(encoding_width, width) if has_factor else None  # E_b
        formula = MixFormula(options.masters, heads, factor=has_factor, self_loop=options.self_loop)
        self.mix = Kernel(formula, width // heads)

    def forward(
        self,
        scalars: Tensor,  # [atoms, channels] h_i
        encoding: Tensor,  # [atoms, encoding] e_i
        encoded: Tensor,  # [atoms, channels + encoding] both
        masters: Tensor,  # [fragments, masters, master_channels] H_I
        gate: Tensor | None,  # [fragments, masters, 1] λ_I
        fragment: Tensor,  # [atoms]
    ) -> tuple[Tensor, Tensor]:  # m_i [atoms, master_channels]; β [atoms, masters + self-loop, heads]
        """m_i = (1 + E_b e_i) Σ_I λ_I β_iI H_I V + β_ii V_self h_i."""
        queries, own_keys, factor, own_values = apply_linears(
            [self.query, self.own_key, self.factor, self.own_value], [encoded, scalars, encoding, scalars]
        )
        keys, values = apply_linears([self.key, self.value], [masters, masters])
        if queries is None:
            beta = scalars.new_ones(len(scalars), 1, self.heads)
        else:
            scores = self.scores(atoms=queries, masters=keys, own=own_keys, fragment=fragment)
            beta = self.softmax(scores=scores)["beta"]

        if gate is not None:
            values = values * gate
        mixed = self.mix(beta=beta, values=values, factor=factor, own=own_values, fragment=fragment)
        return mixed["message"], beta
