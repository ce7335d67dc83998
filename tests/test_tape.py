"""A replayed tape against the computation that it recorded."""

import copy

import numpy as np
import pytest
import torch
from ase.build import molecule

import range_e3
from backbones.kernels.tape import Tape, Unrepeatable
from data_lmdb import Structure, collate
from range_e3.inference import predictor
from range_e3.inference.predictor import Predictor


def test_views_writes_in_place_and_constants_are_replayed_rightly():
    weight, computed = torch.arange(4.0), []

    def function(x):
        scale = weight.exp()
        before, total = x * scale, torch.zeros(2, 4)
        scale.mul_(2)
        total[1].add_(before.flip(0))
        computed.append(1)
        return {"sum": total.T + scale[:, None], "largest": (x + 1 + 2 + 3).max(0)}

    first = torch.ones(4)
    tape = Tape(lambda: function(first), [first])
    inputs = [torch.tensor([3.0, -1, 2, 7]), torch.tensor([0.0, 5, 1, 1])]
    found = [tape([x]) for x in inputs]
    assert len(computed) == 1
    torch.testing.assert_close(found, [function(x) for x in inputs], rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x * (2 * x).numpy()[0],
        lambda x: x * x.tolist()[0],
        lambda x: x * np.asarray(x)[0],
        lambda x: x + torch.rand(3),
    ],
)
def test_a_course_that_depends_on_the_values_is_refused(function):
    with pytest.raises(Unrepeatable):
        Tape(lambda: function(x), [x := torch.ones(3)])


@pytest.mark.parametrize(
    ("options", "repeatable"),
    [
        ({"backbone": "mace", "master_degree": 2, "zbl": True}, True),
        ({"backbone": "nequip", "range_variant": "paper"}, True),
        ({"backbone": "painn", "dtype": "float32", "channels": 64, "master_channels": 64}, True),
        ({"backbone": "schnet", "fused": False}, True),
        ({"backbone": "so3krates", "long_range": "ewald"}, True),
        ({"backbone": "schnet", "long_range": "p3m"}, False),
        ({"backbone": "schnet", "periodic_encoding": True}, False),
    ],
    ids=str,
)
def test_a_predictor_follows_moving_atoms_and_cells(build, options, repeatable):
    model = range_e3.freeze(build(**options))
    replaying, tolerance = Predictor(model, patience=0), 1e4 * torch.finfo(model.dtype).eps
    for seed in range(8):
        structures = [molecule("CH3CH2OH"), molecule("C6H6", cell=[7 + 0.01 * seed, 8, 2.9], pbc=[True, False, True])]
        for atoms in structures:
            atoms.rattle(0.02, seed=seed)
        batch = collate([Structure.from_atoms(atoms) for atoms in structures])
        found = replaying(batch, stress=True)
        for ours, plain in zip(found, model(batch, stress=True), strict=True):
            assert (ours - plain).abs().max() < tolerance * plain.abs().max()
    assert all(map(torch.equal, found, Predictor(model, patience=0)(batch, stress=True)))
    assert any(isinstance(tape, Tape) for tape in replaying.tapes.values()) == repeatable


def test_a_calculator_with_a_tape_notices_other_weights_elements_and_charges_and_can_be_copied(build):
    model, atoms = build(charge_input=True), molecule("CH3OH")
    with torch.inference_mode():
        calculator = range_e3.Calculator(model)

    def scale():
        for each in (model, calculator.model):
            each.backbone.embedding.weight.detach().mul_(1.5)

    for change in (scale, lambda: atoms.info.update(charge=1), lambda: atoms.numbers.put(2, 8), lambda: None):
        for _ in range(predictor.PATIENCE + 2):
            atoms.translate([0.01, 0, 0])
            calculator.get_forces(atoms)
        assert any(isinstance(tape, Tape) for tape in calculator._predictor.tapes.values())
        change()
        atoms.rattle(0.01)
        expected = model(collate([Structure.from_atoms(atoms)])).forces
        for each in (copy.deepcopy(calculator), calculator):
            np.testing.assert_allclose(each.get_forces(atoms), expected, atol=1e-10)
