"""Training in real processes: several ranks, signals, and runs that are taken up again."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from ase.build import molecule

import range_e3
from data_lmdb import Structure, collate, write_shards
from range_e3.evaluation import measure
from range_e3.runs.ranks import Ranks
from range_e3.training import DataConfig, RunConfig, TrainConfig
from range_e3.training import run as training_run
from range_e3.training.feed import Feed
from range_e3.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
SMALL = {"cutoff": 3.0, "channels": 4, "edge_degree": 2, "radial_widths": [8], "heads": 2, "master_channels": 8}
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def structures(count):
    """Of unlike sizes, and some lack a label, so that ranks hold unlike numbers of labels."""
    generator, result = np.random.default_rng(0), []
    for index in range(count):
        shape = Structure.from_atoms(molecule(("H2O", "CH3CH2OH", "CH4")[index % 3]))
        noise = generator.normal(scale=0.05, size=shape.positions.shape)
        labels = {"energy": float(np.square(noise).sum()), "forces": -2 * noise}
        labels.pop({1: "energy", 2: "forces"}.get(index % 5), None)
        result.append(replace(shape, positions=shape.positions + noise, **labels))
    return result


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    write_shards(structures(44), folder / "shards", shard_bytes=40_000)
    options = {"data": {"train": str(folder / "shards"), "test_where": "index < 7"}, "model": SMALL}
    options["train"] = {"epochs": 3, "batch_atoms": 14, "accumulate": 2}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(options))
    return folder / "recipe.yaml"


def torchrun(ranks, *words):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", *map(str, words)]
    return subprocess.run(
        command, env=ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True, timeout=300
    )


ONE_STEP = """
import sys, torch, data_lmdb, range_e3
from range_e3.evaluation import measure, run
from range_e3.runs.ranks import join_ranks
from range_e3.training import TrainConfig
from range_e3.training.trainer import Trainer

folder, shards = sys.argv[1:]
data, run.BATCH_ATOMS = data_lmdb.Dataset(shards), 10
with join_ranks("cpu") as (ranks, _):
    metrics = measure(range_e3.load(folder), data[:7], ranks).metrics()
    trainer = Trainer(range_e3.load(folder), TrainConfig(), 1, ranks)
    shares = [[0, 1, 2, 3], [4], []][ranks.rank]
    batches = [data_lmdb.collate([data[index] for index in shares])] if shares else []
    loss, gradient = trainer.gradient(batches)
    torch.save((metrics, loss, gradient), f"{folder}/{ranks.rank}.pt")
