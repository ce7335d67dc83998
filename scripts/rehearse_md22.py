"""Take stand-ins of two MD22 sets from their names to a finished epoch, and report each phase's time and memory.

The stand-ins have the real sets' sizes and npz layout, and come from a server on the loopback interface. Each set runs
in a fresh process. The caches start empty, so the first set's first step compiles the kernels. Linux only.
"""

import argparse
import os
import resource
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from ase import Atoms
from ase.build import nanotube
from scipy.spatial.distance import cdist

import range_e3
from data_lmdb import NAMED_SETS, InputError, prepare
from data_lmdb.catalogue import named_sets
from data_lmdb.catalogue.named_sets import MD22_TRAINING, RemoteFile, at_random
from range_e3.cli import command_line
from range_e3.report.tables import text_table
from range_e3.training import plan
from range_e3.training.loop import Loop
from range_e3.training.start import checkpoint
from range_e3.training.trainer import Trainer

STRUCTURES = {"DHA": 69_753, "double-walled_nanotube": 5_032}
SMALL_MODEL = {"layers": 1, "channels": 8, "edge_degree": 1, "radial_widths": [16], "heads": 2, "master_channels": 16}
RATTLE = 0.04  # Å
STIFFNESS = 600.0  # kcal/mol/Å², which gives forces like those of MD22
C_H = 1.09  # Å
COIL_RADIUS, COIL_SLOPE = 2.7, 0.28  # Å, and rise per length: it has about as many pairs within 5 Å as folded DHA
FIRST_STEP = "first step"


def dha() -> Atoms:
    """C22H32O2 as a zigzag along x with the acid group at its start, which is then wound around y."""
    double_bonds = (4, 7, 10, 13, 16, 19)  # each from this carbon to the next, counted from 1
    atoms = Atoms()
    for carbon in range(1, 23):
        outwards = np.array([0, (-1) ** carbon, 0])
        position = np.array([1.22 * carbon, 0, 0]) + 0.4 * outwards
        atoms += Atoms("C", [position])
        if carbon == 1:
            atoms += Atoms("OOH", [position + 1.21 * outwards, [0.1, 0.35, 0], [-0.7, -0.2, 0]])
        elif carbon in double_bonds or carbon - 1 in double_bonds:
            atoms += Atoms("H", [position + C_H * outwards])
        else:
            atoms += Atoms("HH", position + 0.63 * outwards + [[0, 0, 0.89], [0, 0, -0.89]])
    atoms += Atoms("H", [position + [0.91, -0.6, 0]])
    x, y, z = atoms.positions.T
    angle, radius = x / COIL_RADIUS, COIL_RADIUS + z
    atoms.positions = np.column_stack([radius * np.sin(angle), y + COIL_SLOPE * x, radius * np.cos(angle)])
    return atoms


def armchair_tube(n: int, rings: int) -> Atoms:
    """So many `rings` of an (n, n) tube around the origin, with hydrogens at both ends."""
    carbons = nanotube(n, n, length=rings).positions
    carbons = carbons[carbons[:, 2] > 0.5]  # rounding may split the ring at z = 0 between the two ends
    carbons = carbons[np.argsort(carbons[:, 2])[: 2 * n * rings]]
    carbons -= carbons.mean(0)
    hydrogens = []
    for carbon, distances in zip(carbons, cdist(carbons, carbons), strict=True):
        neighbours = carbons[(distances > 0) & (distances < 1.6)]
        if len(neighbours) == 2:
            outwards = carbon - neighbours.mean(0)
            hydrogens.append(carbon + C_H * outwards / np.linalg.norm(outwards))
    return Atoms(f"C{len(carbons)}H{len(hydrogens)}", [*carbons, *hydrogens])


def molecule_of(name: str) -> Atoms:
    return dha() if name == "DHA" else armchair_tube(3, rings=17) + armchair_tube(8, rings=14)


def write_stand_in(path: Path, name: str, structures: int) -> None:
    """Rattled copies with E = ½ k Σ |Δr|², in sGDML's layout and units."""
    atoms = molecule_of(name)
    displacements = np.random.default_rng(0).normal(scale=RATTLE, size=(structures, len(atoms), 3))
    np.savez_compressed(
        path,
        z=atoms.numbers,
        R=atoms.positions + displacements,
        F=-STIFFNESS * displacements,
        E=STIFFNESS / 2 * np.square(displacements).sum((1, 2))[:, None],
        name=name,
        theory="harmonic",
        type="d",
        e_unit="kcal/mol",
        r_unit="Ang",
    )


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """The address at which the files of a `folder` can be downloaded."""
    with HTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Moment(NamedTuple):
    """The end of a phase."""

    seconds: float  # since the process was asked for
    processor_seconds: float  # of all its threads, and of its children that have ended
    peak_megabytes: float  # resident, so far; that includes the pages of the shards that it has read


