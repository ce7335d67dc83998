"""`range-e3 train` and the demo."""

import json
import shutil

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from tiny_runs import log_of, write_labelled

import range_e3
from range_e3.training.loop import Loop
from range_e3.training.progress.validation import Validation
from range_e3.training.trainer import Trainer


def test_training_learns_and_leaves_a_whole_run_folder(trained):
    names = {"config.yaml", "last.safetensors", "learning_curve.png", "metrics.jsonl", "model.safetensors"}
    assert {path.name for path in trained.iterdir()} == names | {
        ".lock",
        "summary.json",
        "survey.json",
        "checkpoint.safetensors",
        "train_indices.npy",
        "valid_indices.npy",
    }
    log, summary = log_of(trained), json.loads((trained / "summary.json").read_text())
    assert [row["epoch"] for row in log] == list(range(1, 26))  # the flag beat the file that came after it
    assert log[-1]["train_loss"] < 0.15 * log[0]["train_loss"]
    assert summary["errors"]["valid"] == min(log, key=lambda row: row["valid_loss"])["valid"]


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


@pytest.mark.parametrize("frozen", [True, False])
def test_a_warm_start_goes_on_from_a_local_model(train, tmp_path, frozen):
    flags = ["--data.valid_fraction", 0.3, "--train.epochs", 4]
    train(*flags, "--model.long_range", "none", out="local")
    flags += ["--train.warm_start", tmp_path / "local", "--train.freeze_backbone", frozen, "--model.master_degree", 2]
    assert train(*flags, "--model.tensor_channels", 4, "--train.learning_rate", 0.005)[0] == 0
    local, model = range_e3.load(tmp_path / "local"), range_e3.load(tmp_path / "run")
    assert all(map(torch.equal, local.backbone.parameters(), model.backbone.parameters())) == frozen
    assert model.config.master_degree == 2 and model.long_range.blocks["1"].output.weight.any()
    assert log_of(tmp_path / "run")[-1]["valid_loss"] < log_of(tmp_path / "local")[-1]["valid_loss"]
    shutil.rmtree(tmp_path / "local")
    assert "finished already" in train(*flags, "--model.tensor_channels", 4, "--train.learning_rate", 0.005)[2]


def test_a_model_with_masters_goes_on_as_it_is(train, trained, tmp_path):
    assert "cutoff is 5, but" in train("--train.warm_start", trained, "--model.cutoff", 5)[2]  # though a default
    assert "masters is 3, but the trained model has 2" in train("--train.warm_start", trained, "--model.masters", 3)[2]
    train("--train.warm_start", trained, "--train.learning_rate", 1e-9)
    best = min(row["valid_loss"] for row in log_of(trained))
    assert log_of(tmp_path / "run")[0]["valid_loss"] == pytest.approx(best, rel=1e-3)


def test_a_cell_in_wrong_units_is_named_before_training(train, data, tmp_path):
    source = tmp_path / "nanometres.xyz"
    source.write_text(data.read_text() + '1\nLattice="0.15 0 0 0 0.15 0 0 0 0.15" energy=1\nC 0 0 0\n')
    for flags in (["--data.test_where", "index == 40"], ["--data.valid_where", "index < 2"]):
        error = train(*flags, source=source)[2]
        assert "nanometres.xyz, structure 40" in error and "neighbours per atom" in error
    assert not (tmp_path / "run").exists()


def test_tensorboard_gets_the_log(train, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train("--train.tensorboard")
    scalars = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("valid/forces_rmse")
    logged = [row["valid"]["forces_rmse"] for row in log_of(tmp_path / "run")]
    assert [scalar.value for scalar in scalars] == pytest.approx(logged)


@pytest.mark.gpu
def test_training_on_cuda_follows_the_cpu(train, tmp_path):
    flags = ["--train.dtype", "float64", "--train.optimizer", "adam"]
    assert train(*flags, out="cpu")[0] == train(*flags, "--train.device", "cuda", "--train.workers", 2)[0] == 0
    assert log_of(tmp_path / "run")[-1]["valid"] == pytest.approx(log_of(tmp_path / "cpu")[-1]["valid"], rel=1e-5)


def test_a_finished_run_is_never_overwritten(run, trained, data):
    before = {path: path.read_bytes() for path in trained.iterdir()}
    for words in (["train", "--data.train", data], ["evaluate", trained, data], ["prepare", data], ["demo"]):
        status, _, error = run(*words, "--out", trained)
        assert status == 1 and "another --out" in error
    assert before == {path: path.read_bytes() for path in trained.iterdir()}


def test_the_demo_reports_each_model_and_plots(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    status, out, _ = run("demo", "--epochs", 1)
    assert status == 0 and "xTB" in out and "\nlocal " in out and "\nRANGE " in out and "\nequivariant " in out
    assert (tmp_path / "demo-2/energy_curve.png").stat().st_size


def test_a_run_that_diverges_in_its_first_validation_leaves_its_folder_to_other_options(train, monkeypatch):
    with monkeypatch.context() as diverging:
        diverging.setattr("range_e3.training.loop.validate", lambda *_: Validation(float("nan"), None, None, None))
        assert "Lower train.learning_rate" in train("--train.learning_rate", 0.5)[2]
    assert train()[0] == 0


def test_a_kept_survey_does_not_outlive_a_further_label(train, data, tmp_path, monkeypatch):
    frames, path = ase.io.read(data, ":"), tmp_path / "frames.xyz"
    monkeypatch.setattr("range_e3.training.loop.validate", lambda *_: Validation(float("nan"), None, None, None))
    ase.io.write(path, frames)
    assert ["Using the survey" in train(source=path)[2] for _ in range(2)] == [False, True]
    for atoms in frames:
        atoms.calc.results["dipole"] = np.ones(3)
    ase.io.write(path, frames)
    assert "Using the survey" not in train(source=path)[2]
