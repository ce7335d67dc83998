"""How long a run goes on, and what it shows meanwhile."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import yaml
from matplotlib.figure import Figure
from tiny_runs import log_of

import range_e3
from data_lmdb import open_data
from range_e3.training import TrainConfig
from range_e3.training.defaults import default_rate, with_default_batch
from range_e3.training.loop import Loop
from range_e3.training.trainer import Trainer


def test_a_long_stall_does_not_stop_a_run_before_its_rate_has_fallen(train, tmp_path, monkeypatch):
    def stall(self):
        self.progress.steps, self.progress.seconds_computing = 1, 1.0

    monkeypatch.setattr(Loop, "train_epoch", stall)
    train("--train.epochs", 60, "--model.long_range", "none")
    assert len(log_of(tmp_path / "run")) == 60


def test_a_finished_run_goes_on_with_more_epochs_and_not_with_fewer(run, data, tmp_path):
    flags = ["--data.train", data, "--out", tmp_path, "--model.long_range", "none", "--model.channels", 4]
    flags += ["--model.edge_degree", 2, "--model.radial_widths", 8, "--train.warmup", 0.3, "--train.epochs"]
    run("train", *flags, 2)
    assert "finished already" in run("train", *flags[:-1])[2]  # the default of 100 is no wish for more
    before, options = log_of(tmp_path), yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert "Continuing after step" in run("train", *flags, 12)[2]
    log = log_of(tmp_path)
    assert log[:2] == before and [row["epoch"] for row in log] == list(range(1, 13))
    assert before[-1]["learning_rate"] == log[-1]["learning_rate"] == 0
    assert log[2]["learning_rate"] < 0.6 * log[3]["learning_rate"]  # it warms up again
    assert log[-1]["valid_loss"] < 0.5 * before[-1]["valid_loss"]
    assert json.loads((tmp_path / "summary.json").read_text())["epochs"] == options["train"]["epochs"] + 10
    options["train"]["epochs"] = 12
    assert yaml.safe_load((tmp_path / "config.yaml").read_text()) == options
    assert "finished already" in run("train", *flags, 12)[2]
    assert "epochs was 12, not 2" in run("train", *flags, 2)[2]


def test_a_run_of_version_1_can_be_given_more_epochs(run, tmp_path, request):
    stored = request.path.with_name("stored")
    folder = shutil.copytree(stored / "run-v1", tmp_path / "run")
    flags = ["--config", stored / "run-v1/config.yaml", "--data.train", stored / "hydrogen.xyz", "--out", folder]
    assert run("train", *flags, "--train.epochs", 9)[0] == 0 and len(log_of(folder)) == 9
    assert "finished already" in run("train", *flags, "--train.epochs", 9)[2]
    assert run("train", *flags, "--train.epochs", 10, "--train.patience", "null")[0] == 0
    assert yaml.safe_load((folder / "config.yaml").read_text())["train"]["patience"] is None


def test_one_bad_step_is_skipped(train, tmp_path, monkeypatch):
    gradient = Trainer.gradient

    def once_infinite(self, batches):
        loss, slope = gradient(self, batches)
        return loss, slope * (torch.inf if self.steps == 13 else 1)

    monkeypatch.setattr(Trainer, "gradient", once_infinite)
    status, _, error = train()
    assert status == 0 and "not finite at step 14. That step is skipped." in error
    assert [(row["step"], row["skipped_steps"]) for row in log_of(tmp_path / "run")] == [(10, 0), (20, 1)]


def test_the_default_rate_halves_for_eight_times_the_steps_of_a_short_run():
    assert [default_rate(steps) for steps in (1, 1000, 8000, 1_000_000)] == [0.07, 0.07, 0.035, 0.007]


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_long_run_takes_a_lower_rate_and_records_it(train, trained, tmp_path, monkeypatch, is_warm):
    monkeypatch.setattr("range_e3.training.defaults.SHORT_RUN", 1e-6)
    train(*(["--train.warm_start", trained] if is_warm else []), out="long")
    rate = yaml.safe_load((tmp_path / "long" / "config.yaml").read_text())["train"]["learning_rate"]
    steps = log_of(tmp_path / "long")[-1]["step"]
    assert rate == pytest.approx(0.0007 / steps ** (1 / 3), rel=0.05)


@pytest.mark.parametrize(("flags", "expected"), [([], 0.035), (["--train.learning_rate", 0.07], 0.07)])
def test_more_epochs_lower_the_rate_unless_the_command_names_it(train, tmp_path, monkeypatch, flags, expected):
    monkeypatch.setattr("range_e3.training.defaults.SHORT_RUN", 1)
    flags = [*flags, "--train.batch_size", 40, "--train.warmup", 0, "--train.epochs"]
    train(*flags, 1)
    train(*flags, 8)
    assert log_of(tmp_path / "run")[1]["learning_rate"] == pytest.approx(expected * 6 / 8)
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["train"]["learning_rate"] == expected
    assert "finished already" in train(*flags, 8)[2]


def test_the_default_batch_grows_with_the_run_and_gives_way_to_a_given_limit():
    sizes = np.full(500, 15)
    short, long, endless = (with_default_batch(TrainConfig(epochs=n), sizes).batch_size for n in (10, 300, 10**6))
    assert 1 <= short < long < endless <= 64
    assert with_default_batch(TrainConfig(batch_atoms=100), sizes).batch_size is None


def test_each_line_has_the_loss_the_errors_and_the_times(train, tmp_path):
    error, first = train()[2], log_of(tmp_path / "run")[0]
    line = re.search(r"epoch 1 of 2: loss (\S+); valid RMSE .*, (\S+) meV/Å; time \d+:\d\d, \d+:\d\d left", error)
    assert float(line[1]) == pytest.approx(first["train_loss"], rel=0.01)
    assert float(line[2]) == pytest.approx(1000 * first["valid"]["forces_rmse"], abs=0.01)


def test_the_parity_plot_gives_the_errors_of_each_group(trained, data, tmp_path, monkeypatch):
    structures, figures, save = list(open_data(data)), [], Figure.savefig
    for structure in structures:
        structure.metadata["kind"] = {"H2O": r"$\water$", "CH4": "_methane"}[structure.metadata["kind"]]
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.append(figure) or save(figure, path))
    errors = range_e3.evaluate(range_e3.load(trained), structures, group_by="kind", out=tmp_path / "report")
    forces = figures[0].axes[1]
    assert f"RMSE {1000 * errors['forces_rmse']:.2f} meV/Å" in forces.get_title()
    assert [text.get_text() for text in forces.get_legend().get_texts()] == [
        f"{name}: MAE {1000 * group['forces_mae']:.2f}, RMSE {1000 * group['forces_rmse']:.2f} meV/Å"
        for name, group in errors["groups"].items()
    ]
    assert [len(line.get_xdata()) for line in forces.lines[1:]] == [20 * 3 * 3, 20 * 5 * 3]


def test_weights_and_biases_gets_the_log_offline_under_one_id(train, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logged, log = [], wandb.Run.log

    def noting(run, figures, step):
        logged.append((run.id, step, figures["valid/forces_rmse"]))
        log(run, figures, step)

    monkeypatch.setattr(wandb.Run, "log", noting)
    assert train("--train.wandb")[0] == train("--train.wandb", "--train.epochs", 3)[0] == 0
    wandb.teardown()
    own_id = (tmp_path / "run/wandb/id").read_text()
    assert logged == [(own_id, row["step"], row["valid"]["forces_rmse"]) for row in log_of(tmp_path / "run")]
    stored = b"".join(path.read_bytes() for path in tmp_path.glob(f"run/wandb/offline-run-*/run-{own_id}.wandb"))
    assert repr(logged[-1][2]).encode() in stored
