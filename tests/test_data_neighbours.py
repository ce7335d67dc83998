import itertools
import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from data_lmdb import InputError, Structure, collate, find_pairs

CUTOFF = 4.0
TRICLINIC = np.array([[3.1, 0.0, 0.2], [1.3, 3.6, 0.0], [-0.7, 0.9, 4.4]])


def cloud(atoms, width, offset=0.0, **fields):
    positions = np.random.default_rng(atoms).uniform(0, width, (atoms, 3)) + offset
    return Structure(numbers=np.ones(atoms, dtype=int), positions=positions, **fields)


OPEN = {
    "molecule": cloud(12, 6),
    "one atom": cloud(1, 1),
    "no pairs": Structure(numbers=[1, 1], positions=[[0, 0, 0], [0, 0, 1e6]]),
    "flat": Structure(numbers=[6, 6, 6], positions=[[0, 0, 0], [1.3, 0, 0], [2.6, 0, 0]]),
    "at 500 Å": cloud(12, 6, offset=500),
    "unused cell": cloud(12, 6, cell=TRICLINIC),
    "more neighbours than any default cap": cloud(300, 3),
}
PERIODIC = {
    "triclinic": cloud(5, 3, cell=TRICLINIC, pbc=[True] * 3),
    "left-handed": cloud(5, 3, cell=TRICLINIC[[1, 0, 2]], pbc=[True] * 3),
    "one-atom fcc": cloud(1, 1, cell=1.8 * (1 - np.eye(3)), pbc=[True] * 3),
    "several cells away": cloud(5, 14, offset=-7, cell=TRICLINIC, pbc=[True] * 3),
    "slab with a zero vector": cloud(6, 7, cell=TRICLINIC * [[1], [1], [0]], pbc=[True, True, False]),
    "mixed pbc": cloud(6, 9, offset=-4, cell=TRICLINIC, pbc=[True, False, True]),
    "wire": cloud(6, 7, cell=TRICLINIC * [[0], [1], [0]], pbc=[False, True, False]),
    "dummy cell": cloud(12, 6, offset=500, cell=999.9 * np.eye(3), pbc=[True] * 3),
}


@pytest.fixture(params=["vesin", "torch-cluster"])
def method(request):
    if request.param == "torch-cluster" and find_spec("torch_cluster") is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("torch-cluster is not installed")
    return request.param


def brute_force(structures):
    """Rows of (atom, atom, distance), both ways round."""
    rows, start = [], 0
    for structure in structures:
        for shift in itertools.product(*(range(-7, 8) if periodic else [0] for periodic in structure.pbc)):
            vectors = structure.positions[None] - structure.positions[:, None] + shift @ structure.cell
            distances = np.linalg.norm(vectors, axis=-1)
            for i, j in np.argwhere((distances > 0) & (distances < CUTOFF)):
                rows.append((start + i, start + j, distances[i, j]))
        start += len(structure.numbers)
    return sorted(rows)


def assert_matches_brute_force(structures, method):
    batch = collate(structures)
    pairs = find_pairs(batch, CUTOFF, method)
    offsets = torch.einsum("pi,pij->pj", pairs.shift.double(), batch.cell[batch.structure[pairs.first]])
    distances = (batch.positions[pairs.second] - batch.positions[pairs.first] + offsets).norm(dim=1).tolist()
    first, second = pairs.first.tolist(), pairs.second.tolist()
    found = sorted(zip(first + second, second + first, distances * 2, strict=True))

    np.testing.assert_allclose(found, brute_force(structures), rtol=0, atol=1e-11)
    assert first == sorted(first)
    for tensor in (pairs.first, pairs.second, pairs.shift):
        assert tensor.dtype == torch.long and tensor.is_contiguous()


@pytest.mark.parametrize("name", OPEN)
def test_open_structures_match_brute_force(name, method):
    assert_matches_brute_force([OPEN[name]], method)


@pytest.mark.parametrize("name", PERIODIC)
def test_periodic_structures_match_brute_force(name):
    assert_matches_brute_force([PERIODIC[name]], "vesin")


def test_structures_of_a_batch_do_not_see_each_other(method):
    assert_matches_brute_force(list(OPEN.values())[:-1], method)


def test_open_and_periodic_structures_share_a_batch():
    assert_matches_brute_force([OPEN["molecule"], PERIODIC["wire"], OPEN["one atom"], PERIODIC["triclinic"]], "auto")


def test_one_atom_fcc_lists_half_of_its_twelve_neighbours():
    assert len(find_pairs(collate([PERIODIC["one-atom fcc"]]), 3.0)) == 6


def test_a_large_crystal_with_a_long_cutoff_is_within_the_limit():
    grid = 2.0 * np.array(list(itertools.product(range(18), repeat=3)))
    crystal = Structure(numbers=np.ones(len(grid)), positions=grid, cell=36 * np.eye(3), pbc=[True] * 3)
    pairs = find_pairs(collate([crystal]), 4.1)
    assert len(pairs) == 18**3 * (6 + 12 + 8 + 6) // 2
    assert (pairs.first.diff() >= 0).all()


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        (cloud(2, 1e-3, cell=1e-3 * np.eye(3), pbc=[True] * 3), "limit of 5,000"),
        (cloud(192, 1.28, cell=1.28 * np.eye(3), pbc=[True] * 3), "limit of 5,000"),
        (cloud(20_000, 3, cell=999 * np.eye(3), pbc=[True] * 3), "limit of 5,000"),
        (cloud(2, 1, pbc=[True] * 3), "periodic"),
        (cloud(2, 1, cell=np.ones((3, 3)), pbc=[True, True, False]), "independent vector"),
    ],
)
def test_impossible_cells_are_refused(structure, cause):
    with pytest.raises(InputError, match=f"Structure 1 .*{cause}"):
        find_pairs(collate([OPEN["molecule"], structure]), CUTOFF)


@pytest.mark.parametrize(("structure", "cause"), [(cloud(20_000, 3), "limit of 5,000"), (cloud(2, 1, np.nan), "NaN")])
def test_impossible_molecules_are_refused(structure, cause, method):
    with pytest.raises(InputError, match=cause):
        find_pairs(collate([structure]), CUTOFF, method)


def test_torch_cluster_refuses_periodic_structures():
    with pytest.raises(InputError, match="open systems only"):
        find_pairs(collate([PERIODIC["wire"]]), CUTOFF, "torch-cluster")
