"""Compile the reference MACE's kernels for an H100 (sm_90), and count their atomic additions. It needs no GPU.

The model has degree-2 masters, and the structure is a box of 64 water molecules.
"""

import argparse
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import range_e3
from backbones.kernels.backends.triton.launch import TritonCompiled
from backbones.kernels.backends.triton.passes import WARPS, Pass
from backbones.kernels.backends.triton.runtime import TritonFunction
from backbones.kernels.program import SHARED_ROW, Loop, Place
from data_lmdb import Structure, collate
from range_e3.costs import model_step
from range_e3.report.tables import text_table
from range_e3.testing.structures import water_box

HOPPER = GPUTarget("cuda", 90, 32)
MASTERS: dict[str, Any] = {"masters": 3, "heads": 8, "master_channels": 128, "master_degree": 2}


class Launch(NamedTuple):
    """One pass of a kernel, as a GPU would get it."""

    compiled: TritonCompiled
    part: Pass
    function: TritonFunction
    loop: Loop
    arguments: Sequence[Any]


def launches_of(step: Callable[[], None]) -> list[Launch]:
    """`step` runs on the CPU with the launches left out, so its indices are real and its results are not."""
    found, run = [], TritonCompiled.run

    def noting_run(compiled: TritonCompiled, loop: Loop, *tensors: Any) -> Any:
        with patch.object(TritonFunction, "launch") as launch:
            outputs = run(compiled, loop, *tensors)
        for part, function, call in zip(compiled.passes, compiled.functions, launch.call_args_list, strict=True):
            found.append(Launch(compiled, part, function, loop, arguments=call.args[1]))
        return outputs

    with (
        patch("backbones.kernels.kernel.takes_triton", return_value=True),
        patch.object(TritonCompiled, "run", noting_run),
        patch.object(TritonCompiled, "_check_once"),
    ):
        step()
    return found


def atomic_additions(launch: Launch) -> int:
    """Of single numbers."""
    compiled, tiles, total = launch.compiled, launch.compiled.tiling.channel_tiles, 0
    for place in launch.part.program.stores:
        if place.slot in compiled.accumulated:
            is_channelwise = compiled.program.outputs[place.slot].channelwise
            total += _finished_sums(launch, place) * (compiled.channels if is_channelwise else tiles)
    return total


def _finished_sums(launch: Launch, place: Place) -> int:
    """A kept sum ends with its run, and where its index changes. Any other ends in every row."""
    rows, run_length, *_ = launch.arguments
    if place.at is None or place.at not in launch.part.kept:
        return rows
    is_first = torch.arange(rows) % run_length == 0
    if place.at != SHARED_ROW:
        index = launch.loop.indices[place.at]
        in_order = index if launch.part.sorted_by is None else index[launch.arguments[-1]]
        is_first[1:] |= in_order.diff() != 0
    return int(is_first.sum())


def scattered_terms(launch: Launch) -> int:
    """The atomic additions that it would take if no sum waited in a register."""
    program, channels = launch.part.program, launch.compiled.channels
    scattered = [program.outputs[place.slot] for place in program.stores if place.at is not None]
    return launch.loop.rows * sum(channels if operand.channelwise else 1 for operand in scattered)


def compile_for_hopper(launch: Launch, folder: Path) -> tuple[float, int, int]:
    """The seconds of processor time that it takes, the registers of a thread, and the bytes that it spills."""
    started = sum(os.times()[:4])
    binary = launch.function.compile(launch.arguments, WARPS, HOPPER)
    seconds = sum(os.times()[:4]) - started
    (folder / "kernel.ptx").write_text(binary.asm["ptx"], encoding="utf-8")
    command = [triton.knobs.nvidia.ptxas.path, "--verbose", "--gpu-name=sm_90a", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    registers, spilled = re.findall(r"Used (\d+) registers", report), re.findall(r"(\d+) bytes spill stores", report)
    return seconds, int(registers[0]), int(spilled[0])


def all_launches() -> dict[str, list[Launch]]:
    """By task."""
    model = range_e3.build_model([1, 6, 8], cutoff=5.0, **MASTERS)
    batch = collate([Structure.from_atoms(water_box())])
    models = {"inference": range_e3.freeze(model), "training": model.train()}
    return {task: launches_of(model_step(each, batch)) for task, each in models.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest", type=int, help="compile only so many kernels, those with the longest source")
    arguments = parser.parse_args()

    by_task = all_launches()
    rows = [["task", "launches", "atomic additions", "with one for each term"]]
    for task, launches in by_task.items():
        counts = len(launches), sum(map(atomic_additions, launches)), sum(map(scattered_terms, launches))
        rows.append([task, *(f"{count:,}" for count in counts)])
    print(text_table(rows), end="\n\n", flush=True)

    distinct = {launch.function.source: launch for launches in by_task.values() for launch in launches}
    rows = [[f"kernel, with Triton {triton.__version__}", "seconds", "registers", "spilled bytes"]]
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TRITON_CACHE_DIR=folder):
        for source in sorted(distinct, key=len, reverse=True)[: arguments.longest]:
            seconds, registers, spilled = compile_for_hopper(distinct[source], Path(folder))
            rows.append([distinct[source].compiled.title, f"{seconds:.1f}", str(registers), str(spilled)])
    print(text_table(rows))


if __name__ == "__main__":
    main()
