"""`range-e3 md`, with its files, its restart and its watchdog."""

import json
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from ase.constraints import FixAtoms, FixBondLength, FixCartesian

import range_e3
from data_lmdb import ReadOptions

ROOT = Path(__file__).parents[1]


@pytest.fixture
def md(build, run, tmp_path):
    model = build(dtype="float32", backbone="schnet")
    model.calibration = replace(model.calibration, energy_scale=1e-3)  # so weak that its atoms stay cool
    range_e3.save(model, tmp_path / "model.safetensors")
    ase.io.write(tmp_path / "start.xyz", molecule("CH3OH"))

    def md(out, *flags, start="start.xyz"):
        return run("md", tmp_path / "model.safetensors", tmp_path / start, "--out", tmp_path / out, *flags)

    return md


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in (".xyz", ".csv")}


def test_replicas_differ_and_ase_reads_their_trajectories(md, tmp_path):
    flags = ["--replicas", 3, "--time", 0.02, "--write-every", 5, "--observe.gyration", "C+O", "--masses", "{H: 2.014}"]
    status, printed, _ = md("run", *flags)
    assert status == 0 and "ns/day" in printed and "3 × 0.02" in printed
    frames = [ase.io.read(tmp_path / "run" / f"trajectory-{replica}.xyz", ":") for replica in range(3)]
    assert [frame.info["step"] for frame in frames[2]] == [0, 5, 10, 15, 20]
    assert np.abs(frames[0][-1].positions - frames[1][-1].positions).min() > 1e-5
    assert frames[0][0].get_masses()[2] == 2.014 and frames[0][0].calc is None

    log = np.genfromtxt(tmp_path / "run" / "log.csv", delimiter=",", names=True)
    assert log["kinetic_eV"][1] == pytest.approx(frames[1][0].get_kinetic_energy(), rel=1e-6)
    assert log["potential_eV"][-1] == pytest.approx(
        range_e3.Calculator(tmp_path).get_potential_energy(frames[2][-1]), abs=1e-8
    )
    assert len((tmp_path / "run" / "observables.csv").read_text().splitlines()) == 1 + 3 * 5


def test_an_extended_run_is_identical_to_one_that_ran_through(md, tmp_path):
    flags = ["--replicas", 2, "--write_every", 7, "--log_every", 3, "--skin", 0.2]
    for out, steps in (("whole", 60), ("parts", 0), ("parts", 21), ("parts", 25), ("parts", 60), ("parts", 60)):
        assert md(out, "--steps", steps, *flags)[0] == 0
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_continues_exactly(md, tmp_path, stop):
    flags = ["--write_every", "5", "--checkpoint_minutes", "0.001"]
    command = [sys.executable, "-m", "range_e3", "md", tmp_path, tmp_path / "start.xyz", "--out", tmp_path / "parts"]
    log = tmp_path / "parts" / "log.csv"
    with subprocess.Popen([*command, *flags, "--time", "1000"], cwd=ROOT) as process:
        while process.poll() is None and not (log.exists() and log.stat().st_size > 500):
            time.sleep(0.01)
        assert "Another process" in md("parts", *flags)[2]
        process.send_signal(stop)
    assert process.returncode == (128 + stop if stop == signal.SIGTERM else -stop)
    steps = 10 * len(log.read_text().splitlines()) + 20
    assert md("parts", *flags, "--steps", steps)[0] == md("whole", *flags, "--steps", steps)[0] == 0
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


def test_a_folder_of_another_run_is_refused_and_left_alone(md, build, tmp_path):
    assert md("run", "--steps", 10)[0] == 0
    before = contents(tmp_path / "run")
    ase.io.write(tmp_path / "other.xyz", molecule("CH3OH")[::-1])
    assert "temperature was 300.0, not 350.0" in md("run", "--temperature", 350)[2]
    assert "another structure" in md("run", start="other.xyz")[2]
    assert "not an empty folder" in md(".")[2]
    range_e3.save(build(dtype="float32"), tmp_path / "model.safetensors")
    assert "another model" in md("run")[2]
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize("ending", ["xyz", "traj"])
def test_masses_momenta_and_fixed_atoms_of_the_file_count(md, tmp_path, ending):
    atoms = molecule("CH3OH")
    atoms.set_masses([13, 18, 2, 2, 3, 1])
    atoms.set_momenta(np.random.default_rng(0).normal(scale=0.1, size=(6, 3)))
    atoms.constraints = [FixAtoms([1])] if ending == "traj" else [FixCartesian([1], [True, False, True])]
    ase.io.write(tmp_path / f"held.{ending}", atoms)
    assert md("run", "--steps", 10, "--ensemble", "nve", start=f"held.{ending}")[0] == 0
    first, last = (ase.io.read(tmp_path / "run" / name) for name in ("trajectory-0.xyz", "final.xyz"))
    np.testing.assert_allclose(first.get_momenta()[2:], atoms.get_momenta()[2:], atol=1e-7)
    assert last.get_masses().tolist() == [13, 18, 2, 2, 3, 1] and last.constraints
    held = np.abs(last.positions - atoms.positions) < 1e-7
    assert held[1].tolist() == [True, ending == "traj", True] and held.sum() == held[1].sum()


