"""Measure conversion, memory and reading speed on generated structures of 30 to 92 atoms. Linux only.

Each phase runs in a fresh process. Memory is the peak of RssAnon over that of the bare import, summed over workers.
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
from contextlib import suppress
from pathlib import Path
from typing import Any

WORKER = Path(__file__).with_name("benchmark_data_worker.py")
TURNS, TURN_STRUCTURES = 3, 20_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000], help="numbers of structures")
    parser.add_argument("--format", choices=["npz", "xyz"], default="npz", help="of the file that prepare converts")
    parser.add_argument("--workers", type=int, default=2, help="processes that convert")
    parser.add_argument("--batch", type=int, default=32, help="structures in a batch")
    parser.add_argument("--nequip-python", help="a Python that has nequip, for a comparison at the smallest size")
    parser.add_argument("--scratch", help="where the temporary folder goes; it takes about 7 kB a structure")
    arguments = parser.parse_args()
    if min(*arguments.sizes, arguments.workers, arguments.batch) < 1:
        parser.error("sizes, workers and batch must be at least 1")
    if arguments.nequip_python and not shutil.which(arguments.nequip_python):
        parser.error(f"{arguments.nequip_python} is not a program")

    print(f"One {arguments.format} file through prepare, {arguments.workers} workers; batches of {arguments.batch}.")
    print("structures  converted/s  convert MB  open ms  read MB  cold read/s  warm read/s", flush=True)
    memory, comparison, sizes = [], None, sorted(arguments.sizes)
    for count in sizes:
        with tempfile.TemporaryDirectory(prefix="range-e3-benchmark-", dir=arguments.scratch) as folder:
            job = vars(arguments) | {"folder": folder, "count": count, "limit": count}
            run("generate", job)
            convert = run("convert", job)
            evict(Path(folder, "shards"))
            read, warm = run("read", job), run("read", job)
            memory.append((convert["mb"], read["mb"]))
            print(
                f"{count:10,} {convert['rate']:12,.0f} {convert['mb']:11.0f} {1e3 * read['open']:8.1f} "
                f"{read['mb']:8.0f} {read['rate']:12,.0f} {warm['rate']:12,.0f}",
                flush=True,
            )
            if arguments.nequip_python and comparison is None:
                comparison = compare(job | {"limit": min(count, TURN_STRUCTURES)}, arguments.nequip_python)
    if len(sizes) > 1:
        converting, reading = (last - first for first, last in zip(memory[0], memory[-1], strict=True))
        print(f"Growth from {sizes[0]:,} to {sizes[-1]:,}: {converting:.0f} MB converting, {reading:.0f} MB reading.")
    if comparison:
        print(comparison)
    print("Targets: under 1,000 MB, growth under 100 MB, open under 1,000 ms, 50,000 read/s, 3 times nequip.")


def evict(folder: Path) -> None:
    """Drop the files from the page cache, as on a node that has not read them yet."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(job: dict[str, Any], python: str) -> str:
    version = run("write_nequip", job, python)["version"]
    turns = [(run("read", job), run("read_nequip", job, python)) for _ in range(TURNS)]
    if any(abs(ours["energy"] / theirs["energy"] - 1) > 1e-9 for ours, theirs in turns):
        sys.exit("The two loaders delivered different structures.")
    ours, theirs = (statistics.median(result["rate"] for result in side) for side in zip(*turns, strict=True))
    return (
        f"Median of {TURNS} turns of {job['limit']:,} structures: {ours:,.0f}/s against {theirs:,.0f}/s for "
        f"nequip {version}, {ours / theirs:.1f} times as fast."
    )


def run(phase: str, job: dict[str, Any], python: str = sys.executable) -> dict[str, Any]:
    result = Path(job["folder"]) / "result.json"
    command = [python, str(WORKER), phase, json.dumps(job), str(result)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdin and process.stdout
        process.stdout.readline()  # its imports are done, and it waits until they are measured
        bare, peak = anonymous_mb(process.pid), 0.0
        process.stdin.close()
        while process.poll() is None:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            peak = max(peak, sum(max(anonymous_mb(pid) - bare, 0) for pid in [process.pid, *map(int, children)]))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"The phase {phase} failed.")
    return json.loads(result.read_text()) | {"mb": peak}


def anonymous_mb(pid: int) -> float:
    """Zero for a process that has ended."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024 / 1e6
    return 0.0


if __name__ == "__main__":
    main()
