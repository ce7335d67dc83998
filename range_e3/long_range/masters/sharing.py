"""Which atoms a set of masters belongs to, and how near fragments share theirs.

Each fragment has its own masters. A link between two fragments has a conductance g that is zero at the reach and as
good as infinite where they join. Sums over atoms pass through Γ = (diag(n) + Laplacian(g))⁻¹, so distant fragments keep
their own, and nothing jumps when two merge.
"""

from functools import cached_property

import torch
from torch import Tensor

from data_lmdb import Batch, Fragments
from range_e3.long_range.masters.network import Network, build_network

LARGEST_CONDUCTANCE = 1e12  # two fragments then differ by n / 1e12, and float64 still resolves that difference


def conductance(length: Tensor, joining: float, reach: float) -> Tensor:  # [links] both
    """g = ((1 - t) / t)⁴, with t = (r - joining) / (reach - joining) for a link of `length` r."""
    t = ((length - joining) / (reach - joining)).clamp(0, 1)
    return (1 - t) ** 4 / (t**4 + 1 / LARGEST_CONDUCTANCE)


class Sharing:
    """The `fragments` of `batch`, and the sums over them. Without `fragments`, each structure counts as one."""

    def __init__(self, batch: Batch, fragments: Fragments | None) -> None:
        self.fragments = fragments
        self.fragment = batch.structure if fragments is None else fragments.of_atom  # [atoms]
        self.sizes = batch.sizes if fragments is None else fragments.sizes  # [fragments] n
        self.links = None if fragments is None else fragments.links
        if fragments is not None and self.links is not None:
            pairs = self.links.pairs
            self.first = self.fragment[pairs.first]  # [links] the fragment at each end
            self.second = self.fragment[pairs.second]
            length = pairs.vectors(batch).norm(dim=1) / self.links.unit
            self.conductance = conductance(length, fragments.joining, fragments.reach)  # [links] g

    def __len__(self) -> int:
        return len(self.sizes)

    def sum(self, values: Tensor) -> Tensor:  # [atoms, columns] → [fragments, columns]
        """Of `values` over each fragment's own atoms."""
        if len(self) == 1:
            return values.sum(0, keepdim=True)
        return values.new_zeros(len(self), values.shape[1]).index_add(0, self.fragment, values)

    def to_atoms(self, values: Tensor) -> Tensor:  # [fragments, ...] → [atoms or 1, ...]
        """For each atom, its fragment's row of `values`. A single row is left to broadcast."""
        return values if len(self) == 1 else values.index_select(0, self.fragment)

    def share(self, sums: Tensor) -> Tensor:  # [fragments, ...] both
        """Σ_B Γ_AB sums_B, up to a factor for each fragment. Use it in a ratio, where that factor cancels."""
        if self.links is None:
            return sums
        shared = self._gamma.solve(sums.flatten(1).double())
        return shared.to(sums.dtype).view_as(sums)

    def spread(self, sums: Tensor) -> Tensor:  # [fragments, columns] → [atoms or 1, columns], float64
        """Σ_B Γ_AB sums_B for each atom of fragment A. Over all atoms this adds up to the total of `sums`."""
        per_atom = sums / self.sizes[:, None] if self.links is None else self._gamma.solve(sums)
        return self.to_atoms(per_atom)

    @cached_property
    def _gamma(self) -> Network:
        return self.network(self.sizes.double(), self.conductance)

    def network(self, grounding: Tensor, conductance: Tensor) -> Network:  # [fragments], [links]
        """The solver of diag(`grounding`) + Laplacian(`conductance`) over these links."""
        assert self.links is not None
        return build_network(grounding, conductance, self.first, self.second, self.links)

    def to_both_ends(self, at_first: Tensor, at_second: Tensor) -> Tensor:  # [links, columns] both
        """The sums [fragments, columns] of what the links give to the fragments at their ends."""
        zeros = torch.zeros(len(self), at_first.shape[1], dtype=at_first.dtype, device=at_first.device)
        return zeros.index_add(0, self.first, at_first).index_add(0, self.second, at_second)
