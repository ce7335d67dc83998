"""Where an atom sits in its fragment: its offset u_i from the centroid, and the fragment's radius ρ.

Both depend on the geometry alone. Linked fragments move smoothly to their joint centroid and radius. A fragment that
nears its own image grows without bound, so a wire, a slab and bulk all have u_i / ρ = 0 and 1 / ρ = 0.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from backbones.kernels import Kernel, Rows
from data_lmdb import Batch, Fragments
from range_e3.lattice import centroid_offsets, structure_mean
from range_e3.long_range.masters.sharing import Sharing

SMALLEST_SQUARE = 1.0  # Å², added to ρ², so that one atom has a radius
FADING_SQUARE = 1e4  # Å²; past it ρ² grows as a cube, which makes the last step to an endless fragment smooth
ENDLESS_SQUARE = 1e10  # Å²; as good as infinite
ENDLESS_GROUNDING = 1e30  # outweighs any conductance


class Placement(NamedTuple):
    offsets: Tensor  # [atoms, 3] u_i in Å
    inverse_radius: Tensor  # [fragments, 1] 1 / ρ in 1/Å


def place_in_structures(batch: Batch) -> Placement:
    """For an infinite reach. Offsets along periodic directions are dropped, so this does depend on the pbc flags."""
    offsets = centroid_offsets(batch)
    mean_square = structure_mean(offsets.square().sum(1, keepdim=True), batch)
    return Placement(offsets, (mean_square + SMALLEST_SQUARE).rsqrt())


@dataclass(frozen=True)
class OffsetFormula:
    """u_i = r_i - centroid, and the mean of |u_i|² + 1 Å² over each fragment. A row is an atom."""

    def __call__(self, rows: Rows) -> None:
        share = rows.apply("reciprocal", rows.read("sizes", at="fragment"))
        offset = rows.read("positions", (3,)) - rows.read("position_sums", (3,), at="fragment") * share
        rows.add("offsets", offset)
        rows.add("squared_radius", ((offset * offset).sum(0) + SMALLEST_SQUARE) * share, at="fragment")


@dataclass(frozen=True)
class FadeFormula:
    """1 / ρ, with ρ² = x + max(x - x_0, 0)³ / x_0². A row is a fragment."""

    def __call__(self, rows: Rows) -> None:
        x = rows.read("squared_radius")
        excess = rows.apply("relu", x - FADING_SQUARE)
        rows.add("inverse_radius", rows.apply("rsqrt", x + excess * excess * excess * FADING_SQUARE**-2))


class FragmentPlacement(nn.Module):
    """In float64, like the positions."""

    def __init__(self) -> None:
        super().__init__()
        self.offsets, self.fade = Kernel(OffsetFormula()), Kernel(FadeFormula())

    def forward(self, batch: Batch, sharing: Sharing) -> Placement:
        fragments, positions = sharing.fragments, batch.positions
        assert fragments is not None
        if fragments.image is not None:
            positions = positions + batch.translations(fragments.image)
        if sharing.links is None:
            sums = {"position_sums": sharing.sum(positions), "sizes": sharing.sizes.double()}
            found = self.offsets(len(sharing), positions=positions, fragment=sharing.fragment, **sums)
            offsets, squared_radius = found["offsets"], found["squared_radius"]
        else:
            offsets, squared_radius = _linked_placement(batch, positions, fragments, sharing)
        inverse_radius = self.fade(squared_radius=squared_radius)["inverse_radius"]
        if fragments.endless is not None:
            inverse_radius = inverse_radius.masked_fill(fragments.endless[:, None], 0)
        return Placement(offsets, inverse_radius)


def _linked_placement(
    batch: Batch,
    positions: Tensor,  # [atoms, 3], with each fragment whole
    fragments: Fragments,
    sharing: Sharing,
) -> tuple[Tensor, Tensor]:  # [atoms, 3] u_i; [fragments, 1] ρ²
    """Two least-squares problems. A link from fragment A to fragment B has the mismatch δ = c_B + winding - c_A.

    The centroids c minimise  Σ_i |r_i - c_A(i)|² + Σ_links g |δ|².
    φ = 1 / ρ² solves  μ_A φ_A + Σ_links g (φ_A - φ_B) = n_A,  with μ_A = Σ_i (|u_i|² + 1 Å²) + Σ_links g |δ|² / 2.
    """
    assert sharing.links is not None
    pairs, first, second = sharing.links.pairs, sharing.first, sharing.second
    sizes, g = sharing.sizes.double(), sharing.conductance[:, None]
    if fragments.endless is not None:  # an endless fragment has no centroid to pull on, nor has one that joins it
        finite = _solve_with_zero_where_endless(sharing, sizes[:, None], fragments)
        g = g * finite[first] * finite[second]

    winding = batch.translations(fragments.link_windings(), pairs.first)
    pull = (g * winding).masked_fill((first == second)[:, None], 0)  # within one fragment the two ends cancel
    centroids = sharing.network(sizes, g[:, 0]).solve(sharing.sum(positions) + sharing.to_both_ends(pull, -pull))
    offsets = positions - sharing.to_atoms(centroids)

    mismatch = centroids[second] + winding - centroids[first]
    tension = g * mismatch.square().sum(1, keepdim=True) / 2
    mu = sharing.sum(offsets.square().sum(1, keepdim=True) + SMALLEST_SQUARE) + sharing.to_both_ends(tension, tension)
    phi = _solve_with_zero_where_endless(sharing, mu, fragments)
    return offsets, 1 / phi.clamp(min=1 / ENDLESS_SQUARE)


def _solve_with_zero_where_endless(sharing: Sharing, mu: Tensor, fragments: Fragments) -> Tensor:  # [fragments, 1] both
    """x with μ_A x_A + Σ_links g (x_A - x_B) = n_A."""
    if fragments.endless is not None:
        mu = mu.masked_fill(fragments.endless[:, None], ENDLESS_GROUNDING)
    return sharing.network(mu[:, 0], sharing.conductance).solve(sharing.sizes.double()[:, None])
