"""Look at the attention weights while a model runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from range_e3.long_range.masters.aggregate import Alpha
from range_e3.long_range.masters.block import Range, RangeState


class BlockAttention:
    alpha: Alpha
    beta: Tensor  # [atoms, masters + self-loop, heads]
    state: RangeState

    def mean_alpha(self) -> Tensor:  # [atoms, masters, heads]
        """Σ_A (n_A / N) α_Ii of fragment A, for a batch of one structure. Γ is symmetric, so it is one more sharing."""
        weights, totals, sharing = self.alpha
        factors = sharing.share(sharing.sizes[:, None, None] / totals) / len(weights)
        return weights * sharing.to_atoms(factors)

    def heard(self) -> Tensor:  # [atoms, masters, heads]
        """λ_I β_iI."""
        beta, gate = self.beta[:, : self.state.masters.shape[1]], self.state.gate
        return beta if gate is None else beta * self.state.sharing.to_atoms(gate)


@contextmanager
def recorded_attention(masters: Range) -> Iterator[dict[int, BlockAttention]]:
    """By layer; filled by the model's next call."""

    def record(attention: BlockAttention, name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        setattr(attention, name, outputs[1])

    found = {int(layer): BlockAttention() for layer in masters.blocks}
    with ExitStack() as hooks:
        for layer, attention in found.items():
            block = masters.blocks[str(layer)]
            for part, name in (("aggregate", "alpha"), ("broadcast", "beta"), ("", "state")):
                hooks.enter_context(block.get_submodule(part).register_forward_hook(partial(record, attention, name)))
        yield found
