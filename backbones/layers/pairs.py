"""Sums over pairs whose weights are a function of the distance."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from backbones.kernels import Formula, Kernel
from backbones.layers.spline import TABLE_ROWS, Tabulated

CHUNK_PAIRS = 100_000
MOST_CHUNKS = 16  # each chunk returns a sum for every atom, so more of them would make the time quadratic


class Way(NamedTuple):
    """One of the two messages of a pair."""

    sender: str  # the name of the index
    receiver: str
    sign: int  # of the pair's vector, to make it point from the sender to the receiver


BOTH_WAYS = (Way("first", "second", 1), Way("second", "first", -1))
ONE_WAY = BOTH_WAYS[:1]  # for a list that has each pair in both orders


class PairInputs(NamedTuple):
    """The pairs within the cutoff, as a network sees them."""

    first: Tensor  # [pairs]
    second: Tensor  # [pairs]
    harmonics: Tensor  # [pairs, (degree + 1)²], of the vector from first to second
    radial_basis: Tensor  # [pairs, functions]; for tables, the B-splines
    table_rows: Sequence[Tensor] = ()  # each [pairs]: the row that each B-spline multiplies
    tables: Mapping[nn.Module, Tensor] | None = None  # for each radial network, if they go by pair of elements
    species: Sequence[Tensor] = ()  # each [pairs]: of the first and the second atom, if radial networks read them


class RadialTable(nn.Module):
    """Stands in for a radial network, as the `coefficients` of its B-splines."""

    coefficients: Tensor  # [intervals + spline degree, weights]

    def __init__(self, coefficients: Tensor) -> None:
        super().__init__()
        self.register_buffer("coefficients", coefficients)


class PairKernel(nn.Module):
    """A `Kernel` whose rows are pairs. It runs the radial network too, or looks its table up.

    `formula` reads "radial" and "harmonics" of the pairs. It reads and writes tensors of the atoms at "first" and
    "second".
    """

    def __init__(self, formula: Formula, channels: int) -> None:
        super().__init__()
        self.exact = Kernel(formula, channels, unsorted="second")  # pairs come sorted by their first atom
        self.tabulated = Kernel(Tabulated(formula), channels, unsorted="second")

    def forward(self, radial: nn.Module, pairs: PairInputs, atoms: int, **of_atoms: Tensor | None) -> dict[str, Tensor]:
        """The formula's outputs, each with a row for each of the `atoms`. `of_atoms` are its other inputs."""
        table = _table_of(radial, pairs)
        is_table = table is not None

        def sums_of(first: Tensor, second: Tensor, harmonics: Tensor, basis: Tensor, *indices: Tensor) -> dict:
            operands = {"first": first, "second": second, "harmonics": harmonics, **of_atoms}
            if is_table:
                table_rows = dict(zip(TABLE_ROWS, indices, strict=True))
                return self.tabulated(atoms, table=table, splines=basis, **table_rows, **operands)
            return self.exact(atoms, radial=radial(basis, *indices), **operands)

        indices = pairs.table_rows if is_table else pairs.species
        columns = (pairs.first, pairs.second, pairs.harmonics, pairs.radial_basis, *indices)
        stores_no_weights = is_table and self.tabulated.back_end(pairs.harmonics) is not None
        if stores_no_weights or len(pairs.first) <= CHUNK_PAIRS:
            return sums_of(*columns)

        # The backward pass computes each chunk again, so only one chunk's radial weights exist at a time.
        count = min(ceil(len(pairs.first) / CHUNK_PAIRS), MOST_CHUNKS)
        chunks = zip(*(column.chunk(count) for column in columns), strict=True)
        totals: dict[str, Tensor] = {}
        for chunk in chunks:
            sums = checkpoint(sums_of, *chunk, use_reentrant=False, preserve_rng_state=False)
            totals = {name: totals[name] + sums[name] for name in sums} if totals else sums
        return totals


def _table_of(radial: nn.Module, pairs: PairInputs) -> Tensor | None:
    if pairs.tables is not None:
        return pairs.tables[radial]
    return radial.coefficients if isinstance(radial, RadialTable) else None