def test_the_watchdog_says_when_and_why_and_keeps_the_last_frames(md, build, tmp_path):
    range_e3.save(build(dtype="float32", backbone="schnet", zbl=True), tmp_path / "model.safetensors")
    ase.io.write(tmp_path / "clash.xyz", [Atoms("OO", [[0, 0, 0], [0, 0, 5]]), Atoms("OO", [[0, 0, 0], [0, 0, 0.6]])])
    status, _, error = md("run", "--replicas", 2, "--timestep", 0.1, start="clash.xyz")
    step = int(re.search(r"Replica 1 blew up at step (\d+) .*temperature has reached", error)[1])
    frames = ase.io.read(tmp_path / "run" / "blown-up.xyz", ":")
    assert status == 1 and step > 0 and [frame.info["step"] for frame in frames] == list(range(step + 1))[-20:]
    assert "would move" in md("fast", "--timestep", 200)[2]

    broken = build(dtype="float32", backbone="schnet")
    torch.nn.init.constant_(broken.backbone.output[0].bias, torch.nan)
    range_e3.save(broken, tmp_path / "model.safetensors")
    assert "step 0 (0 ps): its energy or a force is not finite" in md("nan")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--timestep", 0], "timestep is 0"),
        (["--frames", 4], "holds 1 structures"),
        (["--replicas", 10**6], "replicas is"),
        (["--masses", "{D: 2}"], "holds C, O, H only"),
        (["--observe.gyration", "0-99"], "atoms 0-5"),
    ],
    ids=str,
)
def test_a_mistake_gets_one_message_and_leaves_no_folder(md, tmp_path, flags, message):
    status, _, error = md("run", *flags)
    assert status == 1 and message in error and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("recipe", "structure", "observable"),
    [("dha", "dha", "gyration"), ("catcher", "bb", "distance"), ("nanotube", "bb", "offset")],
)
def test_the_papers_recipes_run(md, shared, tmp_path, recipe, structure, observable):
    start = shared / "data" / "md22-structures" / f"{structure}.xyz"
    flags = ["--config", ROOT / "scripts" / "md" / f"{recipe}.yaml", "--steps", 2, "--ignore-cell"]
    assert md("run", *flags, start=start)[0] == 0
    (name,) = json.loads((tmp_path / "run" / "summary.json").read_text())["means"]
    assert observable in name


@pytest.mark.gpu
def test_md_runs_and_continues_on_a_gpu(md, tmp_path):
    for out, steps in (("whole", 20), ("parts", 10), ("parts", 20)):
        assert md(out, "--steps", steps, "--device", "cuda", "--replicas", 2)[0] == 0
    whole, parts = (ase.io.read(tmp_path / out / "final.xyz") for out in ("whole", "parts"))
    np.testing.assert_allclose(parts.positions, whole.positions, atol=1e-5)


def test_a_run_from_anothers_last_frame_gets_new_noise(md, tmp_path):
    flags = ["--steps", 1, "--friction", 1e5]  # the velocities are then all noise
    assert md("first", *flags)[0] == md("second", *flags, start="first/final.xyz")[0] == 0
    first, second = (ase.io.read(tmp_path / out / "final.xyz").get_velocities().ravel() for out in ("first", "second"))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.8


def test_frames_keep_their_order_and_a_bond_that_breaks_after_the_last_frame_counts(md, tmp_path):
    pairs = [Atoms("CO", [[0, 0, 0], [0, 0, distance]]) for distance in (1.0, 1.1, 1.2, 1.3)]
    ase.io.write(tmp_path / "pairs.xyz", pairs)
    flags = ["--frames", "1,1,-2,-1", "--replicas", 5, "--steps", 90, "--temperature", 1e5, "--ensemble", "nve"]
    assert "5 of 5" in md("run", *flags, start="pairs.xyz")[1]
    firsts = [ase.io.read(tmp_path / "run" / f"trajectory-{replica}.xyz").get_distance(0, 1) for replica in range(5)]
    assert firsts == pytest.approx([1.1, 1.1, 1.2, 1.3, 1.1])


def test_a_config_file_may_be_typed_like_flags(md, tmp_path):
    (tmp_path / "md.yaml").write_text(
        "\ufeffsteps: 1e1\r\nwrite-every: 5\nobserve:\n  distance: 0,1\n  dihedrals: 2/0/1/3\n"
    )
    assert "mean distance" in md("run", "--config", tmp_path / "md.yaml", "--log_every", "1e1")[1]
    assert len(ase.io.read(tmp_path / "run" / "trajectory-0.xyz", ":")) == 3


def test_what_would_run_wrongly_is_refused(md, tmp_path):
    atoms = molecule("CH3OH")
    atoms.set_constraint(FixBondLength(0, 1))
    ase.io.write(tmp_path / "rigid.traj", atoms)
    assert "constraints other than fixed atoms" in md("run", start="rigid.traj")[2]
    assert md("run", "--steps", 1)[0] == 0
    model = range_e3.load(tmp_path)
    model.calibration = replace(model.calibration, reading=ReadOptions(length_unit="Bohr"))
    range_e3.save(model, tmp_path / "model.safetensors")
    assert "--length-unit" in md("other")[2]
    assert "another model" in md("run", "--length-unit", "Angstrom")[2]
