"""Sums over pairs whose weights are a function of the distance."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from backbones.kernels.formula import Formula
from backbones.kernels.kernel import Kernel
from backbones.kernels.spline import Tabulated

FIRST, SECOND = 0, 1
BOTH_WAYS = ((FIRST, SECOND, 1), (SECOND, FIRST, -1))  # sender, receiver, and the sign of the vector between them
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
    """The formula's inputs are the radial weights, the harmonics, and then `atom_inputs` tensors of the atoms."""

    def __init__(self, formula: Formula, channels: int, atom_inputs: int) -> None:
        super().__init__()
        self.exact, self.tabulated = Kernel(formula, channels), Kernel(Tabulated(formula, 2 + atom_inputs), channels)

    def forward(
        self, radial: nn.Module, pairs: PairInputs, atoms: Sequence[Tensor], shapes: Sequence[Sequence[int]]
    ) -> Sequence[Tensor]:
        def part(first: Tensor, second: Tensor, harmonics: Tensor, basis: Tensor, *rows: Tensor) -> Sequence[Tensor]:
            if isinstance(radial, RadialTable):
                return self.tabulated([radial.coefficients, harmonics, *atoms, basis], shapes, [first, second, *rows])
            return self.exact([radial(basis), harmonics, *atoms], shapes, [first, second])

        columns = (*pairs[:4], *pairs.table_rows)
        stores_nothing = isinstance(radial, RadialTable) and self.tabulated.back_end(pairs.harmonics)
        if stores_nothing or len(pairs.first) <= CHUNK_PAIRS:
            return part(*columns)
        # The backward pass computes each chunk again, so only one chunk's radial weights exist at a time.
        count, totals = min(ceil(len(pairs.first) / CHUNK_PAIRS), MOST_CHUNKS), None
        for chunk in zip(*(column.chunk(count) for column in columns), strict=True):
            sums = checkpoint(part, *chunk, use_reentrant=False, preserve_rng_state=False)
            totals = sums if totals is None else [total + more for total, more in zip(totals, sums, strict=True)]
        assert totals is not None
        return totals
