"""The equivariant convolution: a_i = Σ_j R(|r_ij|) · (h_j ⊗ Y(r_ij)), with one radial weight per path and channel."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from e3nn.o3 import Irrep
from torch import Tensor, nn

from backbones.kernels.formula import Block, Rows
from backbones.layers.coupling import couple
from backbones.layers.pairs import BOTH_WAYS, PairInputs, PairKernel


class Path(NamedTuple):
    source: Irrep
    edge_degree: int
    target: Irrep


def convolution_paths(sources: Iterable[Irrep], edge_degree: int, targets: Iterable[Irrep]) -> tuple[Path, ...]:
    targets = set(targets)
    return tuple(
        Path(source, l, target)
        for source in sources
        for l in range(edge_degree + 1)
        for target in source * Irrep(l, (-1) ** l)
        if target in targets
    )


@dataclass(frozen=True)
class ConvolutionFormula:
    """One row is one pair. Its two messages share the radial weights, and Y(-r) = (-1)^l Y(r)."""

    paths: tuple[Path, ...]
    sources: tuple[Irrep, ...]
    targets: tuple[Irrep, ...]
    harmonics: int

    def __call__(self, rows: Rows) -> None:
        radial = rows.read("radial", (len(self.paths),))
        harmonics = rows.read("harmonics", (self.harmonics,), channelwise=False)
        for sender, receiver, direction in BOTH_WAYS:
            features = {irrep: rows.read(str(irrep), (irrep.dim,), at=sender) for irrep in self.sources}
            messages: dict[Irrep, list[Block]] = {irrep: [] for irrep in self.targets}
            for number, (source, l, target) in enumerate(self.paths):
                weight, edge = radial[number] * direction**l, harmonics[l**2 : (l + 1) ** 2]
                if source.l == 0:  # one product with the weight instead of 2 l + 1
                    messages[target].append(couple(rows, weight * features[source], edge, target.l))
                else:
                    messages[target].append(weight * couple(rows, features[source], edge, target.l))
            for target in self.targets:
                rows.add(str(target), rows.stack(messages[target], axis=1), at=receiver)


class Convolution(nn.Module):
    def __init__(self, paths: tuple[Path, ...], channels: int, harmonics_degree: int) -> None:
        super().__init__()
        self.paths, self.sources = paths, tuple(dict.fromkeys(path.source for path in paths))
        targets = tuple(sorted({path.target for path in paths}))
        self.radial_weights = len(paths) * channels
        self.output_channels = {irrep: channels * sum(path.target == irrep for path in paths) for irrep in targets}
        formula = ConvolutionFormula(paths, self.sources, targets, (harmonics_degree + 1) ** 2)
        self.kernel = PairKernel(formula, channels)

    def forward(
        self,
        features: dict[Irrep, Tensor],  # each [atoms, 2 l + 1, channels]
        radial: nn.Module,  # from the radial basis to [pairs, paths × channels]
        pairs: PairInputs,
    ) -> dict[Irrep, Tensor]:  # each [atoms, 2 l + 1, paths to this irrep × channels]
        sources = {str(irrep): features[irrep] for irrep in self.sources}
        sums = self.kernel(radial, pairs, len(features[self.sources[0]]), **sources)
        return {irrep: sums[str(irrep)] for irrep in self.output_channels}
