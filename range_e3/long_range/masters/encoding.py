"""The numbers e_i that tell the attention where an atom sits. They ignore rotation."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from backbones.kernels import Block, Kernel, Rows
from range_e3.long_range.masters.cell_waves import WINDOWS
from range_e3.long_range.masters.options import RangeOptions
from range_e3.long_range.masters.placement import Placement

GAUSSIANS = 10
LENGTH = 3.0  # Å, the unit of the radius
LENGTH_FEATURES = 2  # 3 Å / ρ and its square
SOFTENING = 0.01  # under the root of w_i, which would have a kink at the centroid
SHELL_SPACING = 0.5  # Å; a third of a bond, so the shells tell an atom on the centroid from a bond across it
SHELL_WIDTH = SHELL_SPACING / 1.5
FADING_RADIUS = 30.0  # Å; the shells fade in larger fragments, and vanish in endless ones, which have no centroid
ON_THE_CENTROID = 1e-20  # Å²; a smaller |u_i|² is rounding error


def encoding_size(options: RangeOptions) -> int:
    """How many numbers e_i has under these `options`."""
    size = 0
    if options.encoding:
        size += options.centroid_shells or GAUSSIANS
    if options.encoding and options.absolute_lengths:
        size += LENGTH_FEATURES
    if options.periodic_encoding:
        size += WINDOWS
    return size


@dataclass(frozen=True)
class EncodingFormula:
    """e_i = [Gaussians of w_i, 3 Å / ρ, 9 Å² / ρ²], with w_i = sqrt(|u_i|² / 4ρ² + 0.01). A row is an atom.

    With `shells`, so many Gaussians of |u_i| itself take the place of those of w_i.
    """

    smooth_radius: bool
    absolute_lengths: bool
    shells: int

    def __call__(self, rows: Rows) -> None:
        inverse_radius = rows.read("inverse_radius", at="fragment")
        offset = rows.read("offsets", (3,))
        direction = offset * inverse_radius
        encoding = self._shells(rows, offset, inverse_radius) if self.shells else self._gaussians(rows, direction)
        if self.absolute_lengths:
            encoding += [inverse_radius * LENGTH, inverse_radius * inverse_radius * LENGTH**2]
        rows.add("encoding", rows.stack(encoding))
        rows.add("direction", direction)

    def _gaussians(self, rows: Rows, direction: Block) -> list[Block]:
        """Their centres lie evenly on [0, 1], and their width is their spacing."""
        if self.smooth_radius:
            squared = (direction * direction).sum(0) * 0.25 + SOFTENING
            w = squared * rows.apply("rsqrt", squared)  # its root
        else:
            w = rows.read("published_w")
        from_centres = rows.stack([w * (GAUSSIANS - 1) - centre for centre in range(GAUSSIANS)])
        return list(rows.apply("exp", from_centres * from_centres * -0.5))

    def _shells(self, rows: Rows, offset: Block, inverse_radius: Block) -> list[Block]:
        """Each Gaussian has its mirror image at -|u_i| added, so that it is smooth on the centroid."""
        squared = (offset * offset).sum(0) + SOFTENING
        distance = squared * rows.apply("rsqrt", squared)
        smallness = inverse_radius * inverse_radius * FADING_RADIUS**2
        fade = smallness * rows.apply("reciprocal", smallness + 1)
        shells = []
        for number in range(self.shells):
            centre = number * SHELL_SPACING
            from_centres = rows.stack([distance - centre, distance + centre]) * (1 / SHELL_WIDTH)
            shells.append(rows.apply("exp", from_centres * from_centres * -0.5).sum(0) * fade)
        return shells


class Encoding(nn.Module):
    """`EncodingFormula`, in the form that `options` asks for. It has no weights."""

    def __init__(self, options: RangeOptions) -> None:
        super().__init__()
        self.smooth = bool(options.smooth_radius)
        self.kernel = Kernel(EncodingFormula(self.smooth, bool(options.absolute_lengths), options.centroid_shells))

    def forward(
        self,
        placement: Placement,
        fragment: Tensor,  # [atoms]
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:  # e_i [atoms, encoding]; u_i / ρ [atoms, 3]
        offsets = placement.offsets.to(dtype)
        inverse_radius = placement.inverse_radius.to(dtype)
        published_w = None if self.smooth else _published_w(offsets, fragment, len(inverse_radius))
        results = self.kernel(
            offsets=offsets, inverse_radius=inverse_radius, published_w=published_w, fragment=fragment
        )
        return results["encoding"], results["direction"]


def _published_w(offsets: Tensor, fragment: Tensor, fragments: int) -> Tensor:  # [atoms, 1]
    """|u_i| / max |u_j|. On the centroid, up to rounding, it is zero and so is its gradient."""
    squared = offsets.square().sum(1, keepdim=True)
    away = squared > ON_THE_CENTROID
    safe_square = torch.where(away, squared, 1.0)  # √0 has no gradient
    distance = torch.where(away, safe_square.sqrt(), 0.0)
    largest = distance.new_zeros(fragments, 1).scatter_reduce(0, fragment[:, None], distance, "amax")
    return distance / torch.where(largest > 0, largest, 1.0)[fragment]