"""


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_share_one_gradient_and_count_each_structure_once(build, recipe, tmp_path, ranks):
    model, data = build(), structures(7)
    range_e3.save(model, tmp_path / "model.safetensors")
    (tmp_path / "step.py").write_text(ONE_STEP)
    result = torchrun(ranks, tmp_path / "step.py", tmp_path, recipe.with_name("shards"))
    assert result.returncode == 0, result.stderr
    metrics = {key: value for key, value in measure(model, data).metrics().items() if value is not None}
    loss, gradient = Trainer(model, TrainConfig(), 1).gradient([collate(data[:5])])
    for rank in range(ranks):
        found = torch.load(tmp_path / f"{rank}.pt")
        assert {key: found[0][key] for key in metrics} == pytest.approx(metrics, rel=1e-12) and metrics[
            "structures"
        ] == 7
        torch.testing.assert_close(found[1:], (loss, gradient), rtol=1e-10, atol=1e-13)


def test_accumulated_batches_give_the_gradient_of_one(build):
    trainer, data = Trainer(build(), TrainConfig(), 1), structures(5)
    parts = trainer.gradient([collate(data[:1]), collate(data[1:2]), collate(data[2:])])
    torch.testing.assert_close(parts, trainer.gradient([collate(data)]), rtol=1e-10, atol=1e-13)


def test_ranks_take_equal_steps_through_each_structure_once(build):
    data = [replace(structure, energy=float(index)) for index, structure in enumerate(structures(25))]
    config = RunConfig(data=DataConfig(train=""), out="run", train=TrainConfig(batch_atoms=12, accumulate=2, epochs=1))
    feeds = [Feed(data, config, Ranks(rank, 3)) for rank in range(3)]
    steps = [list(feed.load(1, 0, build())) for feed in feeds]
    assert {len(of_rank) for of_rank in steps} == {feeds[0].total_steps()} and [] in steps[2]
    assert sorted(e for of_rank in steps for step in of_rank for batch in step for e in batch.energy.tolist()) == list(
        range(25)
    )
    assert all(sum(len(batch.numbers) for share in step for batch in share) <= 24 for step in zip(*steps, strict=True))


def log_of(folder):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if "second" not in key and "wait" not in key} for row in rows]


def test_two_ranks_train_the_model_of_one(run, recipe, tmp_path):
    """With the defaults, SOAP in float32, whose eigenvectors amplify the rounding of a sum in another order.

    Over two seeds, that moved the training loss by up to 0.05% and the forces by up to 1%. Giving each rank's mean the
    same weight, as DistributedDataParallel does, moved the loss by 2 to 11% and the forces by 12 to 21%.
    """
    words = ["train", "--config", recipe, "--out"]
    assert run(*words, tmp_path / "one")[0] == 0
    result = torchrun(2, "-m", "range_e3", *words, tmp_path / "two")
    assert result.returncode == 0, result.stderr
    one, two = ([row["train_loss"] for row in log_of(tmp_path / name)] for name in ("one", "two"))
    assert len(one) == 3 and two == pytest.approx(one, rel=0.01)
    one, two = (range_e3.load(tmp_path / name)(collate(structures(44))).forces for name in ("one", "two"))
    assert (two - one).norm() < 0.04 * one.norm()


def test_two_ranks_train_the_very_weights_of_one_with_adam_in_float64(run, recipe, tmp_path):
    words = ["train", "--config", recipe, "--train.dtype", "float64", "--train.optimizer", "adam"]
    table = run(*words, "--out", tmp_path / "one")[1]
    result = torchrun(2, "-m", "range_e3", *words, "--out", tmp_path / "two")
    assert result.stdout == table, result.stderr
    one, two = (range_e3.load(tmp_path / name).state_dict() for name in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=0, atol=1e-6)
    assert len(log_of(tmp_path / "two")) == 3


# Sends this process a real signal at a chosen moment, which a test outside it could only race for. Of several ranks,
# only the second gets it. Signal 0 instead makes every larger write fail from then on, as on a full disk.
# Each process ends by printing how often it has come to that moment.
SIGNAL_AT = """
import os, resource, sys
from range_e3 import cli
from range_e3.long_range.domain import DomainSurvey
from range_e3.model.force_field import ForceField
from range_e3.runs import files, ranks
from range_e3.training.trainer import Trainer

number, moment, count = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
owner, name, counts = {
    "step": (Trainer, "step", lambda trainer: True),
    "save": (files.Path, "replace", lambda path: "checkpoint" in path.name),
    "survey": (DomainSurvey, "add", lambda survey: True),
    "training batch": (ForceField, "predict", lambda model: model.training),
    "scored batch": (ForceField, "predict", lambda model: not model.training),
}[moment]
original, calls = getattr(owner, name), 0
ranks.VOTE_SECONDS = 0

def counted(first, *others, **keywords):
    global calls
    if counts(first):
        calls += 1
        if calls == count and os.environ.get("RANK", "1") == "1":
            os.kill(os.getpid(), number) if number else resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    return original(first, *others, **keywords)

setattr(owner, name, counted)
try:
    cli.main(sys.argv[4:])
finally:
    print(f"rank {os.environ.get('RANK', 0)}: {calls} calls", file=sys.stderr)
