"""Time and peak memory of energy and forces on large periodic structures, with random weights. Linux only."""

import argparse
import re
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from ase import Atoms
from ase.build import molecule
from scipy.spatial.transform import Rotation

import range_e3
from data_lmdb import InputError, read_structures
from range_e3.cli import command_line
from range_e3.report.tables import text_table

CALLS = 3


def structure(name: str, repeats: list[int]) -> Atoms:
    """A file's supercell. "gas-8" is waters on a grid of 8 Å, each turned at random and moved by up to 0.5 Å."""
    if not (gas := re.fullmatch(r"gas-(\d+(\.\d+)?)", name)):
        return next(read_structures(name, require_labels=False)).to_atoms().repeat(repeats)
    water, spacing, generator = molecule("H2O"), float(gas[1]), np.random.default_rng(0)
    sites = np.indices(repeats).reshape(3, -1).T * spacing
    centres = sites + generator.uniform(-0.5, 0.5, sites.shape)
    turned = water.positions @ Rotation.random(len(sites), generator).as_matrix()
    positions = (centres[:, None] + turned).reshape(-1, 3)
    return Atoms(np.tile(water.numbers, len(sites)), positions, cell=np.multiply(repeats, spacing), pbc=True)


def measure(path: str, repeats: list[int], options: argparse.Namespace) -> tuple[int, float, float, float]:
    """Atoms, the median seconds of a call with its neighbour search, and peak bytes after and before the calls."""
    atoms = structure(path, repeats)
    model = range_e3.build_model(atoms.numbers, options.dtype, channels=options.channels, master_degree=options.degree)
    atoms.calc = range_e3.Calculator(model, tables=not options.exact)
    atoms.calc.get_forces(atoms[:20])  # compiles the kernels
    before, seconds = peak_bytes(), []
    for _ in range(CALLS):
        atoms.translate([0.01, 0, 0])
        start = time.perf_counter()
        atoms.get_forces()
        seconds.append(time.perf_counter() - start)
    return len(atoms), statistics.median(seconds), peak_bytes(), before


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "structures", nargs="+", metavar="FILE:AxBxC", help="a structure, or gas-SPACING, and its supercell"
    )
    parser.add_argument("--channels", type=int, default=32, help="of the MACE")
    parser.add_argument("--degree", type=int, default=0, help="of the masters")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--exact", action="store_true", help="without spline tables, and so in chunks of pairs")
    options, rows, points = parser.parse_args(), [["", "atoms", "seconds", "peak GB", "GB for the calls"]], []
    with command_line():
        cells = [name.rpartition(":")[::2] for name in options.structures]
        if not all(len(sizes := cell.split("x")) == 3 and all(map(str.isdecimal, sizes)) for _, cell in cells):
            raise InputError("Give each structure with its supercell, such as water.xyz:2x2x1.")
        for name, (path, cell) in zip(options.structures, cells, strict=True):
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # so that each has a peak of its own
                atoms, seconds, peak, before = fresh.submit(
                    measure, path, list(map(int, cell.split("x"))), options
                ).result()
            rows.append(
                [
                    name.rpartition("/")[2],
                    f"{atoms:,}",
                    f"{seconds:.3f}",
                    f"{peak / 1e9:.2f}",
                    f"{(peak - before) / 1e9:.2f}",
                ]
            )
            points.append([atoms, seconds, max(peak - before, 1)])
        print(text_table(rows))
        if len({atoms for atoms, *_ in points}) > 1:
            logs = np.log(points)
            time_exponent, memory_exponent = np.polyfit(logs[:, 0], logs[:, 1:], 1)[0]
            print(f"Fitted exponents: {time_exponent:.2f} for time, {memory_exponent:.2f} for the calls' memory.")


if __name__ == "__main__":
    main()
