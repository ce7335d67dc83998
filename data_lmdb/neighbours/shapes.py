"""What kind of thing a structure is: a molecule, a wire, a slab or bulk, in one piece or in several."""

from typing import NamedTuple

import numpy as np

from data_lmdb.batch import Batch, collate
from data_lmdb.errors import InputError
from data_lmdb.neighbours.components import Components
from data_lmdb.neighbours.contacts import find_contacts, shortest_tree
from data_lmdb.neighbours.fragments import find_molecules, joined_atoms, longest_link
from data_lmdb.neighbours.search import find_pairs
from data_lmdb.structure import Structure

GROWTH = 1.5  # of the radius within which a gap is looked for


class Shape(NamedTuple):
    periodic_directions: int  # as the pbc flags have it
    endless_directions: int  # in which pairs within the cutoff lead on for ever
    gap: float  # Å: the longest step that it takes to join all fragments; zero for a single one
    is_one_molecule: bool  # whether covalent bonds join all of its atoms, and none to an image


def shape_of(structure: Structure, cutoff: float) -> Shape:
    batch = collate([structure])
    pairs = find_pairs(batch, cutoff, reach=np.inf)
    parts = joined_atoms(batch, pairs)
    endless_directions = 0
    if parts.endless.any():
        loops = pairs.shift.numpy() + parts.image[pairs.first.numpy()] - parts.image[pairs.second.numpy()]
        endless_directions = int(np.linalg.matrix_rank(loops.T @ loops))
    gap = _gap(batch, parts, cutoff) if len(parts.endless) > 1 else 0.0
    is_one_molecule = False
    if len(parts.endless) == 1 and not endless_directions and longest_link(structure.numbers.tolist()) <= cutoff:
        _, molecules = find_molecules(batch, pairs)
        is_one_molecule = len(molecules) == 1 and molecules.endless is None
    return Shape(int(structure.pbc.sum()), endless_directions, gap, is_one_molecule)


def _gap(batch: Batch, parts: Components, cutoff: float) -> float:
    radius = cutoff
    while True:
        try:
            contacts = find_contacts(batch, parts, GROWTH * radius)
        except InputError:  # too many neighbours to search any farther, so this is a lower bound
            return radius
        radius *= GROWTH
        if (
            contacts is not None
            and len((tree := shortest_tree(contacts, parts.label)).length) == len(parts.endless) - 1
        ):
            return float(tree.length.max())
