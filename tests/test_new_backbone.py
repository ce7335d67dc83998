"""The backbone of docs/new-backbone.md, defined outside the package."""

import importlib
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from ase.build import molecule

import range_e3
from backbones import BACKBONES
from data_lmdb import InputError

PAGE = (Path(__file__).parents[1] / "docs" / "new-backbone.md").read_text(encoding="utf-8")


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "pairwise.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(BACKBONES, "entries", dict(BACKBONES.entries))
    yield tmp_path
    sys.modules.pop("pairwise", None)


@pytest.mark.parametrize("options", [{}, {"master_degree": 2}, {"long_range": "ewald"}, {"long_range": "p3m"}], ids=str)
def test_a_registered_backbone_gets_every_long_range_block(package, options):
    range_e3.register_backbone("pairwise", importlib.import_module("pairwise").Pairwise)
    calculator = range_e3.Calculator(range_e3.build_model([1, 6, 8], "float64", backbone="pairwise", **options))
    atoms, water = molecule("CH3CH2OH"), molecule("H2O")
    water.translate([9, 2, 1])
    forces = calculator.get_forces(atoms + water)
    turned = atoms + water
    turned.rotate(90, "z")
    np.testing.assert_allclose(calculator.get_forces(turned), forces[:, [1, 0, 2]] * [-1, 1, 1], atol=1e-10)
    water.positions[1] += 0.2
    assert np.abs(calculator.get_forces(atoms + water) - forces)[:9].max() > 1e-8


def test_an_installed_backbone_trains_from_the_command_line_and_opens_again(package, run):
    (info := package / "pairwise-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: pairwise\nVersion: 1\n")
    group, entry = re.search(r'entry-points\."(.*)"\]\n(.*)', PAGE).groups()
    (info / "entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))
    rods, out = Path(range_e3.__file__).parent / "demo" / "rods.xyz", package / "run"
    flags = ["--model.backbone", "pairwise", "--model.master_degree", 2, "--train.epochs", 4]
    assert run("train", "--data.train", rods, "--data.train_where", "index < 80", "--out", out, *flags)[0] == 0
    losses = [json.loads(line)["valid_loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < 0.9 * losses[0]
    assert range_e3.load(out).config.channels == 16

    del BACKBONES.entries["pairwise"]
    (info / "entry_points.txt").unlink()
    with pytest.raises(InputError, match="backbone is 'pairwise'.* install its package"):
        range_e3.load(out)


def test_built_in_names_cannot_be_taken(package):
    with pytest.raises(ValueError, match="built-in"):
        range_e3.register_backbone("mace", importlib.import_module("pairwise").Pairwise)
