"""Test and time range-e3 on this machine's GPU, the most important first. It needs no network and no data.

Each stage writes into the output folder as it goes, and all of them end within the time limit.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import ase.io
import torch

from data_lmdb import InputError, require_new_folder
from range_e3.cli import command_line
from range_e3.testing.structures import alkane, water_box

ROOT = Path(__file__).resolve().parents[1]
MOST_TEST_PROCESSES = 16  # they spend their time compiling, which takes one core each
CONTENDERS = ["mace-torch", "mace-torch, cuEquivariance", "MACE", "MACE + degree-2 masters"]


class Stage(NamedTuple):
    """One command, which may run until its share of the time limit has passed since the start of the first."""

    name: str
    command: list[str]
    share: float


def stages(out: Path, mace_python: str | None) -> list[Stage]:
    """The tests also compile the kernels that the benchmark needs."""
    processes = min(len(os.sched_getaffinity(0)), MOST_TEST_PROCESSES)
    tests = ["-m", "pytest", "-m", "gpu or triton", "--verbose", "--tb=short", "--disable-warnings", "--durations=10"]
    tests += ["--numprocesses", str(processes), "--dist", "worksteal"]

    molecule, water = str(out / "molecule.xyz"), str(out / "water.xyz")
    ase.io.write(molecule, alkane())
    ase.io.write(water, water_box())
    benchmark = ["scripts/benchmark.py", "--dha", molecule, "--catcher", molecule, "--water", water]
    benchmark += ["--device", "cuda", "--workloads", "gpu", "--allocators", "default", "--out", str(out / "benchmark")]
    benchmark += ["--contenders", *CONTENDERS]
    if mace_python:
        benchmark += ["--mace-python", mace_python]
    return [Stage("tests", [sys.executable, *tests], 0.6), Stage("benchmark", [sys.executable, *benchmark], 1.0)]


def run_stage(stage: Stage, log: Path, seconds: float) -> str:
    """Its outcome. When its time is up, it is ended with all the processes that it started."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w", encoding="utf-8") as file:
        process = subprocess.Popen(stage.command, stdout=file, stderr=file, cwd=ROOT, env=environment, process_group=0)
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def run_stages(planned: list[Stage], out: Path, limit: float) -> bool:
    """Whether all have passed. One that fails does not stop the next. `limit` is in seconds."""
    started, outcomes = time.perf_counter(), []
    for stage in planned:
        log = out / f"{stage.name}.log"
        print(f"Running the {stage.name}; see {log}", flush=True)
        outcomes.append(run_stage(stage, log, stage.share * limit - (time.perf_counter() - started)))
        last_lines = log.read_text(encoding="utf-8").splitlines()[-12:]
        verdict = f"The {stage.name} {outcomes[-1]}, {time.perf_counter() - started:.0f} s after the start."
        print(*last_lines, verdict, sep="\n", flush=True)
    return set(outcomes) == {"passed"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=time.strftime("gpu-check-%Y%m%d-%H%M%S"), help="a new folder")
    parser.add_argument("--mace-python", help="the Python of an environment with mace-torch and cuEquivariance")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit")
    arguments = parser.parse_args()
    with command_line():
        if not torch.cuda.is_available():
            raise InputError(f"torch {torch.__version__} finds no GPU here. `make test` runs without one.")
        out = require_new_folder(arguments.out).resolve()
        out.mkdir(parents=True, exist_ok=True)
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
        return 0 if run_stages(stages(out, arguments.mace_python), out, 60 * arguments.minutes) else 1


if __name__ == "__main__":
    sys.exit(main())
