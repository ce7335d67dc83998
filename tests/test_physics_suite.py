"""The physics suite itself: each check fails a model that deserves it, and a plug-in can run it from anywhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from small_models import BACKBONES, small

from backbones.kernels.tape import Tape
from range_e3.long_range import NoLongRange
from range_e3.testing import (
    CHECKS,
    Exemption,
    NothingToCompare,
    PhysicsSuite,
    Subject,
    Violation,
    assert_close,
    perturb,
)
from range_e3.testing.comparisons import NotFinite
from range_e3.testing.structures import CUTOFF

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "physics-suite.md").read_text(encoding="utf-8")
LOCAL = small(**BACKBONES["schnet"], long_range="none")
FOR_ANY_MODEL = {name for name, check in CHECKS.items() if not check.needs_charges}


class Flawed(NoLongRange):
    """A block that adds `flaw(block, batch, edges)` to each structure's energy."""

    def __init__(self, flaw, fused):
        super().__init__()
        self.flaw, self.has_fused_kernels = flaw, fused
        self.weight = torch.nn.Parameter(torch.tensor(0.1))

    def start(self, batch, edges, features):
        return self.flaw(self, batch, edges).to(edges.vectors.dtype)

    def exchange(self, layer, features, local, state):
        return local.features, state

    def energy(self, state):
        return self.weight * state


def flawed(flaw):
    def prepare(model):
        perturb(model)
        fused = any(getattr(module, "fused", False) for module in model.modules())
        model.long_range = Flawed(flaw, fused).to(model.dtype)

    return Subject(LOCAL, prepare)


def over_atoms(batch, values):
    return values.new_zeros(len(batch)).index_add(0, batch.structure, values)


def over_pairs(batch, edges, values=1.0, power=4):
    """Σ values (1 - r / cutoff)^power."""
    terms = values * torch.relu(1 - edges.vectors.norm(dim=1) / CUTOFF) ** power
    return terms.new_zeros(len(batch)).index_add(0, batch.structure[edges.first], terms)


def sound(block, batch, edges):
    return over_pairs(batch, edges)


def with_a_favoured_axis(block, batch, edges):
    return over_pairs(batch, edges, edges.vectors[:, 0] ** 2)


def chiral(block, batch, edges):
    nearness = torch.relu(1 - edges.vectors.norm(dim=1, keepdim=True) / CUTOFF)
    moments = []
    for power in (4, 5, 7):
        terms = 10 * nearness**power * edges.vectors
        moment = terms.new_zeros(len(batch.numbers), 3).index_add(0, edges.first, terms)
        moments.append(moment.index_add(0, edges.second, -terms))
    return over_atoms(batch, (torch.linalg.cross(moments[0], moments[1]) * moments[2]).sum(1))


def in_a_field(block, batch, edges):
    return over_atoms(batch, batch.positions[:, 0].sin())


def telling_first_from_second(block, batch, edges):
    return over_pairs(batch, edges, batch.numbers[edges.first])


def detached(block, batch, edges):
    return over_pairs(batch, edges).detach()


def with_a_detached_volume(block, batch, edges):
    return torch.linalg.det(batch.cell).detach()


def with_a_force_jump_at_the_cutoff(block, batch, edges):
    return 1e-2 * over_pairs(batch, edges, power=1)


def leaking_across_the_batch(block, batch, edges):
    return 1e-6 * over_pairs(batch, edges).mean().expand(len(batch))


def blind_to_images(block, batch, edges):
    return over_pairs(batch, edges, (batch.positions[edges.first] - batch.positions[edges.second]).square().sum(1))


def reading_the_cell(block, batch, edges):
    return batch.cell.square().sum((1, 2))


def not_extensive(block, batch, edges):
    return over_pairs(batch, edges) ** 2


def with_the_root_of_zero(block, batch, edges):
    centroids = torch.stack([over_atoms(batch, column) for column in batch.positions.T], 1) / batch.sizes[:, None]
    return over_atoms(batch, (batch.positions - centroids[batch.structure]).square().sum(1).sqrt())


def idle(block, batch, edges):
    return 0 * over_pairs(batch, edges)


def wrong_when_fused(block, batch, edges):
    return over_pairs(batch, edges, 1 + 1e-6 if block.has_fused_kernels else 1)


def subtracting_in_float32(block, batch, edges):
    positions = batch.positions.to(edges.vectors.dtype)
    return over_pairs(batch, edges, torch.cos(100 * (positions[edges.first] - positions[edges.second])).sum(1))


