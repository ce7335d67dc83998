"""Correct the charges that a network proposes, so that each fragment and each structure has the right total."""

from torch import Tensor

from data_lmdb import Batch
from range_e3.long_range.masters.sharing import Sharing

PLATEAU = 0.35  # e; a fragment that is this near to a whole charge gets exactly that


def conserved(
    proposed: Tensor,  # [atoms, 1] q̃, float64
    affinity: Tensor,  # [atoms, 1] positive; how much of an excess charge an atom takes
    batch: Batch,
    separate_ions: bool,
) -> Tensor:  # [atoms, 1] e
    """q_i = q̃_i - Σ_B Γ_AB (Σ_(j in B) q̃_j - Q_B), for an atom i of fragment A, and then its share of what is missing.

    Q_B is zero, or with `separate_ions` the nearest whole charge. Γ is that of the masters: 1 / n for a fragment of n
    atoms that is alone, and that of the joint fragment for two that are about to merge.
    """
    assert batch.pairs is not None
    structures, fragments = Sharing(batch, None), Sharing(batch, batch.pairs.fragments)
    share = affinity / structures.to_atoms(structures.sum(affinity))

    def with_the_total(charges: Tensor) -> Tensor:
        missing = batch.charge[:, None] - structures.sum(charges)
        return charges + share * structures.to_atoms(missing)

    if not separate_ions:
        return with_the_total(proposed - fragments.spread(fragments.sum(proposed)))

    # Training sees only the corrected charges of a joined structure, so those are what tells an ion.
    joined = proposed - structures.spread(structures.sum(proposed)) + share * structures.to_atoms(batch.charge[:, None])
    sums = fragments.sum(joined)
    return with_the_total(joined - fragments.spread(sums - _smoothly_rounded(sums)))


def _smoothly_rounded(charges: Tensor) -> Tensor:
    """Flat near each whole number, and with two continuous derivatives between."""
    below = charges.detach().floor()
    t = ((charges - below - PLATEAU) / (1 - 2 * PLATEAU)).clamp(0, 1)
    return below + t**3 * (10 + t * (6 * t - 15))