class Stopwatch:
    """Notes the end of each phase of this process, which was asked for at the time `start`."""

    def __init__(self, start: float) -> None:
        self.start = start
        self.moments: dict[str, Moment] = {}

    def note(self, phase: str) -> None:
        own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        processor_seconds = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        # `getrusage` would count the peak of the process that started this one too.
        peak_kibibytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        self.moments[phase] = Moment(time.time() - self.start, processor_seconds, 1024 * peak_kibibytes / 1e6)

    def note_after(self, owner: Any, function_name: str, phase: str) -> None:
        """The `phase` ends when that function of a module or class first returns."""
        function = getattr(owner, function_name)

        def noting(*arguments: Any, **keywords: Any) -> Any:
            setattr(owner, function_name, function)
            result = function(*arguments, **keywords)
            self.note(phase)
            return result

        setattr(owner, function_name, noting)


def rehearse(name: str, url: str, folder: Path, options: argparse.Namespace, start: float) -> dict[str, Moment]:
    """What `range-e3 prepare md22/NAME` and `range-e3 train` do. It needs a process of its own."""
    watch = Stopwatch(start)
    watch.note("imports")
    os.environ |= {"XDG_CACHE_HOME": str(folder / "cache"), "no_proxy": "127.0.0.1"}
    training = round(options.scale * MD22_TRAINING[name])
    NAMED_SETS[f"md22/{name}"] = [RemoteFile(url, partial(at_random, training=training))]
    watch.note_after(named_sets, "download", "download")
    prepare(f"md22/{name}", folder / name / "shards", workers=options.workers)
    watch.note("conversion")

    recipe = yaml.safe_load(options.recipe.read_text(encoding="utf-8")) if options.recipe else {"model": SMALL_MODEL}
    train = recipe.get("train", {}) | {"epochs": 1, "device": options.device}
    watch.note_after(plan, "load_splits", "splits")
    watch.note_after(checkpoint, "first_model", "survey")
    watch.note_after(Trainer, "step", FIRST_STEP)
    watch.note_after(Loop, "run", "rest of the epoch")
    range_e3.train(folder / name / "shards", folder / name / "run", model=recipe.get("model"), train=train)
    watch.note("scoring of all sets")
    return watch.moments


def table(moments: dict[str, Moment]) -> str:
    rows = [["", "seconds", "processor seconds", "peak MB"]]
    start = before = Moment(0, 0, 0)

    def row(title: str, since: Moment, until: Moment) -> list[str]:
        seconds = until.seconds - since.seconds
        processor_seconds = until.processor_seconds - since.processor_seconds
        return [title, f"{seconds:.1f}", f"{processor_seconds:.1f}", f"{until.peak_megabytes:.0f}"]

    for phase, moment in moments.items():
        rows.append(row(phase, before, moment))
        if phase == FIRST_STEP:
            rows.append(row("all up to here", start, moment))
        before = moment
    return text_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=STRUCTURES, default=list(STRUCTURES))
    parser.add_argument("--device", default="cpu", help="a torch device to train on")
    parser.add_argument(
        "--recipe", type=Path, help="a config file with model and train options (default: a small MACE)"
    )
    parser.add_argument("--workers", type=int, default=1, help="processes that convert")
    parser.add_argument("--scale", type=float, default=1.0, help="share of each set's real size")
    parser.add_argument("--scratch", help="where the temporary folder goes; it takes 1 GB")
    options = parser.parse_args()
    with command_line(), tempfile.TemporaryDirectory(prefix="range-e3-rehearsal-", dir=options.scratch) as scratch:
        if options.scale * min(MD22_TRAINING[name] for name in options.sets) < 20:
            raise InputError(f"--scale {options.scale} leaves a set nothing to validate on. Give a larger one.")
        folder = Path(scratch)
        with serving(folder) as address:
            for name in options.sets:
                structures = round(options.scale * STRUCTURES[name])
                file = folder / f"md22_{name}.npz"
                write_stand_in(file, name, structures)
                size = (
                    f"{structures:,} structures of {len(molecule_of(name))} atoms, {file.stat().st_size / 1e6:.0f} MB"
                )
                print(f"md22/{name}: {size}", flush=True)
                with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                    moments = fresh.submit(rehearse, name, f"{address}/{file.name}", folder, options, time.time())
                    print(table(moments.result()), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
