"""Files of released formats must open, and mean the same, in every later release. Never regenerate them."""

import json
import shutil
from pathlib import Path

import ase.io
import pytest
import yaml
from ase import Atoms

import data_lmdb
import range_e3
from range_e3.long_range.masters.options import PAPER_BLOCK

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize(
    ("name", "energy", "force"),
    [
        ("mace-v1", -3103.3185436835774, 2.558689111314274),
        ("nequip-v1", -3113.129574801134, 0.005192487277321628),
        ("painn-ewald-v1", -1.0574177524061488, 0.03788540503729241),
        ("schnet-p3m-v1", 0.5402200675582308, 0.10977105586367196),
        ("so3krates-v1", -0.17640308507570884, -0.010385915575140944),
    ],
)
def test_a_stored_model_predicts_what_it_did(name, energy, force):
    positions = [[0, 0.7, 0], [0, -0.8, 0.1], [-1.1, 1, 0], [0.9, -1.1, 0.3], [0.4, 1.1, 0.9], [0.4, 1.1, -0.8]]
    atoms = Atoms("COH4", positions, cell=[3.5, 9, 9], pbc=[True, False, False], info={"charge": 1, "spin": 2})
    atoms.calc = range_e3.Calculator(STORED / f"{name}.safetensors", dtype="float64", fused=False)
    assert (atoms.get_potential_energy(), atoms.get_forces()[2, 1]) == pytest.approx((energy, force), rel=1e-10)


@pytest.mark.parametrize(
    ("name", "energy", "force"),
    [
        ("mace-v1", -5076.288592279358, 574.2526836852184),
        ("nequip-v1", -5127.7389135755775, 41.37685300479308),
        ("so3krates-v1", 0.8217065893151793, 0.006562942493105942),
    ],
)
def test_stored_masters_still_belong_to_the_whole_structure_also_when_saved_again(name, energy, force, tmp_path):
    positions = [[0, 0, 0], [0.9, 0.2, 0], [30, 0, 0], [31.1, 0.3, 0], [29.4, 0.8, 0.2]]
    atoms = Atoms("OHCOH", positions, info={"charge": 1, "spin": 2})
    range_e3.save(range_e3.load(STORED / f"{name}.safetensors"), tmp_path / "again.safetensors")
    for path in (STORED / f"{name}.safetensors", tmp_path / "again.safetensors"):
        atoms.calc = range_e3.Calculator(path, dtype="float64")
        assert (atoms.get_potential_energy(), atoms.get_forces()[1, 0]) == pytest.approx((energy, force), rel=1e-10)


def test_a_stored_model_of_version_2_predicts_what_it_did_on_linked_molecules():
    positions = [[0, 0, 0], [0.9, 0.2, 0], [-0.3, 1.4, 0], [4.4, 0, 0], [5.3, 0.3, 0]]
    atoms = Atoms("OHHOH", positions, cell=[9.4, 20, 20], pbc=True)
    atoms.calc = range_e3.Calculator(STORED / "fragments-v2.safetensors")
    assert (atoms.get_potential_energy(), atoms.get_forces()[1, 0]) == pytest.approx(
        (-9.68896422739384, -3.0796466651873273), rel=1e-10
    )


def test_the_changelogs_options_give_the_masters_of_version_1():
    stored = range_e3.load(STORED / "so3krates-v1.safetensors").config
    old_block = {"size_gate": True, "bounded_scores": False, "direct_path": False, "bounded_tensors": False}
    left_open = dict.fromkeys(("reach", "encoding", "encode_molecules", *PAPER_BLOCK))
    assert range_e3.ModelConfig(stored.resolved() | left_open | old_block) == stored


def test_stored_shards_open_whole():
    shards = data_lmdb.Dataset(STORED / "shards-v1")
    shards.verify()
    (ion,) = shards
    assert (ion.numbers.tolist(), ion.positions[1, 2], ion.cell[1, 1], ion.pbc.tolist()) == (
        [8, 1],
        0.97,
        4,
        [True, True, False],
    )
    assert (ion.energy, ion.forces[1, 2], ion.stress[2, 2]) == (-2060.125, -0.5, 0.03)
    assert (ion.charge, ion.spin, ion.metadata) == (-1, 3, {"kind": "hydroxide"})


@pytest.mark.parametrize("gate", ["true", "null"])  # as its config file has it, or left to the default
def test_a_stored_run_continues_mid_epoch_to_where_it_would_have_ended(run, tmp_path, gate):
    folder = shutil.copytree(STORED / "run-v1", tmp_path / "run")
    flags = ["--config", folder / "config.yaml", "--data.train", STORED / "hydrogen.xyz", "--out", folder]
    flags += ["--model.size_gate", gate]
    assert "model.direct_path was False, not True" in run("train", *flags, "--model.direct_path", "true")[2]
    error = run("train", *flags)[2]
    assert "Continuing after step 3." in error
    errors = json.loads((folder / "summary.json").read_text())["errors"]
    assert errors["valid"]["forces_rmse"] == pytest.approx(2.8713519419144524, rel=1e-8)


def test_a_stored_warm_start_is_not_held_to_options_that_came_later(run, tmp_path):
    """Only the config file is compared with the command, so this stands for a run that got equivariant masters."""
    folder = shutil.copytree(STORED / "run-v1", tmp_path / "run")
    options = yaml.safe_load((folder / "config.yaml").read_text())
    options["train"]["warm_start"], options["model"]["master_degree"] = "gone.safetensors", 1
    (folder / "config.yaml").write_text(yaml.safe_dump(options))
    flags = ["--config", folder / "config.yaml", "--data.train", STORED / "hydrogen.xyz", "--out", folder]
    assert "Continuing after step 3." in run("train", *flags)[2]


def test_a_stored_model_can_be_trained_further(run, tmp_path):
    flags = ["--data.train", STORED / "hydrogen.xyz", "--train.epochs", 1, "--out", tmp_path / "run"]
    assert run("train", "--train.warm_start", STORED / "run-v1", *flags)[0] == 0
    assert range_e3.load(tmp_path / "run").config == range_e3.load(STORED / "run-v1").config
    assert range_e3.load(tmp_path / "run").calibration.domain is None  # what it first learned is not known


def test_a_stored_simulation_of_beads_continues_to_where_it_would_have_ended(run, tmp_path):
    folder = shutil.copytree(STORED / "md-v1", tmp_path / "md")
    flags = ["--steps", 12, "--timestep", 5, "--dtype", "float64", "--write_every", 4, "--out", folder]
    assert "Continuing after step 5." in run("md", STORED / "beads-v1.safetensors", STORED / "beads.xyz", *flags)[2]
    frames = ase.io.read(folder / "trajectory-0.xyz", ":")
    assert len(frames) == 4 and frames[-1].positions[3] == pytest.approx([2.08222181, 2.04303511, 1.3122779], abs=1e-7)
