"""Time the reference MACE against mace-torch, taking turns within one run.

The reference MACE is 128x0e+128x1o, edge degree 3, correlation 3, 2 layers, 5 Å, 8 Bessel functions and a radial
network of 64-64-64, in float32. Run nothing else meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from range_e3.tables import text_table

# glibc returns large blocks to the system when they are freed, and every reuse then faults its pages in again.
ALLOCATORS = {"default": {}, "tuned": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}}
OURS = "range-e3"
CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "mace-torch": ("mace-torch", {}),
    "mace-torch, compiled": ("mace-torch", {"compiled": True}),
    OURS: (OURS, {"long_range": "none"}),
    "with invariant masters": (OURS, {"masters": 3, "heads": 8, "master_channels": 128}),
}
WARM_UP = 3  # TorchScript optimises a graph on its second and third run


def workloads(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    inference = {"copies": 1, "training": False, "periodic": False}
    return {
        "DHA": inference | {"path": arguments.dha},
        "catcher": inference | {"path": arguments.catcher},
        "water": inference | {"path": arguments.water, "periodic": True},
        "training, 4 × DHA": inference | {"path": arguments.dha, "copies": 4, "training": True},
    }


def take_turn(worker: subprocess.Popen, workload: dict[str, Any]) -> float:
    assert worker.stdin and worker.stdout
    time.sleep(0.02)  # the previous contender's threads spin for a while before they sleep
    print(json.dumps(workload), file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        sys.exit(f"error: {worker.args!r} stopped; its message is above.")
    return float(answer)


def measure(arguments: argparse.Namespace, allocator: str) -> dict[str, dict[str, dict[str, float]]]:
    """Seconds by contender and workload: the median, and the first call, which compiles."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    environment |= ALLOCATORS[allocator] | {"OMP_NUM_THREADS": str(arguments.threads), "PYTHONWARNINGS": "ignore"}
    with ExitStack() as stack:
        workers = {}
        for name, (package, options) in CONTENDERS.items():
            if options.get("compiled") and arguments.skip_compiled:
                continue
            python = sys.executable if package == OURS else arguments.mace_python
            command = [python, str(Path(__file__).with_name("benchmark_worker.py")), package, json.dumps(options)]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
            )
            workers[name] = stack.enter_context(process)
        results: dict[str, dict[str, dict[str, float]]] = {name: {} for name in workers}
        for title, workload in workloads(arguments).items():
            print(f"{allocator} allocator: {title}", file=sys.stderr)
            # mace-torch's calculator compiles for inference only.
            times: dict[str, list[float]] = {
                name: [] for name in workers if not (workload["training"] and "compiled" in CONTENDERS[name][1])
            }
            for _ in range(WARM_UP + arguments.repeats):
                for name in times:
                    times[name].append(take_turn(workers[name], workload))
            for name, seconds in times.items():
                results[name][title] = {"median": statistics.median(seconds[WARM_UP:]), "first": seconds[0]}
    return results


def table(results: dict[str, dict[str, dict[str, float]]], allocator: str) -> str:
    titles = list(results[OURS])
    rows = [[f"median ms, {allocator} allocator", *titles, "first calls (s)"]]
    for name, cells in results.items():
        medians = [f"{1000 * cells[title]['median']:.1f}" if title in cells else "-" for title in titles]
        rows.append([name, *medians, f"{sum(cell['first'] for cell in cells.values()):.1f}"])
    peers = [cells for name, cells in results.items() if CONTENDERS[name][0] != OURS]
    fastest = {title: min(cells[title]["median"] for cells in peers if title in cells) for title in titles}
    rows.append(["speed-up", *(f"{fastest[title] / results[OURS][title]['median']:.1f}×" for title in titles), ""])
    return text_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mace-python", required=True, help="the Python of an environment that has mace-torch")
    parser.add_argument("--dha", required=True, help="a file whose first structure is DHA (MD22, 56 atoms)")
    parser.add_argument("--catcher", required=True, help="the buckyball catcher (MD22, 148 atoms)")
    parser.add_argument("--water", required=True, help="a periodic box of 64 water molecules")
    parser.add_argument("--allocators", nargs="+", choices=list(ALLOCATORS), default=list(ALLOCATORS))
    parser.add_argument("--skip-compiled", action="store_true", help="leave out mace-torch's compiled mode")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--json", type=Path, help="also write the seconds to this file")
    arguments = parser.parse_args()
    results = {}
    for allocator in arguments.allocators:
        results[allocator] = measure(arguments, allocator)
        print(table(results[allocator], allocator), end="\n\n", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
