"""Find a batch's fragments and the links between them. This runs on the host, beside the neighbour search."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from ase.data import covalent_radii
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import cKDTree

from data_lmdb.batch import Batch, Fragments, Links, Pairs
from data_lmdb.components import Components, connected_components
from data_lmdb.search_limits import check_searchable, search_box
from data_lmdb.species import is_bead

USUAL_REACH = 1.5  # in lengths that join
MANY_PAIRS, THINNING = 10_000, 8
# In sums of two covalent radii. Bonds stay below the first in hot MD, and hydrogen bonds above the second.
BONDED, BROKEN = 1.35, 1.65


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


def grouped(batch: Batch, pairs: Pairs, cutoff: float, reach: float, molecules: bool) -> Pairs:
    """`pairs`, which are exactly those within the cutoff, with their fragments and molecules. Those are on the CPU."""
    fragments, bonded = None, None
    if molecules:
        parts, bonded = find_molecules(batch, pairs)
        # If each structure is one molecule that is far from its own image, that molecule is its fragment too.
        if reach < inf and len(bonded) == len(batch) and not _may_touch_an_image(batch, parts, reach):
            fragments = replace(bonded, joining=joining_length(cutoff, reach), reach=reach)
    if reach < inf and fragments is None:
        fragments = find_fragments(batch, pairs, cutoff, reach)
    return Pairs(pairs.first, pairs.second, pairs.shift, cutoff=cutoff, fragments=fragments, molecules=bonded)


def joining_length(cutoff: float, reach: float) -> float:
    """Pairs within it join atoms into fragments. It is the cutoff, unless the reach is longer than usual."""
    return max(cutoff, reach / USUAL_REACH)


def find_fragments(batch: Batch, pairs: Pairs, cutoff: float, reach: float, margin: float = 0.0) -> Fragments:
    """A `margin` (Å) shortens the pairs that join, and lengthens the links. `pairs` must be shortened already."""
    joining, parts, radius = joining_length(cutoff, reach), joined_atoms(batch, pairs), cutoff
    # The radius grows in steps, so that a dense system has become one fragment before a long reach is searched.
    while True:
        radius = min(USUAL_REACH * radius, reach)
        contacts = find_contacts(batch, parts, radius + margin)
        if contacts is not None and (close := contacts.length < joining - margin).any():
            parts = _merged(parts, contacts.pick(close))
            contacts = _linking(contacts, parts)
        if radius == reach:
            return _assemble(parts, contacts, joining, reach)


def find_molecules(batch: Batch, pairs: Pairs) -> tuple[Components, Fragments]:
    """What covalent bonds join. `pairs` must reach the `longest_link` of the elements."""
    if not batch.positions.is_cpu:
        batch, pairs = batch.to("cpu"), pairs.to("cpu")
    first, second, shift = pairs.first.numpy(), pairs.second.numpy(), pairs.shift.numpy()
    radii = covalent_radii[batch.numbers.numpy()]
    length = pairs.lengths(batch) / (radii[first] + radii[second])
    (bonds,), (stretched,) = (length < BONDED).nonzero(), ((length >= BONDED) & (length < BROKEN)).nonzero()
    axes = _axes(batch)
    parts = connected_components(len(radii), first[bonds], second[bonds], shift[bonds, :axes])
    links = None
    if len(stretched) and (axes or len(parts.endless) > len(batch)):
        links = _linking(Contacts(first, second, shift, length).pick(stretched), parts)
    return parts, _assemble(parts, links, BONDED, BROKEN, radii)


def longest_link(elements: Sequence[int]) -> float:
    """Between two molecules of these elements, Å. Beads have no bonds to go by."""
    return inf if is_bead(max(elements)) else 2 * BROKEN * float(covalent_radii[list(elements)].max())


def joined_atoms(batch: Batch, pairs: Pairs) -> Components:
    first, second, shift = (column.cpu().numpy() for column in (pairs.first, pairs.second, pairs.shift))
    atoms, axes = len(batch.positions), _axes(batch)
    if not axes or len(first) < MANY_PAIRS:
        return connected_components(atoms, first, second, shift[:, :axes])
    # In a liquid or a solid a few of the pairs join nearly everything, and the others then tell nothing new.
    parts = connected_components(atoms, first[::THINNING].copy(), second[::THINNING].copy(), shift[::THINNING].copy())
    label = np.where(parts.endless[parts.label], parts.label, -1 - np.arange(atoms))  # shared within endless parts only
    (telling,) = ((label[first] != label[second]) | (first == second)).nonzero()
    return _merged(parts, Contacts(first, second, shift, np.zeros(len(first))).pick(telling))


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
    return _linking(Contacts(*map(np.concatenate, zip(*found, strict=True))), parts)


def shortest_tree(contacts: Contacts, label: np.ndarray) -> Contacts:
    """The contacts of a minimum spanning forest over the fragments."""
    by_length = contacts.pick(np.argsort(contacts.length, kind="stable"))
    low, high = np.sort([label[by_length.first], label[by_length.second]], axis=0)
    count = label.max() + 1
    shortest = np.unique(low * count + high, return_index=True)[1]
    # An edge's weight is its rank, which finds the contact again. It counts from 1, since 0 means no edge.
    graph = coo_array((shortest + 1.0, (low[shortest].astype(np.int32), high[shortest].astype(np.int32))), (count,) * 2)
    return by_length.pick(minimum_spanning_tree(graph).data.astype(np.int64) - 1)


def _axes(batch: Batch) -> int:
    """Without a cell there is no image to keep track of."""
    return 3 if batch.pbc.cpu().numpy().any() else 0


def _joined_parts(parts: Components, contacts: Contacts) -> Components:
    """The graph whose nodes are the parts."""
    ends = parts.label[contacts.first], parts.label[contacts.second]
    return connected_components(len(parts.endless), *ends, contacts.winding(parts.image))


def _merged(parts: Components, contacts: Contacts) -> Components:
    larger = _joined_parts(parts, contacts)
    larger.endless[larger.label[parts.endless]] = True
    return Components(larger.label[parts.label], parts.image + larger.image[parts.label], larger.endless)


def _may_touch_an_image(batch: Batch, parts: Components, reach: float) -> bool:
    return _axes(batch) > 0 and any(
        _may_reach_its_image(whole, box, pbc, reach) for _, whole, box, pbc in _whole_structures(batch, parts)
    )


def _whole_structures(batch: Batch, parts: Components) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """Of each structure: its atoms, their positions with each part made whole, its box and its pbc flags."""
    positions, cells, pbcs = (tensor.detach().cpu().numpy() for tensor in (batch.positions, batch.cell, batch.pbc))
    start = 0
    for size, cell, pbc in zip(batch.sizes.tolist(), cells, pbcs, strict=True):
        atoms, box = slice(start, start + size), search_box(cell, pbc)
        yield atoms, positions[atoms] + parts.image[atoms] @ box if pbc.any() else positions[atoms], box, pbc
        start += size


def _linking(near: Contacts, parts: Components) -> Contacts | None:
    fragment = parts.label[near.first]
    to_its_image = near.winding(parts.image).any(1) & ~parts.endless[fragment]
    linking = (fragment != parts.label[near.second]) | to_its_image
    return near.pick(linking) if linking.any() else None


def _assemble(
    parts: Components, contacts: Contacts | None, joining: float, reach: float, radii: np.ndarray | None = None
) -> Fragments:
    image, links = parts.image, None
    if contacts is not None:
        # Moving linked fragments together along their shortest links leaves a shift only on the weakest link of a loop.
        # Offsets then never come from the difference of two nearly infinite conductances.
        tree = shortest_tree(contacts, parts.label) if image.size else contacts
        groups = _joined_parts(parts, tree)
        image = image + groups.image[parts.label]
        unit = np.ones(len(contacts.first)) if radii is None else radii[contacts.first] + radii[contacts.second]
        links = _seated(contacts, unit, groups.label)
    needs_moving = image.any() and not parts.endless.all()
    return Fragments(
        joining=joining,
        reach=reach,
        of_atom=torch.from_numpy(parts.label),
        sizes=torch.from_numpy(np.bincount(parts.label)),
        endless=torch.from_numpy(parts.endless) if parts.endless.any() else None,
        image=torch.from_numpy(image) if needs_moving else None,
        links=links,
    )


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


def _seated(contacts: Contacts, unit: np.ndarray, group: np.ndarray) -> Links:  # [links], [fragments]
    sizes, order = np.bincount(group), np.argsort(group, kind="stable")
    place = np.empty_like(group)
    place[order] = np.arange(len(group)) - (sizes.cumsum() - sizes)[group[order]]
    return Links(
        pairs=Pairs(*map(torch.from_numpy, contacts[:3])),
        unit=torch.from_numpy(unit),
        seat=torch.from_numpy(group * sizes.max() + place),
        groups=len(sizes),
        largest_group=int(sizes.max()),
    )
