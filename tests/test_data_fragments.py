"""Fragments, links and shapes against brute force."""

from collections import Counter

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from dense_masters import all_pairs, walk_fragments

import data_lmdb
from data_lmdb import InputError, Structure, collate, find_pairs
from data_lmdb.neighbours.components import connected_components
from data_lmdb.neighbours.shapes import shape_of


def scattered(seed):
    """From dilute to dense, in any kind of cell, with atoms some cells away."""
    generator = np.random.default_rng(seed)
    cell = np.diag(generator.uniform(3, 11, 3)) + generator.uniform(-1, 1, (3, 3))
    pbc, count = generator.random(3) < 0.7, generator.integers(1, 14)
    fractions = generator.random((count, 3)) + generator.integers(-1, 2, (count, 3)) * pbc
    return Atoms(f"H{count}", fractions @ cell, cell=cell * pbc[:, None], pbc=pbc)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("cutoff", [3.0, 1.1])  # the short one is joined in three steps
def test_fragments_and_links_are_those_of_a_walk_over_all_pairs(monkeypatch, seed, cutoff):
    if seed % 2:
        monkeypatch.setattr(data_lmdb.neighbours.fragments, "MANY_PAIRS", 0)
        monkeypatch.setattr(data_lmdb.neighbours.fragments, "THINNING", 2)
    structures, joining, reach = [scattered(3 * seed + n) for n in range(3)], 3.0, 4.5
    batch = collate([Structure.from_atoms(atoms) for atoms in structures])
    found = find_pairs(batch, cutoff, reach=reach).fragments
    whole = batch.positions if found.image is None else batch.positions + batch.translations(found.image)

    labels, endless, links, start = [], [], Counter(), 0
    for atoms in structures:
        fragment, walked, winds = walk_fragments(atoms, joining)
        for i, j, vector in all_pairs(atoms, reach):
            same_image = np.abs(walked[i] + vector - walked[j]).max() < 1e-6
            if fragment[i] != fragment[j] or not (same_image or winds[fragment[i]]):
                links[start + i, start + j, round(np.linalg.norm(vector), 6)] += 1
            elif not winds[fragment[i]]:
                np.testing.assert_allclose(whole[start + j] - whole[start + i], vector, atol=1e-9)
        labels += (fragment + len(endless)).tolist()
        endless += winds.tolist()
        start += len(atoms)
    assert found.of_atom.tolist() == labels and found.sizes.tolist() == np.bincount(labels).tolist()
    assert ([False] * len(found) if found.endless is None else found.endless.tolist()) == endless

    pairs = found.links.pairs
    columns = pairs.first.tolist(), pairs.second.tolist(), pairs.vectors(batch).norm(dim=1).round(decimals=6).tolist()
    assert Counter(key for i, j, r in zip(*columns, strict=True) for key in ((i, j, r), (j, i, r))) == links
    group = found.links.seat // found.links.largest_group
    assert len(found.links.seat.unique()) == len(found) and group.max() + 1 == found.links.groups
    assert torch.equal(group[found.of_atom[pairs.first]], group[found.of_atom[pairs.second]])


def test_the_usual_reach_joins_at_exactly_the_cutoff():
    """(1.5 c) / 1.5 can round to more than c, which would pass for a long reach."""
    assert all(data_lmdb.neighbours.fragments.joining_length(c, 1.5 * c) == c for c in np.arange(20, 80) / 10)


@pytest.mark.parametrize("order", ["rising", "shuffled", "star"])
def test_a_large_graph_is_joined_in_any_order(order):
    count = 100_000
    nodes = np.random.default_rng(0).permutation(count) if order == "shuffled" else np.arange(count)
    first, second = (np.full(count - 1, count - 1), nodes[:-1]) if order == "star" else (nodes[:-1], nodes[1:])
    parts = connected_components(count, first, second, np.ones((count - 1, 3), dtype=np.int64))
    assert not parts.of_node.any() and parts.endless.tolist() == [False]
    assert (parts.image[second] - parts.image[first] == 1).all()


def test_a_long_reach_is_searched_only_where_fragments_remain():
    """Around every atom of these, it would pass the limit on neighbours."""

    def fragments(atoms):
        return find_pairs(collate([Structure.from_atoms(atoms)]), 3.0, reach=60.0).fragments

    slab = fcc111("Cu", (4, 4, 6), vacuum=45, periodic=True)
    stray, twin = Atoms("O", [slab.positions[-1] + [0, 0, 42]]), Atoms(slab.numbers, slab.positions + [0, 0, 50.5])
    assert len(fragments(slab + stray)) == 2 and len(fragments(slab + stray).links.pairs) > 5000
    assert fragments(molecule("H2O", cell=[6, 6, 6], pbc=True).repeat(3)).endless.tolist() == [True]
    with pytest.raises(InputError, match="neighbours per atom.*shorter model.reach"):
        fragments(slab + twin)


@pytest.mark.parametrize(
    ("atoms", "expected"),
    [
        (molecule("CH3CH2OH"), (0, 0, 0)),
        (molecule("H2", cell=[9, 9, 9], pbc=True), (3, 0, 0)),
        (Atoms("C", cell=[2, 9, 9], pbc=True), (3, 1, 0)),
        (fcc111("Cu", (1, 1, 3), vacuum=8), (2, 2, 0)),
        (fcc111("Cu", (1, 1, 3), vacuum=8, periodic=True), (3, 2, 0)),
        (bulk("Cu"), (3, 3, 0)),
        (Atoms("H3", [[0, 0, 0], [4, 0, 0], [104, 0, 0]]), (0, 0, 100)),
        (Atoms("H2", [[1, 0, 0], [23, 0, 0]], cell=[30, 30, 30], pbc=True), (3, 0, 8)),
    ],
)
def test_a_shape_counts_periodic_and_endless_directions_and_the_gap(atoms, expected):
    assert shape_of(Structure.from_atoms(atoms), 3.0)[:3] == pytest.approx(expected)
