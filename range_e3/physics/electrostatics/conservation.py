"""Correct the charges that a network proposes, so that each fragment and each structure has the right total."""

from torch import Tensor

from data_lmdb import Batch, Fragments
from range_e3.long_range.masters.sharing import Sharing


def conserved(
    proposed: Tensor,  # [atoms, 1] c̃, float64
    affinity: Tensor,  # [atoms, 1] positive; how much of the total charge an atom takes
    batch: Batch,
    fragments: Fragments | None,  # None takes each structure as one
) -> Tensor:  # [atoms, 1] e
    """c_i = c̃_i - Σ_B Γ_AB Σ_(j in B) c̃_j + p_i Q, for an atom i of fragment A, where p is its share of the affinity.

    Γ is that of the masters: 1 / n for a fragment of n atoms that is alone, and that of the joint fragment for two that
    are about to merge.
    """
    in_fragments = Sharing(batch, fragments)
    neutral = proposed - in_fragments.spread(in_fragments.sum(proposed))

    in_structures = Sharing(batch, None)
    charge_per_affinity = batch.charge[:, None] / in_structures.sum(affinity)
    return neutral + affinity * in_structures.to_atoms(charge_per_affinity)
