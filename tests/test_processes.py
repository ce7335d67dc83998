"""Training in real processes: several ranks, signals, and runs that are taken up again."""

import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from ase.build import molecule
from two_nodes import SECONDS, Cluster

import range_e3
from data_lmdb import Structure, collate, write_shards
from range_e3.cli import main
from range_e3.evaluation import measure
from range_e3.long_range.domain import DomainSurvey
from range_e3.model.force_field import ForceField
from range_e3.runs.ranks import Ranks, connected_ranks, own_device_name
from range_e3.training import DataConfig, RunConfig, TrainConfig
from range_e3.training import run as training_run
from range_e3.training.data.feed import Feed
from range_e3.training.data.passes import Passes
from range_e3.training.data.survey import Survey, calibrate
from range_e3.training.start import checkpoint as run_start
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


@pytest.fixture(scope="module")
def on_two_ranks(recipe, tmp_path_factory):
    """The folder of an unbroken run on one node."""
    folder = tmp_path_factory.mktemp("two_ranks")
    result = torchrun(2, "-m", "range_e3", "train", "--config", recipe, "--out", folder)
    assert result.returncode == 0, result.stderr
    return folder


def unlike_structures():
    """Each third of them holds an element, a charge, a cell or a gap that the others lack."""
    data = structures(15)
    water = data[0]
    apart = np.concatenate([water.positions, water.positions + [7, 0, 0]])
    data[2] = replace(data[2], charge=1.0)
    data[7] = Structure(numbers=np.tile(water.numbers, 2), positions=apart, cell=30 * np.eye(3), pbc=np.ones(3, bool))
    data[13] = replace(water, numbers=np.array([16, 1, 1]), cell=np.diag([9.0, 31, 32]), pbc=np.ones(3, bool))
    marks = {index: {"split": "test"} for index in (1, 14)} | {8: {"set": "valid"}}
    return [replace(structure, metadata=marks.get(index, {})) for index, structure in enumerate(data)]


# What ranks do together. One launch serves several tests, since it takes seconds.
TOGETHER = """
import copy, itertools, pickle, signal, sys, data_lmdb, range_e3
from range_e3.evaluation import measure
from range_e3.runs.ranks import join_ranks
from range_e3.runs.signals import Interrupted
from range_e3.training import DataConfig, TrainConfig
from range_e3.training.data.overlap import refuse_training_data_as_test
from range_e3.training.data.passes import Passes
from range_e3.training.data.splits import load_splits
from range_e3.training.data.survey import Survey, calibrate
from range_e3.training.trainer import Trainer

folder, shards = sys.argv[1:]
data, unlike = data_lmdb.Dataset(shards), data_lmdb.Dataset(f"{folder}/unlike")
found = {"surveyed": []}

def note_and_signal(index, structure):
    found["surveyed"].append(index)
    if index == len(unlike) - 3:
        signal.raise_signal(signal.SIGTERM)

def refuse(index, structure):
    if index in (9, 14):
        raise data_lmdb.InputError(f"not {index}")

with join_ranks("cpu") as (ranks, _):
    range_e3.evaluation.run.BATCH_ATOMS = 10
    found["metrics"] = measure(range_e3.load(folder), data[:7], ranks).metrics()
    trainer = Trainer(range_e3.load(folder), TrainConfig(), 1, ranks)
    shares = [[0, 1, 2, 3], [4], []][ranks.rank]
    batches = [data_lmdb.collate([data[index] for index in shares])] if shares else []
    found["gradient"] = trainer.gradient(batches)

    splits = load_splits(DataConfig(train=f"{folder}/unlike"), ranks=ranks)
    found["held out"] = splits.valid.indices.tolist(), splits.test.indices.tolist()
    try:
        Survey(unlike, 3.0, refuse, Passes(ranks))
    except data_lmdb.InputError as error:
        found["refusal"] = str(error)
    try:
        backwards = splits._replace(test=splits.train[::-1])
        refuse_training_data_as_test(DataConfig(train="a", test="b"), backwards, Passes(ranks))
    except data_lmdb.InputError as error:
        found["overlap"] = str(error)
    try:
        with ranks.heeding_signals() as heeding:
            stopped = Passes(heeding)
            Survey(unlike, 3.0, note_and_signal, stopped)
    except Interrupted:
        found["record"] = copy.deepcopy(stopped.record)
        found["calibration"] = calibrate(Survey(unlike, 3.0, note_and_signal, Passes(ranks, stopped.record)))
    try:
        with ranks.heeding_signals() as heeding:
            for item in heeding.interruptible(itertools.count() if ranks.rank < 2 else []):
                if ranks.rank == 1 and item == 5:
                    signal.raise_signal(signal.SIGINT)
    except Interrupted as stop:
        found["exit status"] = stop.exit_status
with open(f"{folder}/{ranks.rank}.pickle", "wb") as file:
    pickle.dump(found, file)
"""


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def together(build, recipe, tmp_path_factory, request):
    """What each rank has found."""
    folder = tmp_path_factory.mktemp("together")
    range_e3.save(build(), folder / "model.safetensors")
    write_shards(unlike_structures(), folder / "unlike")
    (folder / "together.py").write_text(TOGETHER)
    result = torchrun(request.param, folder / "together.py", folder, recipe.with_name("shards"))
    assert result.returncode == 0, result.stderr
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(request.param)]


