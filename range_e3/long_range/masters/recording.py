"""Look at the attention weights while a model runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from range_e3.long_range.masters.aggregate import Alpha
from range_e3.long_range.masters.block import Range, RangeState


class BlockAttention:
    """What one block computed in the model's last call."""

    alpha: Alpha
    beta: Tensor  # [atoms, masters + self-loop, heads]
    state: RangeState

    def mean_alpha(self) -> Tensor:  # [atoms, masters, heads]
        """Σ_A (n_A / N) α_Ii of fragment A, for a batch of one structure. Γ is symmetric, so it is one more sharing."""
        weights, totals, sharing = self.alpha
        atoms, masters, heads = weights.shape
        totals = totals.view(-1, masters, heads)
        factors = sharing.share(sharing.sizes[:, None, None] / totals) / atoms
        return weights * sharing.to_atoms(factors)

    def heard(self) -> Tensor:  # [atoms, masters, heads]
        """λ_I β_iI."""
        _, masters, _ = self.state.masters.shape
        beta = self.beta[:, :masters]  # without the self-loop
        if self.state.gate is None:
            return beta
        return beta * self.state.sharing.to_atoms(self.state.gate)


@contextmanager
def recorded_attention(masters: Range) -> Iterator[dict[int, BlockAttention]]:
    """The attention of each block of `masters`, by layer. The model's next call fills it."""
    found = {int(layer): BlockAttention() for layer in masters.blocks}
    with ExitStack() as hooks:
        for layer, attention in found.items():
            block = masters.blocks[str(layer)]
            sources = {"alpha": block.aggregate, "beta": block.broadcast, "state": block}
            for name, module in sources.items():
                assert isinstance(module, nn.Module)
                hooks.enter_context(module.register_forward_hook(partial(_record, attention, name)))
        yield found


def _record(attention: BlockAttention, name: str, module: nn.Module, inputs: Any, outputs: tuple[Any, Any]) -> None:
    """Each of the watched modules returns its update, and then what is wanted here."""
    _, wanted = outputs
    setattr(attention, name, wanted)
