"""Sums over pairs whose weights are a function of the distance."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from backbones.kernels.formula import Formula
from backbones.kernels.kernel import Kernel
from backbones.layers.spline import TABLE_ROWS, Tabulated

BOTH_WAYS = (("first", "second", 1), ("second", "first", -1))  # sender, receiver, and the sign of the vector between
CHUNK_PAIRS = 100_000
MOST_CHUNKS = 16  # each chunk returns a sum for every atom, so more of them would make the time quadratic


class PairInputs(NamedTuple):
    first: Tensor  # [pairs]
    second: Tensor  # [pairs]
    harmonics: Tensor  # [pairs, (degree + 1)²], of the vector from first to second
    radial_basis: Tensor  # [pairs, functions]; for tables, the B-splines
    table_rows: Sequence[Tensor] = ()  # each [pairs]: the row that each B-spline multiplies


class RadialTable(nn.Module):
    """Stands in for a radial network."""

    coefficients: Tensor  # [intervals + spline degree, weights]

    def __init__(self, coefficients: Tensor) -> None:
        super().__init__()
        self.register_buffer("coefficients", coefficients)


class PairKernel(nn.Module):
    """The formula reads "radial" and "harmonics" of the pairs, and tensors of the atoms at "first" and "second"."""

    def __init__(self, formula: Formula, channels: int) -> None:
        super().__init__()
        self.exact, self.tabulated = Kernel(formula, channels), Kernel(Tabulated(formula), channels)

    def forward(self, radial: nn.Module, pairs: PairInputs, atoms: int, **of_atoms: Tensor | None) -> dict[str, Tensor]:
        def part(first: Tensor, second: Tensor, harmonics: Tensor, basis: Tensor, *rows: Tensor) -> dict[str, Tensor]:
            operands = {"first": first, "second": second, "harmonics": harmonics, **of_atoms}
            if isinstance(radial, RadialTable):
                table_rows = dict(zip(TABLE_ROWS, rows, strict=True))
                return self.tabulated(atoms, table=radial.coefficients, splines=basis, **table_rows, **operands)
            return self.exact(atoms, radial=radial(basis), **operands)

        columns = (*pairs[:4], *pairs.table_rows)
        stores_nothing = isinstance(radial, RadialTable) and self.tabulated.back_end(pairs.harmonics)
        if stores_nothing or len(pairs.first) <= CHUNK_PAIRS:
            return part(*columns)
        # The backward pass computes each chunk again, so only one chunk's radial weights exist at a time.
        count = min(ceil(len(pairs.first) / CHUNK_PAIRS), MOST_CHUNKS)
        totals: dict[str, Tensor] = {}
        for chunk in zip(*(column.chunk(count) for column in columns), strict=True):
            sums = checkpoint(part, *chunk, use_reentrant=False, preserve_rng_state=False)
            totals = {name: totals[name] + more for name, more in sums.items()} if totals else sums
        return totals
