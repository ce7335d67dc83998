"""Tables by pair of elements, for the MACEs whose radial functions depend on both."""

import copy
import pickle

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk

import range_e3
from backbones.layers import pair_tables, pairs, tables
from data_lmdb import InputError, Structure, collate
from range_e3.inference.predictor import Predictor

MODELS = {
    "agnesi": {"interaction": "density", "agnesi": True},
    "nonlinear": {"interaction": "nonlinear"},
}


@pytest.fixture(params=MODELS)
def model(request, build):
    return build(range(1, 90), "float32", long_range="none", **MODELS[request.param])


@pytest.fixture
def fits(monkeypatch):
    """It grows by one for each pair of elements that is fitted."""
    found = []
    monkeypatch.setattr(pair_tables, "fit_tables", lambda *given: found.append(1) or tables.fit_tables(*given))
    return found


def alloy(*elements, seed=0):
    atoms = bulk("C", cubic=True).repeat((2, 1, 1))
    atoms.numbers = np.resize(elements, len(atoms))
    atoms.rattle(0.1)
    atoms.rattle(0.001, seed)
    return collate([Structure.from_atoms(atoms)])


def force_error(found, model, batch):
    exact = copy.deepcopy(model).double()(batch).forces
    return ((found.forces - exact).norm() / exact.norm()).item()


def test_each_pair_is_fitted_once_and_only_when_it_is_met(model, fits):
    frozen, ordered = range_e3.freeze(model), model.config.interaction == "nonlinear"
    assert not fits
    counts = []
    for elements in [(1, 8), (1, 8, 55), (8, 55)]:
        batch = alloy(*elements)
        assert force_error(frozen(batch), model, batch) < 2e-5
        counts.append(len(fits))
    assert counts == ([4, 9, 9] if ordered else [3, 6, 6])


def test_the_networks_do_not_run_where_tables_serve(model):
    frozen, batch = range_e3.freeze(model), alloy(6, 26)
    expected = frozen(batch).forces
    for name in frozen.backbone.radial_networks():
        for weight in frozen.backbone.get_submodule(name).parameters():
            weight.fill_(torch.nan)
    assert torch.equal(frozen(batch).forces, expected)


def test_no_bit_depends_on_earlier_structures_or_on_a_copy(model):
    used, batch = range_e3.freeze(model), alloy(6, 26)
    with torch.inference_mode():
        used.stacked_tables(batch)
    used(alloy(1, 6, 26))
    expected = range_e3.freeze(model)(batch).forces
    for each in (used, copy.deepcopy(used), pickle.loads(pickle.dumps(used))):
        assert torch.equal(each(batch).forces, expected)


def test_tapes_follow_the_elements(model):
    predictor = Predictor(range_e3.freeze(model), patience=0)
    for seed, elements in enumerate([(6, 26), (6, 26), (26, 6), (7, 26), (6, 26)]):
        batch = alloy(*elements, seed=seed)
        assert force_error(predictor(batch), model, batch) < 2e-5 and predictor.tapes


def test_an_atom_alone_needs_no_row_of_a_table(model):
    batch = collate([Structure.from_atoms(Atoms("Fe"))])
    assert torch.equal(range_e3.freeze(model)(batch).energy, model(batch).energy)


def test_chunks_keep_each_pair_with_its_elements(model, monkeypatch):
    batch = alloy(1, 6, 26)
    whole = model.double()(batch).forces
    monkeypatch.setattr(pairs, "CHUNK_PAIRS", 25)
    torch.testing.assert_close(model(batch).forces, whole, rtol=1e-10, atol=1e-12)


def test_many_elements_run_the_networks(model, fits):
    batch = alloy(*range(1, 12))
    assert torch.equal(range_e3.freeze(model)(batch).forces, model(batch).forces) and not fits


def test_a_table_that_misses_the_tolerance_is_not_used(model, monkeypatch):
    monkeypatch.setattr(tables, "INTERVALS", (4,))
    assert torch.equal(range_e3.freeze(model)(alloy(1, 8)).forces, model(alloy(1, 8)).forces)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bessel_frequencies": [1.0, 2.1]}, "has 2 entries, but radial_functions is 8"),
        ({"message_channels": [4]}, "has 1 entries, but layers is 2"),
        ({"interaction": "nonlinear", "radial_widths": []}, "needs a hidden layer"),
        ({"agnesi": True, "elements": [1000, 1001]}, "beads have none"),
    ],
)
def test_options_that_cannot_work_are_refused(build, options, message):
    with pytest.raises(InputError, match=message):
        build(**options)