"""


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("number", "moment", "count", "flags", "resumed_at"),
    [
        (signal.SIGTERM, "step", 12, ["--train.workers", 1], "11"),
        (signal.SIGKILL, "step", 13, ["--train.checkpoint_minutes", 0, "--train.optimizer", "adam"], "12"),
        (signal.SIGKILL, "save", 3, [], "the first epoch's end"),
        (signal.SIGKILL, "step", 3, [], None),
    ],
    ids=["SIGTERM", "SIGKILL", "SIGKILL while saving", "SIGKILL before any checkpoint"],
)
def test_a_broken_run_ends_as_an_unbroken_one(
    run, recipe, tmp_path, one_thread, number, moment, count, flags, resumed_at
):
    words = ["train", "--config", recipe, *flags, "--out"]
    command = [sys.executable, "-c", SIGNAL_AT, int(number), moment, count, *words, tmp_path / "broken"]
    result = subprocess.run(list(map(str, command)), env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert result.returncode == (143 if number == signal.SIGTERM else -9) and "Traceback" not in result.stderr

    _, table, error = run(*words, tmp_path / "broken")
    assert table == run(*words, tmp_path / "whole")[1] and table
    for name in ("model.safetensors", "last.safetensors"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    log = log_of(tmp_path / "whole")
    assert log_of(tmp_path / "broken") == log and log[0]["step"] < 12 < 13 < log[1]["step"]
    step = log[0]["step"] if moment == "save" else resumed_at
    assert f"Continuing after step {step}." in error if step else "Continuing" not in error
    assert ("Using the survey" in error) == (step is None)


def test_a_signal_to_one_rank_stops_both_and_they_go_on_exactly(recipe, tmp_path):
    (tmp_path / "signal_at.py").write_text(SIGNAL_AT)
    words = ["train", "--config", recipe, "--out"]
    stopped = torchrun(2, tmp_path / "signal_at.py", int(signal.SIGTERM), "step", 12, *words, tmp_path / "broken")
    assert stopped.returncode and "Stopped by SIGTERM after step 11" in stopped.stderr
    for name in ("broken", "whole"):
        assert torchrun(2, "-m", "range_e3", *words, tmp_path / name).returncode == 0
    assert (tmp_path / "broken/last.safetensors").read_bytes() == (tmp_path / "whole/last.safetensors").read_bytes()


def test_a_full_disk_stops_the_run_and_loses_nothing(run, recipe, tmp_path, one_thread):
    words = ["train", "--config", recipe, "--out"]
    command = [sys.executable, "-c", SIGNAL_AT, 0, "step", 12, *words, tmp_path / "full"]
    result = subprocess.run(list(map(str, command)), env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "File too large" in result.stderr and "last.safetensors" in result.stderr
    assert range_e3.load(tmp_path / "full") and not list((tmp_path / "full").glob("*.partial"))
    assert run(*words, tmp_path / "full")[1] == run(*words, tmp_path / "whole")[1] != ""


def test_only_the_same_run_may_use_a_folder(run, recipe, tmp_path, monkeypatch):
    words, step, inside = ["train", "--config", recipe, "--out", tmp_path / "run"], Trainer.step, []

    def intrude(self, batches):
        if not inside:
            inside.append(None)
            inside.append(run(*words)[2])
        return step(self, batches)

    monkeypatch.setattr(Trainer, "step", intrude)
    table = run(*words)[1]
    assert "Another process is running" in inside[1]

    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in (tmp_path / "run").iterdir()}
    assert run(*words, "--train.workers", 1)[:2] == (0, table)
    assert "train.learning_rate was 0.02, not 0.1" in run(*words, "--train.learning_rate", 0.1)[2]
    assert "seed was 0, not 1" in run(*words, "--seed", 1)[2]
    changed = structures(44)
    changed[20] = replace(changed[20], energy=1.0)
    write_shards(changed, tmp_path / "changed", shard_bytes=40_000)
    assert "on other data" in run(*words, "--data.train", tmp_path / "changed")[2]
    assert before == {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in (tmp_path / "run").iterdir()}


def test_a_model_is_never_overwritten_by_a_fresh_start(run, recipe, tmp_path, monkeypatch):
    words, begin = ["train", "--config", recipe, "--out", tmp_path / "run"], training_run.first_model

    def be_overtaken(*arguments):
        monkeypatch.setattr(training_run, "first_model", begin)
        run(*words)
        return begin(*arguments)

    monkeypatch.setattr(training_run, "first_model", be_overtaken)
    assert "has trained in" in run(*words)[2] and len(log_of(tmp_path / "run")) == 3
    (tmp_path / "run/checkpoint.safetensors").unlink()
    assert "without its checkpoint" in run(*words)[2] and len(log_of(tmp_path / "run")) == 3
    (tmp_path / "run/config.yaml").write_text("of: another tool")
    assert "not an empty folder" in run(*words)[2]


def test_a_run_that_never_saved_may_start_again_with_other_options(run, recipe, tmp_path):
    words = ["train", "--config", recipe, "--train.epochs", 1, "--out", tmp_path / "run"]
    assert "not finite" in run(*words, "--train.learning_rate", 1e30)[2]
    assert run(*words)[0] == 0


def test_a_missing_shard_is_named_before_training(run, recipe, tmp_path):
    write_shards(structures(44), tmp_path / "shards", shard_bytes=40_000)
    (shard := sorted((tmp_path / "shards").glob("*.lmdb"))[-1]).unlink()
    status, _, error = run("train", "--config", recipe, "--data.train", tmp_path / "shards", "--out", tmp_path / "run")
    assert status == 1 and shard.name in error and not (tmp_path / "run").exists()
