"""What electrostatics adds to the calculator's time for the default local MACE, with random weights."""

import argparse
import statistics
import time
from pathlib import Path

from ase import Atoms

import range_e3
from data_lmdb import ReadOptions, read_structures
from range_e3.cli import command_line
from range_e3.inference.recordings import PATIENCE
from range_e3.report.tables import text_table

SMALL = 1000  # atoms; such a structure may get a tape after some calls, and is timed more often


def median_times(atoms: Atoms, channels: int, turns: int) -> list[float]:
    """In seconds, without and with the term. The two take turns, and each call searches for neighbours."""
    models = [
        range_e3.build_model(atoms.numbers, channels=channels, long_range="none", electrostatics=with_term)
        for with_term in (False, True)
    ]
    seconds: dict[range_e3.Calculator, list[float]] = {range_e3.Calculator(model): [] for model in models}
    warm_up, turns = (PATIENCE + 2, 10 * turns) if len(atoms) < SMALL else (1, turns)
    for _ in range(warm_up + turns):
        atoms.translate([0.01, 0, 0])
        for calculator, times in seconds.items():
            start = time.perf_counter()
            calculator.get_forces(atoms)
            times.append(time.perf_counter() - start)
    return [statistics.median(times[warm_up:]) for times in seconds.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--periodic", nargs="+", default=[], metavar="FILE", help="structures with their cells")
    parser.add_argument("--open", nargs="+", default=[], metavar="FILE", help="structures to take without their cells")
    parser.add_argument("--channels", type=int, default=128, help="of the MACE")
    parser.add_argument("--turns", type=int, default=5, help=f"ten times as many below {SMALL} atoms")
    options = parser.parse_args()
    with command_line():
        rows = [["", "cell", "atoms", "local (ms)", "with the term (ms)", "ratio"]]
        for kind in ("periodic", "open"):
            for path in getattr(options, kind):
                reading = ReadOptions(ignore_cell=kind == "open")
                atoms = next(read_structures(path, reading, require_labels=False)).to_atoms()
                local, with_term = median_times(atoms, options.channels, options.turns)
                cells = [f"{1000 * local:.2f}", f"{1000 * with_term:.2f}", f"{with_term / local:.2f}"]
                rows.append([Path(path).name, kind, f"{len(atoms):,}", *cells])
        print(text_table(rows))


if __name__ == "__main__":
    main()
