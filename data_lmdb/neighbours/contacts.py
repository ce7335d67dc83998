"""Search for the pairs between fragments, which lie beyond the neighbour list."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import cKDTree

from data_lmdb.batch import Batch
from data_lmdb.neighbours.components import Components
from data_lmdb.neighbours.limits import check_searchable, search_box


class Contacts(NamedTuple):
    """Pairs of atoms, as `Pairs` has them."""

    first: np.ndarray  # [pairs]
    second: np.ndarray  # [pairs]
    shift: np.ndarray  # [pairs, 3]
    length: np.ndarray  # [pairs] in any unit that ranks them

    def pick(self, chosen: np.ndarray) -> "Contacts":
        return Contacts(*(column[chosen] for column in self))

    def winding(self, image: np.ndarray) -> np.ndarray:  # [atoms, axes] → [pairs, axes]
        """The shifts that remain once each atom has moved to its image."""
        return self.shift[:, : image.shape[1]] + image[self.first] - image[self.second]


def find_contacts(batch: Batch, parts: Components, reach: float) -> Contacts | None:
    """The pairs within reach that join two fragments, or a finite fragment and its image; None if there is none."""
    if len(parts.endless) == len(batch) and (parts.endless.all() or not parts.image.size):
        return None  # each structure is one molecule without a cell, or one endless fragment
    positions, found = batch.positions.detach().cpu().numpy(), []
    for atoms, whole, box, pbc in _whole_structures(batch, parts):
        # The largest fragment is searched from outside, so a liquid with one stray molecule costs little.
        label = parts.label[atoms]
        largest = label[0] + np.bincount(label - label[0]).argmax()
        searched = label != largest
        if not parts.endless[largest] and _may_reach_its_image(whole[~searched], box, pbc, reach):
            searched[:] = True
        if searched.any():
            check_searchable(positions[atoms][searched], box, pbc, reach, "Give the masters a shorter model.reach.")
            near = _pairs_around(positions[atoms], box, pbc, searched, reach)
            found.append(near._replace(first=near.first + atoms.start, second=near.second + atoms.start))
    if not found:
        return None
    return links_among(Contacts(*map(np.concatenate, zip(*found, strict=True))), parts)


def links_among(near: Contacts, parts: Components) -> Contacts | None:
    fragment = parts.label[near.first]
    to_its_image = near.winding(parts.image).any(1) & ~parts.endless[fragment]
    linking = (fragment != parts.label[near.second]) | to_its_image
    return near.pick(linking) if linking.any() else None


def may_touch_an_image(batch: Batch, parts: Components, reach: float) -> bool:
    return parts.image.size > 0 and any(
        _may_reach_its_image(whole, box, pbc, reach) for _, whole, box, pbc in _whole_structures(batch, parts)
    )


def shortest_tree(contacts: Contacts, label: np.ndarray) -> Contacts:
    """The contacts of a minimum spanning forest over the fragments."""
    by_length = contacts.pick(np.argsort(contacts.length, kind="stable"))
    low, high = np.sort([label[by_length.first], label[by_length.second]], axis=0)
    count = label.max() + 1
    shortest = np.unique(low * count + high, return_index=True)[1]
    # An edge's weight is its rank, which finds the contact again. It counts from 1, since 0 means no edge.
    graph = coo_array((shortest + 1.0, (low[shortest].astype(np.int32), high[shortest].astype(np.int32))), (count,) * 2)
    return by_length.pick(minimum_spanning_tree(graph).data.astype(np.int64) - 1)


def _whole_structures(batch: Batch, parts: Components) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """Of each structure: its atoms, their positions with each part made whole, its box and its pbc flags."""
    positions, cells, pbcs = (tensor.detach().cpu().numpy() for tensor in (batch.positions, batch.cell, batch.pbc))
    start = 0
    for size, cell, pbc in zip(batch.sizes.tolist(), cells, pbcs, strict=True):
        atoms, box = slice(start, start + size), search_box(cell, pbc)
        yield atoms, positions[atoms] + parts.image[atoms] @ box if pbc.any() else positions[atoms], box, pbc
        start += size


def _may_reach_its_image(positions: np.ndarray, box: np.ndarray, pbc: np.ndarray, reach: float) -> bool:
    if not pbc.any():
        return False
    dual = np.linalg.inv(box)[:, pbc]
    return bool((np.ptp(positions @ dual, axis=0) + reach * np.linalg.norm(dual, axis=0) > 1).any())


def _pairs_around(
    positions: np.ndarray,  # [atoms, 3]
    box: np.ndarray,  # [3, 3]
    pbc: np.ndarray,  # [3]
    searched: np.ndarray,  # [atoms]
    reach: float,
) -> Contacts:
    """Each pair within reach that has a searched atom, once. vesin cannot search around some atoms only."""
    dual = np.linalg.inv(box)
    fractions = positions @ dual
    home = np.floor(fractions).astype(np.int64) * pbc
    margin = reach * np.linalg.norm(dual, axis=0)  # in cells

    # The images of the searched atoms that lie within reach of the cell, one axis at a time.
    atom = np.flatnonzero(searched)
    cells = -home[atom]
    for axis in np.flatnonzero(pbc):
        steps = np.arange(-np.ceil(margin[axis]), np.ceil(margin[axis]) + 1).astype(np.int64)
        place = (fractions[atom, axis] + cells[:, axis])[:, None] + steps
        row, step = np.nonzero(np.abs(place - 0.5) <= 0.5 + margin[axis])
        atom, cells = atom[row], cells[row]
        cells[:, axis] += steps[step]

    wrapped, images = cKDTree(positions - home @ box), cKDTree(positions[atom] + cells @ box)
    near = wrapped.sparse_distance_matrix(images, reach, output_type="ndarray")
    first, second = near["i"], atom[near["j"]]
    shift = cells[near["j"]] + home[first]
    forwards = np.sign(shift) @ np.array([4, 2, 1]) > 0  # one of each ±shift
    once = ~searched[first] | (first < second) | ((first == second) & forwards)
    return Contacts(first, second, shift, near["v"]).pick(once)
