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
    """What the encoding is made from."""

    offsets: Tensor  # [atoms, 3] u_i in Å
    inverse_radius: Tensor  # [fragments, 1] 1 / ρ in 1/Å


def place_in_structures(batch: Batch) -> Placement:
    """For an infinite reach, about the centroid of each structure of `batch`: ρ² = mean_i |u_i|² + 1 Å².

    Offsets along periodic directions are dropped, so this does depend on the pbc flags.
    """
    offsets = centroid_offsets(batch)
    mean_square = structure_mean(offsets.square().sum(1, keepdim=True), batch)
    return Placement(offsets, (mean_square + SMALLEST_SQUARE).rsqrt())


@dataclass(frozen=True)
class OffsetFormula:
    """u_i = r_i - centroid, and the mean of |u_i|² + 1 Å² over each fragment. A row is an atom."""

    def __call__(self, rows: Rows) -> None:
        share = rows.apply("reciprocal", rows.read("sizes", at="fragment"))
        position = rows.read("positions", (3,))
        centroid = rows.read("position_sums", (3,), at="fragment") * share
        offset = position - centroid
        rows.add("offsets", offset)
        rows.add("squared_radius", ((offset * offset).sum(0) + SMALLEST_SQUARE) * share, at="fragment")


@dataclass(frozen=True)
class FadeFormula:
    """1 / ρ, with ρ² = x + max(x - x_0, 0)³ / x_0². A row is a fragment."""

    def __call__(self, rows: Rows) -> None:
        x = rows.read("squared_radius")
        excess = rows.apply("relu", x - FADING_SQUARE)
        faded = x + excess * excess * excess * FADING_SQUARE**-2
        rows.add("inverse_radius", rows.apply("rsqrt", faded))


class FragmentPlacement(nn.Module):
    """The placement about each fragment's centroid. It has no weights, and is float64 like the positions."""

    def __init__(self) -> None:
        super().__init__()
        self.offsets = Kernel(OffsetFormula())
        self.fade = Kernel(FadeFormula())

    def forward(self, batch: Batch, sharing: Sharing) -> Placement:
        """Of the atoms of `batch`, in the fragments of `sharing`."""
        fragments = sharing.fragments
        assert fragments is not None
        positions = batch.positions
        if fragments.image is not None:  # make each fragment whole across the faces of the cell
            positions = positions + batch.translations(fragments.image)

        if sharing.links is None:
            offsets, squared_radius = self._unlinked(positions, sharing)
        else:
            offsets, squared_radius = _linked(batch, positions, fragments, sharing)

        inverse_radius = self.fade(squared_radius=squared_radius)["inverse_radius"]
        if fragments.endless is not None:
            inverse_radius = inverse_radius.masked_fill(fragments.endless[:, None], 0)
        return Placement(offsets, inverse_radius)

    def _unlinked(self, positions: Tensor, sharing: Sharing) -> tuple[Tensor, Tensor]:  # as from `_linked`
        found = self.offsets(
            len(sharing),
            positions=positions,
            position_sums=sharing.sum(positions),
            sizes=sharing.sizes.double(),
            fragment=sharing.fragment,
        )
        return found["offsets"], found["squared_radius"]


def _linked(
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
    g = _conductance_between_finite(sharing, fragments)
    winding = batch.translations(fragments.link_windings(), sharing.links.pairs.first)
    centroids = _joint_centroids(positions, g, winding, sharing)
    offsets = positions - sharing.to_atoms(centroids)

    mismatch = centroids[sharing.second] + winding - centroids[sharing.first]
    tension = g * mismatch.square().sum(1, keepdim=True) / 2
    spread = sharing.sum(offsets.square().sum(1, keepdim=True) + SMALLEST_SQUARE)
    mu = spread + sharing.to_both_ends(tension, tension)
    phi = _solve_with_zero_where_endless(sharing, mu, fragments)
    return offsets, 1 / phi.clamp(min=1 / ENDLESS_SQUARE)


def _conductance_between_finite(sharing: Sharing, fragments: Fragments) -> Tensor:  # [links, 1]
    """g f_A f_B, where f solves the equation of φ with μ = n.

    f falls from 1 to 0 as a fragment joins an endless one, which has no centroid to pull on.
    """
    g = sharing.conductance[:, None]
    if fragments.endless is None:
        return g
    finite = _solve_with_zero_where_endless(sharing, sharing.sizes.double()[:, None], fragments)
    return g * finite[sharing.first] * finite[sharing.second]


def _joint_centroids(
    positions: Tensor,  # [atoms, 3]
    g: Tensor,  # [links, 1]
    winding: Tensor,  # [links, 3] Å
    sharing: Sharing,
) -> Tensor:  # [fragments, 3]
    """(diag(n) + Laplacian(g)) c = Σ_i r_i + Σ_links ± g winding, with + at a link's first end."""
    to_own_image = sharing.first == sharing.second  # its two ends cancel, and would leave rounding error
    pull = (g * winding).masked_fill(to_own_image[:, None], 0)
    sources = sharing.sum(positions) + sharing.to_both_ends(pull, -pull)
    return sharing.network(sharing.sizes.double(), g[:, 0]).solve(sources)


def _solve_with_zero_where_endless(sharing: Sharing, mu: Tensor, fragments: Fragments) -> Tensor:  # [fragments, 1] both
    """x with μ_A x_A + Σ_links g (x_A - x_B) = n_A."""
    if fragments.endless is not None:
        mu = mu.masked_fill(fragments.endless[:, None], ENDLESS_GROUNDING)
    network = sharing.network(mu[:, 0], sharing.conductance)
    return network.solve(sharing.sizes.double()[:, None])
