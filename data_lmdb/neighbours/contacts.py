"""Search for the pairs between fragments, which lie beyond the neighbour list."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import cKDTree

from data_lmdb.batch import Batch, Geometry, Pairs, winding
from data_lmdb.neighbours.components import Components
from data_lmdb.neighbours.limits import check_searchable, search_box


class Contacts(NamedTuple):
    """Pairs of atoms, as `Pairs` has them."""

    first: np.ndarray  # [pairs]
    second: np.ndarray  # [pairs]
    shift: np.ndarray  # [pairs, 3]
    length: np.ndarray  # [pairs] in any unit that ranks them

    def pick(self, chosen: np.ndarray) -> "Contacts":
        """Those at these indices, or where this mask is true."""
        return Contacts(*(column[chosen] for column in self))

    def pairs(self) -> Pairs:
        """The same memory, without the lengths."""
        return Pairs(*map(torch.from_numpy, (self.first, self.second, self.shift)))

    def winding(self, image: np.ndarray) -> np.ndarray:  # [atoms, axes] → [pairs, axes]
        """Their windings. A batch without a cell has no axes."""
        axes = image.shape[1]
        return winding(self.first, self.second, self.shift[:, :axes], image)


def find_contacts(batch: Batch, parts: Components, reach: float) -> Contacts | None:
    """The pairs within `reach` (Å) that join two parts, or a finite part and its image; None if there is none."""
    if leaves_no_link(parts, batch):
        return None
    found = []
    for geometry in batch.geometries():
        atoms, positions, cell, pbc = geometry
        box = search_box(cell, pbc)
        # The largest part is searched from outside, so a liquid with one stray molecule costs little.
        part = parts.of_node[atoms]
        largest = part[0] + np.bincount(part - part[0]).argmax()
        searched = part != largest
        if not parts.endless[largest] and _may_reach_its_image(geometry, parts, ~searched, reach):
            searched[:] = True
        if searched.any():
            check_searchable(positions[searched], box, pbc, reach, "Give the masters a shorter model.reach.")
            near = _pairs_around(positions, box, pbc, searched, reach)
            found.append(near._replace(first=near.first + atoms.start, second=near.second + atoms.start))
    if not found:
        return None
    columns = zip(*found, strict=True)
    return links_among(Contacts(*map(np.concatenate, columns)), parts)


def leaves_no_link(parts: Components, batch: Batch) -> bool:
    """Whether each structure is one part, and has no image that it is not joined to."""
    one_part_each = len(parts.endless) == len(batch)
    return one_part_each and bool(parts.endless.all() or not parts.image.size)


def links_among(near: Contacts, parts: Components) -> Contacts | None:
    """Those that join two parts, or a finite part and its image; None if there is none."""
    part = parts.of_node[near.first]
    to_its_image = near.winding(parts.image).any(1) & ~parts.endless[part]
    linking = (part != parts.of_node[near.second]) | to_its_image
    return near.pick(linking) if linking.any() else None


def may_touch_an_image(batch: Batch, parts: Components, reach: float) -> bool:
    """False if every structure, with its parts made whole, is surely farther than `reach` (Å) from its images."""
    if not parts.image.size:
        return False
    return any(_may_reach_its_image(geometry, parts, slice(None), reach) for geometry in batch.geometries())


def shortest_tree(contacts: Contacts, part_of_atom: np.ndarray) -> Contacts:
    """The contacts of a minimum spanning forest over the parts."""
    by_length = contacts.pick(np.argsort(contacts.length, kind="stable"))
    low, high = np.sort([part_of_atom[by_length.first], part_of_atom[by_length.second]], axis=0)
    count = part_of_atom.max() + 1
    _, shortest = np.unique(low * count + high, return_index=True)  # of the contacts between each two parts
    # An edge's weight is its rank, which finds the contact again. It counts from 1, since 0 means no edge.
    ends = (low[shortest].astype(np.int32), high[shortest].astype(np.int32))
    graph = coo_array((shortest + 1.0, ends), shape=(count, count))
    ranks = minimum_spanning_tree(graph).data.astype(np.int64)
    return by_length.pick(ranks - 1)


def _may_reach_its_image(geometry: Geometry, parts: Components, chosen: np.ndarray | slice, reach: float) -> bool:
    """Whether the chosen atoms of a structure, made whole, and the reach together span a cell in some direction."""
    if not geometry.pbc.any():
        return False
    box = search_box(geometry.cell, geometry.pbc)
    whole = geometry.positions + parts.image[geometry.atoms] @ box
    dual = np.linalg.inv(box)[:, geometry.pbc]
    extent = np.ptp(whole[chosen] @ dual, axis=0)  # in cells
    margin = reach * np.linalg.norm(dual, axis=0)
    return bool((extent + margin > 1).any())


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
    home = np.where(pbc, np.floor(fractions), 0).astype(np.int64)  # the cell that each atom lies in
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

    wrapped = cKDTree(positions - home @ box)
    images = cKDTree(positions[atom] + cells @ box)
    near = wrapped.sparse_distance_matrix(images, reach, output_type="ndarray")
    first, second = near["i"], atom[near["j"]]
    shift = cells[near["j"]] + home[first]
    forwards = np.sign(shift) @ np.array([4, 2, 1]) > 0  # one of each ±shift
    once = ~searched[first] | (first < second) | ((first == second) & forwards)
    return Contacts(first, second, shift, near["v"]).pick(once)