def test_ranks_share_one_gradient_and_count_each_structure_once(build, together):
    model, data = build(), structures(7)
    metrics = {key: value for key, value in measure(model, data).metrics().items() if value is not None}
    loss, gradient = Trainer(model, TrainConfig(), 1).gradient([collate(data[:5])])
    assert metrics["structures"] == 7
    for found in together:
        assert {key: found["metrics"][key] for key in metrics} == pytest.approx(metrics, rel=1e-12)
        torch.testing.assert_close(found["gradient"], (loss, gradient), rtol=1e-10, atol=1e-13)


def test_ranks_survey_each_structure_once_across_a_signal_and_find_the_calibration_of_one(together):
    shares = np.array_split(np.arange(15), [7] if len(together) == 2 else [5, 10])
    assert [found["surveyed"] for found in together] == [share.tolist() for share in shares]
    alone = calibrate(Survey(unlike_structures(), 3.0))
    assert alone.domain.endless_fragments and not any(kind.endless for kind in alone.domain.kinds)
    fitted = {name: getattr(alone, name) for name in ("reference_energies", "state_energies", "energy_scale")}
    for found in together:
        assert replace(found["calibration"], **fitted) == alone
        for name, values in fitted.items():
            assert getattr(found["calibration"], name) == pytest.approx(values, rel=1e-11, abs=1e-14)


def test_another_number_of_ranks_begins_an_unfinished_pass_again(together):
    record, data = together[0]["record"], unlike_structures()
    assert len(record.stopped["survey of training"]) == len(together)
    assert calibrate(Survey(data, 3.0, passes=Passes(record=record))) == calibrate(Survey(data, 3.0))


def test_every_rank_learns_the_marks_the_overlap_and_the_first_refusal_of_all_shares(together):
    for found in together:
        assert found["held out"] == ([8], [1, 14]) and found["refusal"] == "not 9"
        assert found["overlap"].startswith("12 of the 12 structures of data.test")


def test_a_signal_to_one_rank_stops_another_in_endless_work_and_one_without_any(together):
    assert {found["exit status"] for found in together} == {130}


@pytest.mark.parametrize(
    ("name", "own"), [("cuda", "cuda:1"), ("cuda:0", "cuda:1"), ("cuda:2", "cuda:3"), ("cpu", "cpu")]
)
def test_the_second_rank_of_a_node_takes_a_gpu_of_its_own(monkeypatch, name, own):
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert own_device_name(name) == own