def wrong_when_frozen(block, batch, edges):
    return over_pairs(batch, edges, 1 if block.weight.requires_grad else 1.1)


FLAWS = {
    "rotation": with_a_favoured_axis,
    "inversion": chiral,
    "translation": in_a_field,
    "permutation": telling_first_from_second,
    "balance": in_a_field,
    "forces": detached,
    "stress": with_a_detached_volume,
    "continuity": with_a_force_jump_at_the_cutoff,
    "parting": with_a_force_jump_at_the_cutoff,
    "batching": leaking_across_the_batch,
    "wrapping": blind_to_images,
    "cell_choice": reading_the_cell,
    "supercell": not_extensive,
    "additivity": not_extensive,
    "vacuum": reading_the_cell,
    "finite_gradients": with_the_root_of_zero,
    "used_weights": idle,
    "kernels": wrong_when_fused,
    "float32": subtracting_in_float32,
    "tables": wrong_when_frozen,
    "calculator": wrong_when_frozen,
}


@pytest.mark.parametrize("check", FLAWS)
def test_a_check_fails_its_flaw(check):
    with pytest.raises(NotFinite if check == "finite_gradients" else Violation):
        CHECKS[check](flawed(FLAWS[check]))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("dipole", lambda batch: over_atoms(batch, batch.numbers.double())[:, None].expand(-1, 3)),
        ("charges", lambda batch: batch.positions.norm(dim=1)),
        ("charges", lambda batch: torch.arange(len(batch.numbers))),
        ("born_charges", lambda batch: torch.eye(3).expand(len(batch.numbers), 3, 3) * len(batch)),
    ],
    ids=["does not turn", "sees the origin", "sees the order", "sees the batch"],
)
def test_outputs_fails_a_wrong_one(name, wrong):
    def prepare(model):
        model.long_range.start = lambda batch, edges, features: batch
        model.long_range.outputs = lambda batch: {name: wrong(batch)}

    with pytest.raises(Violation, match=name):
        CHECKS["outputs"](Subject(LOCAL, prepare))


def towards_x(batch):
    return 1e-6 * (batch.positions[:, 0] - batch.positions[:, 0].mean())


ELECTRIC_FLAWS = {
    "total_charge": ("charges", lambda charges, batch: charges + 1e-6),
    "neutrality": ("charges", lambda charges, batch: charges + towards_x(batch)),
    "born_charges": ("born_charges", lambda born, batch: born.mT),
    "born_symmetry": ("born_charges", lambda born, batch: born + towards_x(batch)[:, None, None]),
}


@pytest.mark.parametrize("check", ELECTRIC_FLAWS)
def test_an_electric_check_fails_its_flaw(check):
    name, spoil = ELECTRIC_FLAWS[check]

    def prepare(model):
        def spoiled(batch, **wanted):
            outputs = predict(batch, **wanted)
            return outputs | {name: spoil(outputs[name], batch)} if name in outputs else outputs

        perturb(model)
        predict, model.predict = model.predict, spoiled

    with pytest.raises(Violation, match="harge"):
        CHECKS[check](Subject(LOCAL | {"electrostatics": True}, prepare))


def test_coupling_fails_masters_that_write_nothing():
    def silence(model):
        perturb(model)
        model.long_range.become_identity()

    with pytest.raises(Violation, match="change by only"):
        CHECKS["coupling"](Subject(small(**BACKBONES["schnet"]), silence))


def test_model_file_fails_a_model_with_state_that_is_not_saved():
    def shift(model):
        perturb(model)
        model.backbone.output.register_forward_hook(lambda module, inputs, output: output + 1e-6)

    with pytest.raises(Violation, match="after loading"):
        CHECKS["model_file"](Subject(LOCAL, shift))


def test_every_check_is_shown_to_fail_and_is_documented():
    assert set(CHECKS) == {*FLAWS, *ELECTRIC_FLAWS, "coupling", "model_file", "outputs"}
    table = PAGE[PAGE.index("## The checks") : PAGE.index("## Exemptions")]
    assert set(re.findall(r"`(\w+)`", table)) == set(CHECKS)


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        (sound, set()),
        (with_a_favoured_axis, {"rotation", "outputs", "float32"}),  # the latter turns a model that is cast up
        (chiral, {"inversion"}),
        (with_a_force_jump_at_the_cutoff, {"continuity", "parting"}),
        (not_extensive, {"supercell", "additivity"}),
    ],
)
def test_a_flaw_fails_no_other_check(flaw, expected):
    subject, failed = flawed(flaw), set()
    for name in FOR_ANY_MODEL - {"model_file"}:  # no file can hold this block
        try:
            CHECKS[name](subject)
        except Violation:
            failed.add(name)
    assert failed == expected


