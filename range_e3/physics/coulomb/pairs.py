"""The potential at each atom, summed directly over all other atoms of its structure."""

from dataclasses import dataclass
from math import pi, sqrt

import torch
from torch import Tensor, nn

from backbones.kernels import SHARED, Block, Kernel, Rows
from range_e3.constants import constant
from range_e3.physics.coulomb.box import Box

LANES = 16  # sources in a bundle, which a processor takes at once


@dataclass(frozen=True)
class PairFormula:
    """φ and ∇φ at r from a source (q, u) at the origin. A row is an atom and a bundle, and a channel is a source.

        φ = q B0 + (u · r) B1          ∇φ = B1 u - (q B1 + (u · r) B2) r

    B0 = erf(a r) / r, with a = 1 / √2σ, and each B_(n+1) = -B_n' / r.
    With `periodic_axes`, a source counts at its nearest image only.
    """

    periodic_axes: int

    def __call__(self, rows: Rows) -> None:
        r = rows.read("positions", (3,), at="atom", channelwise=False) - rows.read("source_positions", (3,), "bundle")
        if self.periodic_axes:
            r = self._nearest_image(rows, r)
        squared = (r * r).sum(0)
        is_other = rows.apply("step", squared)  # an atom does not act on itself
        squared = squared + (1 - is_other)

        a = rows.read("inverse_width", at=SHARED, channelwise=False)
        inverse = rows.apply("rsqrt", squared)
        inverse_square = inverse * inverse
        gaussian = rows.apply("exp", a * a * squared * -1) * a * (2 / sqrt(pi))
        b0 = rows.apply("erf", a * squared * inverse) * inverse
        b1 = (b0 - gaussian) * inverse_square
        b2 = (b1 * 3 - gaussian * a * a * 2) * inverse_square

        source = rows.read("source_multipoles", (4,), at="bundle") * is_other
        charge, dipole = source[0], source[1:]
        along = (dipole * r).sum(0)
        potential = charge * b0 + along * b1
        slope = dipole * b1 - r * (charge * b1 + along * b2)
        rows.add("potentials", rows.stack([potential, *slope]), at="atom", channelwise=False)

    def _nearest_image(self, rows: Rows, r: Block) -> Block:  # [3] both
        """It is the nearest one if that lies within half a height of the cell."""
        vectors = rows.read("cell_vectors", (3, 3), at="structure", channelwise=False)
        dual = rows.read("dual", (3, 3), at="structure", channelwise=False)
        for axis in range(self.periodic_axes):
            cells = rows.apply("floor", (dual[axis] * r).sum(0) + 0.5)
            r = r - vectors[axis] * cells
        return r


class PairSum(nn.Module):
    """`PairFormula` over all pairs of each structure."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = nn.ModuleList(Kernel(PairFormula(axes), LANES) for axes in range(4))

    def forward(
        self,
        positions: Tensor,  # [structures, atoms, 3] Å, float64; atoms is a multiple of LANES
        multipoles: Tensor,  # [structures, atoms, 4] q and u
        width: float,  # σ, Å
        box: Box | None,  # of periodic structures
    ) -> Tensor:  # [structures, atoms, 4] φ and ∇φ
        structures, atoms, _ = positions.shape
        dtype = multipoles.dtype
        # Far from the origin, float32 would lose digits.
        positions = (positions - positions[:, :1].detach()).to(dtype)

        # The rows: each atom with each bundle of its structure.
        shape = (structures, atoms, atoms // LANES)
        every_atom = torch.arange(structures * atoms, device=positions.device).view(structures, atoms, 1)
        every_bundle = torch.arange(structures * shape[2], device=positions.device).view(structures, 1, -1)
        operands = {"atom": every_atom.expand(shape).flatten(), "bundle": every_bundle.expand(shape).flatten()}
        if box is not None:
            operands["structure"] = operands["atom"] // atoms
            operands |= {"cell_vectors": box.vectors.to(dtype), "dual": box.dual.to(dtype)}

        kernel = self.kernels[0 if box is None else box.periodic_axes]
        results = kernel(
            structures * atoms,
            positions=positions.flatten(0, 1),
            source_positions=_in_bundles(positions),
            source_multipoles=_in_bundles(multipoles),
            inverse_width=constant([1 / (sqrt(2) * width)], like=multipoles)[:, None],
            **operands,
        )
        return results["potentials"].view_as(multipoles)


def _in_bundles(values: Tensor) -> Tensor:  # [structures, atoms, columns] → [bundles, columns, LANES]
    return values.reshape(-1, LANES, values.shape[2]).mT.contiguous()