def test_even_the_first_rank_refuses_more_ranks_than_gpus(run, recipe, tmp_path, monkeypatch):
    for name, value in {"WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4, "LOCAL_RANK": 0}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    status, _, error = run("train", "--config", recipe, "--train.device", "cuda:0", "--out", tmp_path / "run")
    assert status == 1 and "4 ranks of this node need a GPU each, cuda:0 to cuda:3, but it has 2" in error


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_world_of_one_rank_trains_as_a_process_alone(run, recipe, tmp_path, monkeypatch, device):
    """On a GPU, that takes NCCL's set-up and every collective of a run."""
    words = ["train", "--config", recipe, "--train.device", device, "--train.dtype", "float64"]
    words += ["--train.optimizer", "adam", "--train.epochs", 2]
    assert run(*words, "--out", tmp_path / "alone")[0] == 0
    world = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (world | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    with connected_ranks(torch.device(device)) as ranks:
        assert ("nccl" in torch.distributed.get_backend(ranks.group)) == (device != "cpu")
        assert ranks.from_leader(torch.arange(3.0, device=device)).tolist() == [0, 1, 2]
        monkeypatch.setattr(training_run, "join_ranks", lambda _: nullcontext((ranks, torch.device(device))))
        assert run(*words, "--out", tmp_path / "world")[0] == 0
    alone, world = (range_e3.load(tmp_path / name).state_dict() for name in ("alone", "world"))
    torch.testing.assert_close(world, alone, rtol=0, atol=1e-6)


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


def assert_same_run(folder, other):
    for name in ("model.safetensors", "last.safetensors"):
        assert (folder / name).read_bytes() == (other / name).read_bytes()
    assert log_of(folder) == log_of(other)


def test_two_ranks_train_the_model_of_one(run, recipe, on_two_ranks, tmp_path):
    """With the defaults, SOAP in float32, whose eigenvectors amplify the rounding of a sum in another order.

    Over two seeds, that moved the training loss by up to 0.05% and the forces by up to 1%. Giving each rank's mean the
    same weight, as DistributedDataParallel does, moved the loss by 2 to 11% and the forces by 12 to 21%.
    """
    assert run("train", "--config", recipe, "--out", tmp_path)[0] == 0
    one, two = ([row["train_loss"] for row in log_of(folder)] for folder in (tmp_path, on_two_ranks))
    assert len(one) == 3 and two == pytest.approx(one, rel=0.01)
    one, two = (range_e3.load(folder)(collate(structures(44))).forces for folder in (tmp_path, on_two_ranks))
    assert (two - one).norm() < 0.04 * one.norm()


def test_two_ranks_train_the_very_weights_of_one_with_adam_in_float64(run, recipe, tmp_path):
    words = ["train", "--config", recipe, "--train.dtype", "float64", "--train.optimizer", "adam"]
    table = run(*words, "--out", tmp_path / "one")[1]
    result = torchrun(2, "-m", "range_e3", *words, "--out", tmp_path / "two")
    assert result.stdout == table, result.stderr
    one, two = (range_e3.load(tmp_path / name).state_dict() for name in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=0, atol=1e-6)
    assert len(log_of(tmp_path / "two")) == 3


# Sends this process a real signal at a chosen moment, which a test outside it could only race for.
# Signal 0 instead makes every larger write fail from then on, as on a full disk.
SIGNAL_AT = """
import os, resource, sys
from range_e3 import cli
from range_e3.runs import files as saving
from range_e3.training.trainer import Trainer

number, moment, count = int(sys.argv[1]), sys.argv[2], [int(sys.argv[3])]
owner, name = (Trainer, "step") if moment == "step" else (saving.Path, "replace")
original = getattr(owner, name)

def counted(first, *others):
    if moment == "step" or "checkpoint" in first.name:
        count[0] -= 1
        if count[0] == 0 and os.environ.get("RANK", "1") == "1":
            os.kill(os.getpid(), number) if number else resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    return original(first, *others)

setattr(owner, name, counted)
cli.main(sys.argv[4:])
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
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    log = log_of(tmp_path / "whole")
    assert log[0]["step"] < 12 < 13 < log[1]["step"]
    step = log[0]["step"] if moment == "save" else resumed_at
    assert f"Continuing after step {step}." in error if step else "Continuing" not in error
    assert ("Using the survey" in error) == (step is None)


def test_a_signal_to_one_rank_stops_both_and_they_go_on_exactly(recipe, on_two_ranks, tmp_path):
    (tmp_path / "signal_at.py").write_text(SIGNAL_AT)
    words = ["train", "--config", recipe, "--out"]
    stopped = torchrun(2, tmp_path / "signal_at.py", int(signal.SIGTERM), "step", 12, *words, tmp_path / "broken")
    assert stopped.returncode and "Stopped by SIGTERM after step 11" in stopped.stderr
    assert torchrun(2, "-m", "range_e3", *words, tmp_path / "broken").returncode == 0
    assert_same_run(tmp_path / "broken", on_two_ranks)


def test_two_nodes_train_the_model_of_one_although_each_is_killed_once(recipe, on_two_ranks, tmp_path):
    """Bit for bit, with SOAP in float32: two ranks add in the same order, wherever they run."""
    shutil.copytree(recipe.parent, tmp_path, dirs_exist_ok=True)
    with ExitStack() as stack:
        cluster = Cluster(tmp_path, ENVIRONMENT, stack)
        first, second = cluster.start("node-a", pause_at=23), cluster.start("node-b", pause_at=12)
        cluster.wait_for_pause(12, [first, second])
        second.kill()

        # The first node's torchrun waits for a second node, and then starts its rank again.
        second = cluster.start("node-b")
        cluster.wait_for_pause(23, [first, second])
        first.kill()

        # The rendezvous has ended with the first node, so the job is submitted again.
        assert second.wait(SECONDS) != 0
        jobs = [cluster.start("node-a"), cluster.start("node-b")]
        assert [job.wait(SECONDS) for job in jobs] == [0, 0], cluster.logs()
    assert_same_run(tmp_path / "run", on_two_ranks)
    epoch_ends = [str(row["step"]) for row in log_of(on_two_ranks)]
    assert re.findall(r"Continuing after step (\d+)", cluster.logs()) == epoch_ends[:2]


MOMENTS = {
    "survey": (DomainSurvey, "add", lambda survey: True),
    "check": (ForceField, "check", lambda model: True),
    "training batch": (ForceField, "predict", lambda model: model.training),
    "scored batch": (ForceField, "predict", lambda model: not model.training),
}


def counting(monkeypatch, moment, count=0, action=None):
    """A list that grows whenever that moment comes. The `action` is taken as it comes for the `count`th time."""
    owner, name, counts = MOMENTS[moment]
    original, calls = getattr(owner, name), []

    def counted(self, *arguments, **keywords):
        if counts(self):
            calls.append(None)
            if len(calls) == count:
                action()
        return original(self, *arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls


def terminate():
    signal.raise_signal(signal.SIGTERM)


def crash():
    """As when torchrun kills a rank that is still compiling."""
    raise SystemExit(137)


@pytest.fixture(scope="module")
def unbroken(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    main(["train", "--config", str(recipe), "--train.epochs", "1", "--out", str(folder)])
    return folder


# The epoch has 35 structures in 10 steps of two batches, and then one batch to validate. 9 structures are held out.
@pytest.mark.parametrize(
    ("moment", "count", "action", "resumed_at", "left"),
    [
        ("survey", 20, terminate, None, {"survey": 15, "check": 9}),
        ("check", 4, terminate, None, {"survey": 0, "check": 5}),
        ("training batch", 1, crash, None, {"survey": 0, "check": 0}),
        ("training batch", 7, terminate, 3, {"survey": 0, "check": 0}),
        ("scored batch", 1, terminate, 10, {"training batch": 0, "scored batch": 4}),
        ("scored batch", 1, crash, 10, {"training batch": 0, "scored batch": 4}),
        ("scored batch", 2, terminate, 10, {"training batch": 0, "scored batch": 3}),
    ],
    ids=["survey", "check", "killed in step 1", "within a step", "validation", "killed in validation", "final scores"],
)
def test_a_run_stops_with_the_structure_or_batch_at_hand_and_keeps_its_work(
    run, recipe, unbroken, tmp_path, monkeypatch, moment, count, action, resumed_at, left
):
    words = ["train", "--config", recipe, "--train.epochs", 1, "--out", tmp_path]
    with monkeypatch.context() as patch:
        calls = counting(patch, moment, count, action)
        assert run(*words)[0] == (143 if action is terminate else 137) and len(calls) == count

    calls = {moment: counting(monkeypatch, moment) for moment in left}
    status, _, error = run(*words)
    assert status == 0 and {moment: len(each) for moment, each in calls.items()} == left
    assert f"Continuing after step {resumed_at}." in error if resumed_at else "Continuing" not in error
    assert_same_run(tmp_path, unbroken)


def test_a_kept_survey_serves_only_the_same_data_and_model_options(run, recipe, tmp_path, monkeypatch):
    changed = structures(44)
    changed[20] = replace(changed[20], energy=1.0)
    write_shards(changed, tmp_path / "changed")
    for seed in (0, 1):
        range_e3.save(range_e3.build_model([1, 6, 8], seed=seed, **SMALL), tmp_path / f"{seed}.safetensors")
    monkeypatch.setattr(Trainer, "step", lambda *_: crash())
    surveyed = counting(monkeypatch, "survey")

    def surveys(*flags):
        surveyed.clear()
        assert run("train", "--config", recipe, "--out", tmp_path / "run", *flags)[0] == 137
        return bool(surveyed)

    assert surveys() and not surveys("--train.learning_rate", 0.1)
    kept = tmp_path / "run/survey.json"
    for damaged in ('{"key": ', kept.read_text().replace('"rows"', '"rowz"')):
        kept.write_text(damaged)
        assert surveys()
    assert surveys("--data.train", tmp_path / "changed")
    assert surveys("--data.train", tmp_path / "changed", "--model.cutoff", 2.5)
    warm = ["--train.warm_start", tmp_path / "0.safetensors"]
    assert surveys(*warm) and not surveys(*warm)
    (tmp_path / "1.safetensors").replace(tmp_path / "0.safetensors")
    assert surveys(*warm)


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
    assert "train.learning_rate was 0.07, not 0.1" in run(*words, "--train.learning_rate", 0.1)[2]
    assert "seed was 0, not 1" in run(*words, "--seed", 1)[2]
    changed = structures(44)
    changed[20] = replace(changed[20], energy=1.0)
    write_shards(changed, tmp_path / "changed", shard_bytes=40_000)
    assert "on other data" in run(*words, "--data.train", tmp_path / "changed")[2]
    assert before == {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in (tmp_path / "run").iterdir()}


def test_a_model_is_never_overwritten_by_a_fresh_start(run, recipe, tmp_path, monkeypatch):
    words, begin = ["train", "--config", recipe, "--out", tmp_path / "run"], run_start.first_model

    def be_overtaken(*arguments):
        monkeypatch.setattr(run_start, "first_model", begin)
        run(*words)
        return begin(*arguments)

    monkeypatch.setattr(run_start, "first_model", be_overtaken)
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
