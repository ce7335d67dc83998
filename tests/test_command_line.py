"""From a file to shards, a model, an error table and ASE, as a user does it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
import yaml
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

import data_lmdb
import range_e3
from range_e3.cli import main
from range_e3.training.loop import Loop
from range_e3.training.trainer import Trainer

SMALL = {"cutoff": 3.0, "channels": 4, "edge_degree": 2, "radial_widths": [8], "heads": 2, "master_channels": 8}


def write_labelled(path, structures, shift=lambda atoms: 0.0):
    for seed, atoms in enumerate(structures):
        atoms.rattle(0.05, seed=seed)
        atoms.calc = EMT()
        labels = {"energy": atoms.get_potential_energy() + shift(atoms), "forces": atoms.get_forces()}
        atoms.calc = SinglePointCalculator(atoms, **labels, stress=atoms.get_stress() if atoms.pbc.all() else None)
    ase.io.write(path, structures)
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    structures = [molecule(name, info={"kind": name}) for name in ("H2O", "CH4") * 20]
    return write_labelled(tmp_path_factory.mktemp("data") / "molecules.xyz", structures)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "small.yaml"
    path.write_text(yaml.safe_dump({"model": SMALL, "train": {"epochs": 2, "batch_size": 4}}))
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data, recipe):
    folder = tmp_path_factory.mktemp("trained")
    main(["prepare", str(data), "--out", str(folder / "shards")])
    flags = ["--data.train", folder / "shards", "--train.epochs", 25, "--config", recipe, "--out", folder / "run"]
    main(["train", *map(str, flags)])
    return folder / "run"


@pytest.fixture
def train(run, recipe, data, tmp_path):
    def train(*flags, out="run", source=data):
        return run("train", "--config", recipe, "--data.train", source, "--out", tmp_path / out, *flags)

    return train


def log_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_training_learns_and_leaves_a_whole_run_folder(trained):
    names = {"config.yaml", "last.safetensors", "learning_curve.png", "metrics.jsonl", "model.safetensors"}
    assert {path.name for path in trained.iterdir()} == names | {
        "summary.json",
        "checkpoint.safetensors",
        "train_indices.npy",
        "valid_indices.npy",
    }
    log, summary = log_of(trained), json.loads((trained / "summary.json").read_text())
    assert [row["epoch"] for row in log] == list(range(1, 26))  # the flag beat the file that came after it
    assert log[-1]["train_loss"] < 0.15 * log[0]["train_loss"]
    assert summary["errors"]["valid"] == min(log, key=lambda row: row["valid_loss"])["valid"]


def test_evaluate_agrees_with_the_calculator_and_its_own_predictions(run, trained, data, tmp_path):
    status, out, _ = run("evaluate", trained, data, "--json", "--group-by", "kind", "--out", tmp_path / "report")
    metrics, frames = json.loads(out), ase.io.read(tmp_path / "report/predictions.xyz", ":")
    calculator = range_e3.Calculator(trained / "model.safetensors")
    energy = np.array([calculator.get_potential_energy(atoms) - atoms.get_potential_energy() for atoms in frames])
    forces = [calculator.get_forces(atoms) - atoms.get_forces() for atoms in frames]
    assert status == 0 and metrics["structures"] == 40 and (tmp_path / "report/parity.png").stat().st_size
    assert metrics["energy_mae"] == pytest.approx(np.abs(energy).mean(), rel=1e-3)
    assert metrics["energy_rmse_per_atom"] == pytest.approx(np.sqrt(np.mean((energy / ([3, 5] * 20)) ** 2)), rel=1e-3)
    assert metrics["forces_rmse"] == pytest.approx(np.sqrt(np.mean(np.concatenate(forces) ** 2)), rel=1e-3)
    assert metrics["groups"]["CH4"]["forces_mae"] == pytest.approx(np.abs(forces[1::2]).mean(), rel=1e-3)
    assert frames[7].info["predicted_energy"] - frames[7].get_potential_energy() == pytest.approx(energy[7], abs=1e-4)
    np.testing.assert_allclose(frames[7].arrays["predicted_forces"] - frames[7].get_forces(), forces[7], atol=1e-4)

    table = run("evaluate", trained, data, "--group_by", "kind")[1].splitlines()
    assert "meV/Å" in table[1] and [line.split()[0] for line in table[2:]] == ["CH4", "H2O", "all"]
    assert table[-1].endswith(f"{1000 * metrics['forces_rmse']:.2f}")
    assert run("evaluate", trained, tmp_path / "report/predictions.xyz")[0] == 0


def test_predictions_are_never_mistaken_for_labels(run, trained, data, tmp_path):
    run("evaluate", trained, data, "--forces-key", "none", "--out", tmp_path / "report")
    metrics = json.loads(run("evaluate", trained, tmp_path / "report/predictions.xyz", "--json")[1])
    assert metrics["with_energy"] == 40 and metrics["forces_rmse"] is None


def test_inspect_describes_shards_files_and_models(run, trained, data):
    shards, file = (json.loads(run("inspect", path, "--json")[1]) for path in (trained.parent / "shards", data))
    assert shards == file and file["structures"] == 40 and file["atoms_range"] == [3, 5]
    assert "H, C, O" in run("inspect", data)[1] and "H, C, O" in run("inspect", trained)[1]


def test_a_saved_config_repeats_its_run_exactly_and_a_seed_keeps_the_split(run, train, tmp_path):
    train(out="first")
    run("train", "--config", tmp_path / "first/config.yaml", "--out", tmp_path / "again")
    train("--seed", 1, out="other")
    first, again, other = (tmp_path / name / "model.safetensors" for name in ("first", "again", "other"))
    assert first.read_bytes() == again.read_bytes() != other.read_bytes()
    assert range_e3.load(first).calibration == range_e3.load(other).calibration


def test_early_stopping_keeps_the_best_model_apart_from_the_last(train, tmp_path, monkeypatch):
    def worsen(self, *_):
        with torch.no_grad():
            self.trainer.average.backbone.readouts[0][0].weight.mul_(30)
        self.progress.steps, self.progress.seconds_computing = 1, 1.0

    monkeypatch.setattr(Loop, "train_epoch", worsen)
    train("--train.epochs", 20, "--train.patience", 3)
    assert len(log_of(tmp_path / "run")) == 4
    best, last = (
        range_e3.load(tmp_path / f"run/{name}.safetensors").backbone.readouts[0][0] for name in ("model", "last")
    )
    torch.testing.assert_close(last.weight, best.weight * 30**3)


def test_a_nan_stops_the_run_and_the_last_good_model_stays(train, tmp_path, monkeypatch):
    step = Trainer.step

    def spoil(self, batch):
        if self.steps == 13:
            self.weights[0].data.fill_(torch.nan)
        return step(self, batch)

    monkeypatch.setattr(Trainer, "step", spoil)
    status, out, error = train()
    assert status == 1 and not out and "not finite at step 14" in error
    assert all(weight.isfinite().all() for weight in range_e3.load(tmp_path / "run").parameters())
    assert not (tmp_path / "run/summary.json").exists()


def test_stress_is_trained_on(train, tmp_path):
    crystals = [bulk("Cu", a=a).repeat((2, 1, 1)) for a in np.linspace(3.4, 3.8, 24)]
    flags = ["--train.epochs", 25, "--train.energy_weight", 0, "--train.forces_weight", 0, "--model.cutoff", 3.3]
    train(*flags, "--data.valid_fraction", 0.2, source=write_labelled(tmp_path / "copper.xyz", crystals))
    labels = np.sqrt(np.mean([atoms.get_stress(voigt=False) ** 2 for atoms in crystals]))
    assert log_of(tmp_path / "run")[-1]["valid"]["stress_rmse"] < 0.2 * labels


def test_charge_becomes_an_input_where_it_varies(train, trained, tmp_path):
    ions = [molecule("H2O", info={"charge": charge}) for charge in (0, 1) * 20]
    train(source=write_labelled(tmp_path / "ions.xyz", ions, lambda atoms: 12.0 * atoms.info["charge"]))
    model = range_e3.load(tmp_path / "run")
    assert (model.config.charge_input, model.config.spin_input) == (True, False)
    assert not range_e3.load(trained).config.charge_input
    neutral, cation = (range_e3.Calculator(model).get_potential_energy(atoms) for atoms in ions[:2])
    assert cation - neutral == pytest.approx(12, abs=1.5)


@pytest.mark.parametrize("inside", [True, False], ids=["in the training file", "in a file of their own"])
def test_isolated_atoms_are_honoured(train, data, tmp_path, inside):
    lines = [f"1\nconfig_type=IsolatedAtom energy={e}\n{z} 0 0 0\n" for z, e in (("H", 3.21), ("C", 3.5), ("O", 4.6))]
    path = tmp_path / "atoms.xyz"
    path.write_text("".join(lines) + data.read_text() * inside)
    assert (train(source=path) if inside else train("--data.isolated_atoms", path))[0] == 0
    assert range_e3.Calculator(tmp_path / "run").get_potential_energy(Atoms("O")) == 4.6


def test_conditions_split_the_data_without_overlap(train, tmp_path):
    flags = ["--data.test_where", "index % 4 == 3", "--data.valid_where", "index < 8"]
    out = train(*flags, "--data.train_where", "kind == 'CH4'", "--model.long_range", "none")
    assert out[0] == 1 and "structure 0 (in the valid set) contains O, but this model knows H, C only" in out[2]
    out = train(*flags, "--data.train_where", "index < 32")[1]
    assert [line.split()[:2] for line in out.splitlines()[2:]] == [["train", "18"], ["valid", "6"], ["test", "10"]]


@pytest.mark.parametrize("frozen", [True, False])
def test_a_warm_start_goes_on_from_a_local_model(train, tmp_path, frozen):
    train("--model.long_range", "none", "--train.epochs", 8, out="local")
    flags = ["--train.warm_start", tmp_path / "local", "--train.freeze_backbone", frozen, "--model.master_degree", 2]
    assert train(*flags, "--model.tensor_channels", 4, "--train.learning_rate", 0.005)[0] == 0
    local, model = range_e3.load(tmp_path / "local"), range_e3.load(tmp_path / "run")
    assert all(map(torch.equal, local.backbone.parameters(), model.backbone.parameters())) == frozen
    assert model.config.master_degree == 2 and model.long_range.blocks["1"].output.weight.any()
    assert log_of(tmp_path / "run")[-1]["valid_loss"] < log_of(tmp_path / "local")[-1]["valid_loss"]
    shutil.rmtree(tmp_path / "local")
    assert "finished already" in train(*flags, "--model.tensor_channels", 4, "--train.learning_rate", 0.005)[2]


def test_a_model_with_masters_goes_on_as_it_is(train, trained, tmp_path):
    assert "cutoff is 5.0, but" in train("--train.warm_start", trained, "--model.cutoff", 5)[2]  # though a default
    assert "masters is 3, but the trained model has 2" in train("--train.warm_start", trained, "--model.masters", 3)[2]
    train("--train.warm_start", trained, "--train.learning_rate", 1e-9)
    best = min(row["valid_loss"] for row in log_of(trained))
    assert log_of(tmp_path / "run")[0]["valid_loss"] == pytest.approx(best, rel=1e-3)


def test_a_saved_config_leaves_open_what_was_open(run, trained, tmp_path):
    flags = ["--model.range_variant", "paper", "--model.layers", 3, "--train.epochs", 1, "--out", tmp_path / "run"]
    run("train", "--config", trained / "config.yaml", *flags)
    config = range_e3.load(tmp_path / "run").config
    assert (config.residual, config.smooth_scores, config.range_layers) == (False, False, (0, 1, 2))


def test_units_apply_to_files_beside_shards_and_are_never_forgotten(run, train, data, tmp_path):
    run("prepare", data, "--energy-unit", "kcal/mol", "--out", tmp_path / "shards")
    table = train("--data.valid", data, "--energy-unit", "kcal/mol", source=tmp_path / "shards")[1].splitlines()
    assert table[2].split()[1:] == table[3].split()[1:]
    assert "read in kcal/mol" in run("evaluate", tmp_path / "run", data)[2]
    assert run("evaluate", tmp_path / "run", data, "--energy-unit", "kcal/mol")[1].split()[-7:] == table[3].split()[1:]
    assert "cannot apply" in train("--energy-unit", "kcal/mol", source=tmp_path / "shards", out="other")[2]


def test_flags_as_people_type_them(run, data, tmp_path):
    flags = ["--model.range-layers", 1, "--model.radial_widths", "8,8", "--model.zbl", "--ignore-cell", "--seed=2"]
    parsed = yaml.safe_load(run("train", *flags, "--data.train", data, "--out", "run", "--print_config")[1])
    assert (parsed["model"]["range_layers"], parsed["model"]["radial_widths"]) == ([1], [8, 8])
    assert parsed["model"]["zbl"] and parsed["data"]["ignore_cell"] and parsed["seed"] == 2
    assert run("prepare", "--ignore-cell", data, "--out", tmp_path / "shards")[0] == 0
    error = run("train", "--train.patience", "none")[2].splitlines()
    assert len(error) == 2 and "patience" in error[0] and "or null" in error[0]


def splits_of(folder):
    return {path.name.partition("_")[0]: np.load(path).tolist() for path in folder.glob("*_indices.npy")}


def test_splits_by_mark_by_group_and_from_saved_indices(run, train, tmp_path):
    marks = ["train", "train", "valid", "test"] * 4
    waters = [molecule("H2O", info={"split": mark, "molecule": f"m{n // 4}"}) for n, mark in enumerate(marks)]
    source = write_labelled(tmp_path / "marked.xyz", waters)
    train(source=source, out="marked")
    expected = {name: [n for n, mark in enumerate(marks) if mark == name] for name in set(marks)}
    assert splits_of(tmp_path / "marked") == expected
    assert json.loads(run("evaluate", tmp_path / "marked", source, "--json")[1])["groups"].keys() == expected.keys()
    assert (
        json.loads(run("evaluate", tmp_path / "marked", source, "--where", "split == 'test'", "--json")[1])[
            "structures"
        ]
        == 4
    )

    source.write_text(source.read_text().replace("split=", "unused="))
    train("--data.split_by", "molecule", "--data.valid_fraction", 0.25, source=source, out="grouped")
    grouped = splits_of(tmp_path / "grouped")
    assert len(grouped["valid"]) == 4 and len({index // 4 for index in grouped["valid"]}) == 1

    saved = [word for name in expected for word in (f"--data.{name}_indices", tmp_path / f"marked/{name}_indices.npy")]
    train(*saved, source=source, out="saved")
    assert splits_of(tmp_path / "saved") == expected
    assert (
        "another set has taken"
        in train(*saved, "--data.test_indices", tmp_path / "marked/valid_indices.npy", source=source)[2]
    )


def test_a_random_split_leaves_every_element_in_training(train, data, tmp_path):
    source = tmp_path / "rare.xyz"
    structures = ase.io.read(data, ":")
    structures[data_lmdb.random_split(40, 0.05, 0)[1][0]] = molecule("NH3")
    assert train(source=write_labelled(source, structures))[0] == 0
    assert 7 in range_e3.load(tmp_path / "run").calibration.elements


def test_a_cell_in_wrong_units_is_named_before_training(train, data, tmp_path):
    source = tmp_path / "nanometres.xyz"
    source.write_text(data.read_text() + '1\nLattice="0.15 0 0 0 0.15 0 0 0 0.15" energy=1\nC 0 0 0\n')
    for flags in (["--data.test_where", "index == 40"], ["--data.valid_where", "index < 2"]):
        error = train(*flags, source=source)[2]
        assert "nanometres.xyz, structure 40" in error and "neighbours per atom" in error
    assert not (tmp_path / "run").exists()


def test_verify_finds_a_flipped_bit(run, data, tmp_path):
    assert "twice" in run("prepare", data, data.with_name("*.xyz"), "--out", tmp_path / "shards")[2]
    assert (
        run(
            "prepare",
            data,
            shutil.copy(data, tmp_path),
            "--out",
            tmp_path / "shards",
            "--shard-mb",
            0.04,
            "--workers",
            2,
        )[0]
        == 0
    )
    shards = sorted((tmp_path / "shards").glob("*.lmdb"))
    assert len(shards) > 1 and run("inspect", tmp_path / "shards", "--verify")[0] == 0
    content = bytearray(shards[-1].read_bytes())
    content[-1] ^= 1
    shards[-1].write_bytes(content)
    status, _, error = run("inspect", tmp_path / "shards", "--verify")
    assert status == 1 and shards[-1].name in error


def test_tensorboard_gets_the_log(train, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train("--train.tensorboard")
    scalars = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("valid/forces_rmse")
    logged = [row["valid"]["forces_rmse"] for row in log_of(tmp_path / "run")]
    assert [scalar.value for scalar in scalars] == pytest.approx(logged)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_training_on_cuda_follows_the_cpu(train, tmp_path):
    flags = ["--train.dtype", "float64", "--train.optimizer", "adam"]
    assert train(*flags, out="cpu")[0] == train(*flags, "--train.device", "cuda", "--train.workers", 2)[0] == 0
    assert log_of(tmp_path / "run")[-1]["valid"] == pytest.approx(log_of(tmp_path / "cpu")[-1]["valid"], rel=1e-5)


def test_evaluate_reads_as_training_did(run, train, tmp_path):
    boxed = [molecule("H2O", cell=[2.9] * 3, pbc=True, info={"monomers": -700.0 - n}) for n in range(12)]
    source = write_labelled(tmp_path / "boxed.xyz", boxed, lambda atoms: atoms.info["monomers"])
    train("--data.ignore_cell", "true", "--data.relative_to", "[monomers]", source=source)

    def evaluate(*flags):
        return json.loads(run("evaluate", tmp_path / "run", source, "--json", *flags)[1])

    assert evaluate() == evaluate("--ignore-cell", "--relative-to", "[monomers]") != evaluate("--ignore-cell", "false")
    assert evaluate()["energy_rmse"] < 5 and evaluate("--relative-to", "[]")["energy_rmse"] > 690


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


def test_a_finished_run_is_never_overwritten(run, trained, data):
    before = {path: path.read_bytes() for path in trained.iterdir()}
    for words in (["train", "--data.train", data], ["evaluate", trained, data], ["prepare", data], ["demo"]):
        status, _, error = run(*words, "--out", trained)
        assert status == 1 and "another --out" in error
    assert before == {path: path.read_bytes() for path in trained.iterdir()}


def test_evaluate_names_an_unknown_element_or_key_and_writes_nothing(run, trained, data, tmp_path):
    other = write_labelled(tmp_path / "other.xyz", [molecule("H2O"), molecule("NH3")])
    assert "other.xyz, structure 1 contains N" in run("evaluate", trained, other, "--out", tmp_path / "report")[2]
    assert "Choose one of atoms, charge, kind, spin" in run("evaluate", trained, data, "--group-by", "sort")[2]
    assert not (tmp_path / "report").exists()


def test_prepare_gives_the_same_shards_for_files_as_users_save_them(run, shared, tmp_path):
    sources = sorted((shared / "inputs/same").iterdir())
    for source in sources:
        assert run("prepare", source, "--out", tmp_path / source.stem)[0] == 0
        last = data_lmdb.Dataset(tmp_path / source.stem)[2]
        assert (last.energy, last.forces[0].tolist()) == (-2078.401345678, [0, 0.125, 1])
    assert len({run("inspect", tmp_path / source.stem, "--json")[1] for source in sources}) == 1


def test_prepare_refuses_bad_files_with_one_line(run, shared, tmp_path):
    for source in sorted((shared / "inputs/refused").iterdir()):
        status, out, error = run("prepare", source, "--out", tmp_path / "shards")
        assert status == 1 and not out and source.name in error and len(error.splitlines()) == 1
    assert not list(tmp_path.iterdir())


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


def test_the_demo_reports_each_model_and_plots(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    status, out, _ = run("demo", "--epochs", 1)
    assert status == 0 and "xTB" in out and "\nlocal " in out and "\nRANGE " in out and "\nequivariant " in out
    assert (tmp_path / "demo-2/energy_curve.png").stat().st_size
