"""Tables for radial functions that depend on a pair's elements. Each is fitted when a batch first needs it."""

from functools import lru_cache
from itertools import combinations_with_replacement, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backbones.base import Backbone
from backbones.layers.embedding import Embedding, StackedTables, mean_radii
from backbones.layers.nonlinear import ElementRadial
from backbones.layers.spline import DEGREE
from backbones.layers.tables import RadialBasis, embedding_of, exact_copy, fit_tables
from backbones.linear import Affine, Linear

MOST_TABLES = 64  # for one batch, of a few MB each at the released sizes; with more, the batch runs the networks
KEPT_FITS = 512  # pairs of elements; a fit is about a tenth of the size of its tables
KEPT_STACKS = 2  # sets of elements


def depends_on_elements(backbone: Backbone) -> bool:
    """Whether its radial functions do, so that one table cannot serve all pairs."""
    modules = list(backbone.modules())
    reads_radii = any(isinstance(module, Embedding) and module.radii is not None for module in modules)
    reads_species = any(isinstance(module, ElementRadial) for module in modules)
    return reads_radii or reads_species


class PairTables:
    """The radial networks of `backbone` as they are now, for any pair of elements. A copy starts without fits.

    A pair's table depends on that pair alone, so no result depends on the batches before.
    """

    def __init__(self, backbone: Backbone) -> None:
        embedding = embedding_of(backbone)
        self.elements = len(embedding.weight)
        self.basis = RadialBasis(embedding)
        self.radii = None if embedding.radii is None else embedding.radii.cpu().double()
        networks = map(backbone.get_submodule, backbone.radial_networks())
        self.networks = {network: _NarrowNetwork(network) for network in networks}
        self.reads_species = any(isinstance(network, ElementRadial) for network in self.networks)
        self._start_caches()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_fits", "_stacks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_caches()

    def stacked(self, species: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> StackedTables | None:
        """For every pair of these `species`. None if they are too many, or if a table misses the tolerance."""
        return self._stacks(species, dtype, device)

    def _start_caches(self) -> None:
        self._fits = lru_cache(KEPT_FITS)(self._fit)
        self._stacks = lru_cache(KEPT_STACKS)(self._stack)

    @torch.inference_mode(False)  # autograd must be able to save the tables, whoever asked first
    def _stack(self, species: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> StackedTables | None:
        pairs = list(product(species, repeat=2) if self.reads_species else combinations_with_replacement(species, 2))
        if len(pairs) > MOST_TABLES:
            return None
        spans = np.zeros((self.elements, self.elements, 2), np.int64)
        parts: dict[nn.Module, list[Tensor]] = {network: [] for network in self.networks}
        first_row = 0
        for first, second in pairs:
            fits = self._fits(first, second)
            if fits is None:
                return None
            for (network, narrow), fit in zip(self.networks.items(), fits, strict=True):
                parts[network].append(narrow.widened(fit).to(dtype))
            rows = len(fits[0])
            spans[first, second] = first_row, rows - DEGREE
            if not self.reads_species:
                spans[second, first] = spans[first, second]
            first_row += rows
        coefficients = {network: torch.cat(tables).to(device) for network, tables in parts.items()}
        return StackedTables(coefficients, torch.from_numpy(spans).to(device))

    def _fit(self, first: int, second: int) -> list[np.ndarray] | None:
        def radial(u: np.ndarray) -> list[np.ndarray]:
            species = [torch.full(u.shape, first), torch.full(u.shape, second)]
            basis = self.basis(u, None if self.radii is None else mean_radii(self.radii, *species))
            inputs = [basis, *species] if self.reads_species else [basis]
            return [narrow.network(*inputs).numpy() for narrow in self.networks.values()]

        return fit_tables(radial, self.basis)


class _NarrowNetwork:
    """A radial network whose last matrix W = L Qᵀ is replaced by L, which has no more outputs than inputs.

    That makes a fit far cheaper. Q has orthonormal columns, so the fit's relative error is that of the whole network.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = exact_copy(network)
        last = [module for module in self.network.modules() if isinstance(module, Linear)][-1]
        self.Q, L_transposed = torch.linalg.qr(last.weight.T)
        last.weight = nn.Parameter(L_transposed.T.contiguous(), requires_grad=False)
        self.bias: Tensor | float = 0.0
        if isinstance(last, Affine):
            self.bias = last.gain * last.bias
            last.bias = nn.Parameter(last.bias.new_zeros(len(L_transposed)), requires_grad=False)

    def widened(self, fit: np.ndarray) -> Tensor:  # [rows, narrow outputs] → [rows, weights]
        """The table of the whole network. B-splines sum to 1, so a bias adds to every coefficient."""
        return torch.from_numpy(fit) @ self.Q.T + self.bias
