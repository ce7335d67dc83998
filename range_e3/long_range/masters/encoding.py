"""The numbers e_i that tell the attention where an atom sits. They ignore rotation."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from backbones.kernels import Kernel, Rows
from range_e3.long_range.masters.cell_waves import WINDOWS
from range_e3.long_range.masters.options import RangeOptions
from range_e3.long_range.masters.placement import Placement

GAUSSIANS = 10
LENGTH = 3.0  # Å, the unit of the radius
LENGTH_FEATURES = 2  # 3 Å / ρ and its square
SOFTENING = 0.01  # under the root of w_i, which would have a kink at the centroid
ON_THE_CENTROID = 1e-20  # Å²; a smaller |u_i|² is rounding error


def encoding_size(options: RangeOptions) -> int:
    """How many numbers e_i has under these `options`."""
    size = 0
    if options.encoding:
        size += GAUSSIANS + LENGTH_FEATURES if options.absolute_lengths else GAUSSIANS
    if options.periodic_encoding:
        size += WINDOWS
    return size


@dataclass(frozen=True)
class EncodingFormula:
    """e_i = [Gaussians of w_i, 3 Å / ρ, 9 Å² / ρ²], with w_i = sqrt(|u_i|² / 4ρ² + 0.01). A row is an atom."""

    smooth_radius: bool
    absolute_lengths: bool

    def __call__(self, rows: Rows) -> None:
        inverse_radius = rows.read("inverse_radius", at="fragment")
        direction = rows.read("offsets", (3,)) * inverse_radius
        if self.smooth_radius:
            squared = (direction * direction).sum(0) * 0.25 + SOFTENING
            w = squared * rows.apply("rsqrt", squared)  # its root
        else:
            w = rows.read("published_w")
        # The Gaussians' centres lie evenly on [0, 1], and their width is their spacing.
        from_centres = rows.stack([w * (GAUSSIANS - 1) - centre for centre in range(GAUSSIANS)])
        encoding = list(rows.apply("exp", from_centres * from_centres * -0.5))
        if self.absolute_lengths:
            encoding += [inverse_radius * LENGTH, inverse_radius * inverse_radius * LENGTH**2]
        rows.add("encoding", rows.stack(encoding))
        rows.add("direction", direction)


class Encoding(nn.Module):
    """`EncodingFormula`, in the form that `options` asks for. It has no weights."""

    def __init__(self, options: RangeOptions) -> None:
        super().__init__()
        self.smooth = bool(options.smooth_radius)
        self.kernel = Kernel(EncodingFormula(self.smooth, bool(options.absolute_lengths)))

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
