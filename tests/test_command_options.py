"""Flags, config files and the messages for mistakes in them."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from ase import Atoms
from ase.build import molecule

import range_e3
from data_lmdb import InputError


def test_a_saved_config_repeats_its_run_exactly_and_a_seed_keeps_the_split(run, train, tmp_path):
    train(out="first")
    run("train", "--config", tmp_path / "first/config.yaml", "--out", tmp_path / "again")
    train("--seed", 1, out="other")
    first, again, other = (tmp_path / name / "model.safetensors" for name in ("first", "again", "other"))
    assert first.read_bytes() == again.read_bytes() != other.read_bytes()
    assert range_e3.load(first).calibration == range_e3.load(other).calibration


def test_a_saved_config_leaves_open_what_was_open(run, trained, tmp_path):
    flags = ["--model.range_variant", "paper", "--model.layers", 3, "--train.epochs", 1, "--out", tmp_path / "run"]
    run("train", "--config", trained / "config.yaml", *flags)
    config = range_e3.load(tmp_path / "run").config
    assert (config.residual, config.smooth_scores, config.range_layers) == (False, False, (0, 1, 2))


def test_flags_as_people_type_them(run, data, tmp_path):
    flags = ["--model.range-layers", 1, "--model.radial_widths", "8,8", "--model.zbl", "--ignore-cell", "--seed=2"]
    parsed = yaml.safe_load(run("train", *flags, "--data.train", data, "--out", "run", "--print_config")[1])
    assert (parsed["model"]["range_layers"], parsed["model"]["radial_widths"]) == ([1], [8, 8])
    assert parsed["model"]["zbl"] and parsed["data"]["ignore_cell"] and parsed["seed"] == 2
    assert run("prepare", "--ignore-cell", data, "--out", tmp_path / "shards")[0] == 0
    error = run("train", "--data.train", data, "--out", tmp_path / "run", "--train.patience", "none")[2]
    assert error == "error: patience is 'none', but must be a whole number or null.\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.chanels", 3], "chanels"),
        (["--model.backbone", "gemnet"], "nequip"),
        (["--train.epochs", 0], "epochs is 0"),
        (["--train.device", "abacus"], "'abacus' cannot be used"),
        (["--data.valid", "absent.xyz"], "absent.xyz"),
        (["--data.energy-unit", "furlong"], "furlong"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--train.energy_weight", 0, "--train.forces_weight", 0], "no label"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(train, tmp_path, flags, message):
    status, out, error = train(*flags)
    assert status == 1 and not out and message in error and error.count("error:") == 1
    assert not (tmp_path / "run").exists()


def test_a_config_file_saved_on_windows_reads_the_same(run, data, tmp_path):
    text = "model:\n  channels: 4  # Å\n  cutoff: 3\n  long_range: none\ntrain:\n  epochs: 1\n  learning_rate: 1e-2\n"
    (tmp_path / "windows.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = ["--model.edge_degree", 2, "--model.radial_widths", "[8]", "--data.train", data, "--out", tmp_path / "run"]
    assert run("train", "--config", tmp_path / "windows.yaml", *flags)[0] == 0
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["train"]["learning_rate"] == 0.01


def test_a_real_process_shows_no_traceback():
    command = [sys.executable, "-m", "range_e3", "inspect", "absent.xyz"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("error: ") and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    "recipe", sorted(Path(__file__).parents[1].glob("scripts/configs/*.yaml")), ids=lambda p: p.stem
)
def test_every_recipe_parses(run, recipe):
    status, out, _ = run("train", "--config", recipe, "--data.train", "data", "--out", "run", "--print_config")
    assert (
        status == 0 and yaml.safe_load(out)["train"]["epochs"] == yaml.safe_load(recipe.read_text())["train"]["epochs"]
    )


def test_a_recipe_is_found_by_its_name(run):
    flags = ["--data.train", "data", "--out", "run", "--print_config"]
    by_path = run("train", "--config", Path(__file__).parents[1] / "scripts/configs/cumulene.yaml", *flags)
    assert run("train", "--config", "cumulene", *flags) == by_path != run("train", *flags)


@pytest.mark.parametrize(
    ("options", "unused"),
    [
        ({"backbone": "painn", "edge_degree": 3}, "edge_degree"),
        ({"long_range": "none", "masters": 2, "mesh": [4, 4, 4]}, "masters, mesh"),
        ({"tensor_channels": 8}, "tensor_channels"),
        ({"range_variant": "paper", "reach": 9}, "reach"),
    ],
)
def test_an_option_without_effect_is_said_aloud(options, unused):
    with pytest.warns(range_e3.UnusedOptionWarning, match=f"makes no use of {unused}\\.$"):
        range_e3.build_model([1], channels=4, **options)


def test_training_says_so_too_but_not_when_it_repeats_a_run(run, train, tmp_path):
    error = train("--model.backbone", "schnet", "--train.dipole_weight", 5, "--train.stress_weight", 5)[2]
    assert "makes no use of edge_degree, radial_widths" in error
    assert "this model predicts no dipole" in error and "the training set has no stress" in error
    train(out="first")
    status, _, error = run("train", "--config", tmp_path / "first/config.yaml", "--out", tmp_path / "again")
    assert status == 0 and "warning" not in error


@pytest.mark.parametrize(
    ("name", "value"), [("channels", "many"), ("channels", True), ("channels", 2.5), ("zbl", 3), ("radial_widths", [0])]
)
def test_a_keyword_and_a_flag_get_the_same_message(train, name, value):
    with pytest.raises(InputError, match=f"^{name} is") as refusal:
        range_e3.build_model([1], **{name: value})
    assert train(f"--model.{name}={value}")[2] == f"error: {refusal.value}\n"


@pytest.mark.parametrize(
    "options",
    [
        {"master_degree": 0},
        {"encoding": False},
        {"encoding": False, "periodic_encoding": True},
        {"encoding": False, "master_degree": 1, "solid_harmonics": True},
        {"range_variant": "paper"},
        {"layers": 1},
        {"layers": 1, "backbone": "nequip"},
        {"interaction": "nonlinear"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::range_e3.UnusedOptionWarning")
def test_an_option_that_is_declared_idle_changes_nothing(build, options):
    model = build(fused=False, **options)
    atoms = molecule("CH3OH", cell=[9, 9, 9], pbc=True) + Atoms("H2", [[3, 2, 0], [3, 2, 0.8]])
    idle = {name: value for name, value in model.config.resolved().items() if name not in model.config.effective()}
    assert idle
    others = {"reach": 20, "tensor_channels": 6, "hidden_degree": 3, "zbl_form": "mace", "zbl_power": 3, "zbl_scale": 2}
    others |= {"centroid_shells": 4, "smearing": 2, "permittivity": 2, "charge_reach": 20}
    for name, value in idle.items():
        other = not value if isinstance(value, bool) else others[name]
        changed = build(fused=False, **options | {name: other})
        energies = [range_e3.Calculator(each).get_potential_energy(atoms) for each in (model, changed)]
        assert energies[0] == energies[1] != 0, name