@pytest.mark.parametrize("options", [LOCAL, small(), small(long_range="ewald")], ids=["local", "masters", "ewald"])
def test_the_last_calls_of_the_calculator_check_are_replayed_from_a_tape(monkeypatch, options):
    replay = Tape.__call__

    def after_some_replays_go_wrong(tape, inputs):
        replays.append(None)
        energy, forces, stress = results = replay(tape, inputs)
        if len(replays) > 3:  # past those with which a new tape is checked
            forces *= 1.001
        return results

    replays = []
    monkeypatch.setattr(Tape, "__call__", after_some_replays_go_wrong)
    with pytest.raises(Violation, match="forces from the calculator"):
        CHECKS["calculator"](Subject(options))


def test_a_model_that_gives_only_zeros_passes_no_comparison():
    def flatten(model):
        for weight in model.parameters():
            weight.data.zero_()

    subject = Subject(LOCAL, flatten)
    for name in FOR_ANY_MODEL - {"balance", "finite_gradients"}:  # zeros are right in these two
        with pytest.raises((NothingToCompare, Violation)):
            CHECKS[name](subject)


@pytest.mark.parametrize(
    ("found", "expected", "failure"),
    [(0, 0, NothingToCompare), (1e-9, 1e-9, NothingToCompare), (np.nan, 1, NotFinite), (1 + 1e-9, 1, Violation)],
)
def test_a_comparison_passes_neither_on_zeros_nor_on_nan(found, expected, failure):
    with pytest.raises(failure):
        assert_close(np.array([found]), np.array([expected]))


def run_exempt(flaw, check, structures, match=""):
    class Suite(PhysicsSuite):
        @classmethod
        def subject(cls, model):
            return flawed(flaw)

    Suite().test_physics("mine", check, structures, Exemption(checks=check, match=match, reason="By design."))


def test_an_exemption_excuses_only_the_failure_that_it_names():
    with pytest.raises(pytest.xfail.Exception, match="By design"):
        run_exempt(reading_the_cell, "supercell", ["crystal", "slab"], match="^energy")
    with pytest.raises(Violation, match="^energy"):
        run_exempt(reading_the_cell, "supercell", ["crystal"], match="^forces")
    with pytest.raises(pytest.fail.Exception, match="mine passes wrapping on 'crystal'"):
        run_exempt(reading_the_cell, "wrapping", ["crystal"])
    with pytest.raises(NotFinite):
        run_exempt(with_the_root_of_zero, "finite_gradients", ["one atom"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"checks": "rotations"}, "'rotations' among its checks, but the choices are: rotation,"),
        ({"checks": "rotation", "models": "min"}, "'min' among its models"),
        ({"checks": "stress", "structures": "methane"}, "'methane' among its structures"),
        ({"checks": "stress", "reason": " "}, "no reason"),
    ],
)
def test_an_exemption_that_names_nothing_is_refused(row, message):
    with pytest.raises(ValueError, match=message):
        suite = PhysicsSuite()
        suite.models, suite.exemptions = {"mine": LOCAL}, [Exemption(**{"reason": "By design."} | row)]
        suite._require_valid_tables()


def test_the_documented_file_runs_from_any_folder_and_explains_its_failures(tmp_path):
    forgetful = '\n\nclass TestForgetful(PhysicsSuite):\n    models = {"forgetful": SMALL | {"reach": "inf"}}\n'
    (tmp_path / "test_mine.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1] + forgetful)
    command = [sys.executable, "-m", "pytest", "-q", "-k", "TestMine or vacuum"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    out = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300).stdout
    assert re.search(rf"1 failed, {2 * len(FOR_ANY_MODEL) - 2} passed, \d+ deselected, 2 xfailed", out), out
    assert "energy in a box against without: off by" in out and "The structure is 'molecule'" in out


def test_nothing_else_in_the_package_imports_the_suite_or_pytest():
    others = [path for path in (ROOT / "range_e3").rglob("*.py") if path.parent.name != "testing"]
    importing = re.compile(r"^\s*(from|import) .*\b(pytest|testing)\b", re.MULTILINE)
    assert others and [path for path in others if importing.search(path.read_text(encoding="utf-8"))] == []
