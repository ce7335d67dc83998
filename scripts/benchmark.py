"""Time range-e3 against mace-torch and nequip, taking turns within one run. Linux only; run nothing else meanwhile.

docs/speed.md defines the models and the workloads. A peer whose Python is not given is left out.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_lmdb import InputError, require_new_folder
from range_e3 import save
from range_e3.cli import command_line
from range_e3.model.mace_import import import_mace
from range_e3.report.plots import new_figure
from range_e3.report.tables import text_table

# glibc returns large blocks to the system when they are freed, and every reuse then faults its pages in again.
ALLOCATORS = {"default": {}, "tuned": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}}
WARM_UP = 3  # TorchScript optimises a graph on its second and third run
OURS = "range-e3"
SCALING = {"water": 1, "water × 2": 2, "water × 4": 4}  # cells
MEMORY = "water"  # it comes first, so that no other workload has raised the peak


class Contender(NamedTuple):
    package: str
    options: dict[str, Any]
    against: tuple[str, ...] = ()  # the rows whose fastest it is set against
    trains: bool = True


_LOCAL, _MASTERS = {"long_range": "none"}, {"masters": 3, "heads": 8, "master_channels": 128}
_PAINN = {"backbone": "painn", "channels": 144, "layers": 3, "radial_functions": 128}
_MACE_MODES = ("mace-torch", "mace-torch, compiled", "mace-torch, cuEquivariance", "mace-torch, OpenEquivariance")
CONTENDERS = {
    _MACE_MODES[0]: Contender("mace-torch", {}),
    _MACE_MODES[1]: Contender("mace-torch", {"compile_mode": "default"}, trains=False),
    _MACE_MODES[2]: Contender("mace-torch", {"enable_cueq": True}),
    _MACE_MODES[3]: Contender("mace-torch", {"enable_oeq": True}),
    "MACE": Contender(OURS, {"imported": True} | _LOCAL, _MACE_MODES),
    "MACE, no table or tape": Contender(OURS, {"imported": True, "frozen": False} | _LOCAL, _MACE_MODES, trains=False),
    "MACE + invariant masters": Contender(OURS, {"imported": True} | _MASTERS, ("MACE",)),
    "MACE + degree-2 masters": Contender(OURS, {"imported": True, "master_degree": 2} | _MASTERS, ("MACE",)),
    "nequip": Contender("nequip", {}),
    "nequip, compiled": Contender("nequip", {"compiled": True}, trains=False),
    "NequIP": Contender(OURS, {"backbone": "nequip"} | _LOCAL, ("nequip", "nequip, compiled")),
    "PaiNN": Contender(OURS, _PAINN | _LOCAL),
    "PaiNN + RANGE": Contender(OURS, _PAINN | _MASTERS | {"master_channels": 432}, ("PaiNN",)),
}
Results = dict[str, dict[str, dict[str, float]]]  # by contender and workload


def workloads(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    def workload(task: str, path: str, *repeats: int) -> dict[str, Any]:
        return {"task": task, "path": path, "periodic": path == arguments.water, "repeats": [*repeats, 1, 1, 1][:3]}

    return {
        "water": workload("forces", arguments.water),
        "DHA": workload("forces", arguments.dha),
        "catcher": workload("forces", arguments.catcher),
        "training": workload("training", arguments.dha, 4),
        "MD, DHA": workload("md", arguments.dha),
        "MD, water": workload("md", arguments.water),
        "water × 2": workload("forces", arguments.water, 2),
        "water × 4": workload("forces", arguments.water, 2, 2),
    }


def start(name: str, arguments: argparse.Namespace, folder: str, allocator: str) -> subprocess.Popen:
    package, options, *_ = CONTENDERS[name]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    environment |= ALLOCATORS[allocator] | {"OMP_NUM_THREADS": str(arguments.threads), "PYTHONWARNINGS": "ignore"}
    worker = str(Path(__file__).with_name("benchmark_worker.py"))
    command = [pythons(arguments)[package], worker, package, folder, arguments.device, json.dumps(options)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)


def pythons(arguments: argparse.Namespace) -> dict[str, str]:
    return {OURS: sys.executable, "mace-torch": arguments.mace_python, "nequip": arguments.nequip_python}


def take_turn(worker: subprocess.Popen, workload: dict[str, Any]) -> dict[str, Any] | None:
    """None if the worker has stopped."""
    assert worker.stdin and worker.stdout
    time.sleep(0.02)  # the previous contender's threads spin for a while before they sleep
    with suppress(BrokenPipeError):
        print(json.dumps(workload), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline() or "null")


def share_mace(arguments: argparse.Namespace, folder: str) -> None:
    """mace-torch makes the model, and range-e3 imports it: both then compute the same function."""
    with start("mace-torch", arguments, folder, "default") as worker:
        take_turn(worker, workloads(arguments)["DHA"])
    export = [str(Path(__file__).with_name("export_mace.py")), f"{folder}/mace.model", f"{folder}/mace.npz"]
    if subprocess.run([arguments.mace_python, "-W", "ignore", *export], stdout=sys.stderr).returncode:
        raise InputError("mace-torch could not make the reference model; its message is above.")
    save(import_mace(f"{folder}/mace.npz")[0], f"{folder}/mace.safetensors")


def measure(arguments: argparse.Namespace, folder: str, allocator: str) -> Results:
    names = [name for name in arguments.contenders if pythons(arguments)[CONTENDERS[name].package]]
    names = [name for name in names if arguments.device != "cpu" or "Equivariance" not in name]
    results: Results = {name: {} for name in names}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(start(name, arguments, folder, allocator)) for name in names}
        for title, workload in workloads(arguments).items():
            print(f"{allocator} allocator: {title}", file=sys.stderr)
            turns: dict[str, list[Any]] = {
                name: [] for name in workers if CONTENDERS[name].trains or title != "training"
            }
            # The supercells are slow for the peers, whose code is warm by then.
            warm_up, repeats = (1, min(arguments.repeats, 3)) if "×" in title else (WARM_UP, arguments.repeats)
            for _ in range(warm_up + repeats):
                for name in list(turns):
                    turns[name].append(take_turn(workers[name], workload))
                    if turns[name][-1] is None:
                        print(f"{name} has stopped, and is left out from here on.", file=sys.stderr)
                        del turns[name], workers[name]
            for name, answers in turns.items():
                seconds = statistics.median(answer["seconds"] for answer in answers[warm_up:])
                first, peak = answers[0]["turn_seconds"], answers[-1]["bytes"]
                results[name][title] = {"seconds": seconds, "first_seconds": first, "peak_bytes": peak}
            if workload["task"] == "forces" and {"MACE", "mace-torch"} <= turns.keys():
                ours, theirs = (np.array(turns[name][-1]["forces"]) for name in ("MACE", "mace-torch"))
                results["MACE"][title]["force_difference"] = float(
                    np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
                )
    return {name: cells for name, cells in results.items() if cells}


def table(results: Results, titles: list[str], allocator: str) -> str:
    rows = [[f"median ms, {allocator} allocator", *titles, f"MB, {MEMORY}", "first turns (s)"]]
    for name, cells in results.items():
        times = [f"{1000 * cells[title]['seconds']:.1f}" if title in cells else "-" for title in titles]
        first = sum(cell["first_seconds"] for cell in cells.values())
        rows.append([name, *times, f"{cells[MEMORY]['peak_bytes'] / 1e6:.0f}", f"{first:.1f}"])
        if others := [results[other] for other in CONTENDERS[name].against if other in results]:
            inverted, ratios = CONTENDERS[CONTENDERS[name].against[0]].package != OURS, []
            for title, key in [*((title, "seconds") for title in titles), (MEMORY, "peak_bytes")]:
                best = min((other[title][key] for other in others if title in other), default=None)
                ratios.append(
                    f"{(cells[title][key] / best) ** (-1 if inverted else 1):.2f}×" if best and title in cells else "-"
                )
            rows.append(["  gain over the peer's best" if inverted else "  cost against its backbone", *ratios, ""])
    differences = [cell["force_difference"] for cell in results.get("MACE", {}).values() if "force_difference" in cell]
    agreement = f"\nMACE's forces differ from mace-torch's by at most {max(differences):.0e}." if differences else ""
    return text_table(rows) + agreement


def plot(results: Results, path: Path) -> None:
    figure, (bars, lines) = new_figure(2, width=5.5, height=4.0)
    for number, (name, cells) in enumerate(results.items()):
        style = {"color": f"C{number % 10}", "linestyle": "-" if CONTENDERS[name].package == OURS else "--"}
        bars.bar_label(bars.barh(name, 1000 * cells["water"]["seconds"], color=style["color"]), fmt=" %.1f")
        points = {size: 1000 * cells[title]["seconds"] for title, size in SCALING.items() if title in cells}
        lines.loglog(list(points), list(points.values()), marker="o", **style)  # type: ignore[arg-type]
    bars.set(xscale="log", xlabel="energy and forces of the water box (ms)")
    bars.margins(x=0.15)
    bars.invert_yaxis()
    lines.set_xticks(list(SCALING.values()), map(str, SCALING.values()))
    lines.set_xticks([], minor=True)
    lines.set(xlabel="water boxes", ylabel="ms")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mace-python", help="the Python of an environment that has mace-torch")
    parser.add_argument("--nequip-python", help="the Python of an environment that has nequip")
    parser.add_argument("--dha", required=True, help="a file whose first structure is DHA (MD22, 56 atoms)")
    parser.add_argument("--catcher", required=True, help="the buckyball catcher (MD22, 148 atoms)")
    parser.add_argument("--water", required=True, help="a periodic box of 64 water molecules")
    parser.add_argument("--out", help="a new folder for the table, the JSON and the plots")
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS), metavar="NAME")
    parser.add_argument("--allocators", nargs="+", choices=list(ALLOCATORS), default=list(ALLOCATORS))
    parser.add_argument("--device", default="cpu", help="a torch device, such as cuda")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with command_line(), tempfile.TemporaryDirectory(prefix="range-e3-benchmark-") as folder:
        out, results, tables = require_new_folder(arguments.out or f"{folder}/out"), {}, []
        missing = [path for path in (arguments.dha, arguments.catcher, arguments.water) if not Path(path).is_file()]
        if missing := missing + [path for path in pythons(arguments).values() if path and not shutil.which(path)]:
            raise InputError(f"{missing[0]} does not exist.")
        if min(arguments.threads, arguments.repeats) < 1:
            raise InputError("--threads and --repeats must be at least 1.")
        if arguments.mace_python:
            share_mace(arguments, folder)
        out.mkdir(parents=True, exist_ok=True)
        for allocator in arguments.allocators:
            results[allocator] = measure(arguments, folder, allocator)
            tables.append(table(results[allocator], list(workloads(arguments)), allocator))
            print(tables[-1], end="\n\n", flush=True)
            (out / "benchmark.txt").write_text("\n\n".join(tables) + "\n", encoding="utf-8")
            (out / "benchmark.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
            plot(results[allocator], out / f"{allocator}.png")


if __name__ == "__main__":
    main()
