"""Import a mace-torch model, and time its ASE calculator against mace-torch's. The two take turns.

The structure is 200 atoms of the fcc alloy CrMnFeCoNi, rattled anew for each call. A call gives energy, forces and
stress, and includes the neighbour search. Opening the model runs the code in its pickle.
"""

import argparse
import json
import os
import subprocess
import time
from statistics import median

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk

from data_lmdb import InputError
from range_e3 import Calculator
from range_e3.cli import command_line
from range_e3.inference.recordings import PATIENCE
from range_e3.model.mace_import import import_mace
from range_e3.report.tables import text_table

WARM_UP_TURNS = 2
PEER = """
import json, sys, time
answers, sys.stdout = sys.stdout, sys.stderr
from ase import Atoms
from mace.calculators import MACECalculator

calculator = MACECalculator(**json.loads(sys.argv[1]))
for line in sys.stdin:
    atoms = Atoms(**json.loads(line), pbc=True)
    began = time.perf_counter()
    forces = calculator.get_forces(atoms)
    print(json.dumps([time.perf_counter() - began, forces.tolist()]), file=answers, flush=True)
"""
"""Run by mace-torch's Python. It answers each structure with the seconds and the forces."""


def alloy(seed: int) -> Atoms:
    atoms = bulk("Ni", a=3.6, cubic=True).repeat((5, 5, 2))
    atoms.numbers = np.random.default_rng(0).permutation(np.resize([24, 25, 26, 27, 28], len(atoms)))
    atoms.rattle(0.02, seed=seed)
    return atoms


def our_turn(calculator: Calculator, atoms: Atoms) -> tuple[float, np.ndarray]:
    began = time.perf_counter()
    forces = calculator.get_forces(atoms)
    return time.perf_counter() - began, forces


def peers_turn(peer: subprocess.Popen, atoms: Atoms) -> tuple[float, np.ndarray]:
    assert peer.stdin and peer.stdout
    structure = {"numbers": atoms.numbers, "positions": atoms.positions, "cell": atoms.cell.array}
    print(json.dumps(structure, default=np.ndarray.tolist), file=peer.stdin, flush=True)
    answer = peer.stdout.readline()
    if not answer:
        raise InputError("mace-torch has stopped. Its message is above.")
    seconds, forces = json.loads(answer)
    time.sleep(0.02)  # its threads spin for a while before they sleep
    return seconds, np.array(forces)


def start_peer(arguments: argparse.Namespace) -> subprocess.Popen:
    options = {"model_paths": arguments.model, "default_dtype": arguments.dtype, "head": arguments.head}
    command = [arguments.mace_python, "-W", "ignore", "-c", PEER, json.dumps(options)]
    environment = os.environ | {"OMP_NUM_THREADS": str(arguments.threads)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)


def compare(arguments: argparse.Namespace) -> list[list[str]]:
    model = import_mace(arguments.model, arguments.dtype, arguments.mace_python, arguments.head).model
    torch.set_num_threads(arguments.threads)
    ours = {"range-e3": Calculator(model), "range-e3, tables=False": Calculator(model, tables=False)}
    for calculator in ours.values():
        for seed in range(2 * PATIENCE):  # so that it has recorded its tape
            calculator.get_forces(alloy(seed))

    seconds: dict[str, list[float]] = {name: [] for name in ("mace-torch", *ours)}
    differences = dict.fromkeys(seconds, 0.0)
    with start_peer(arguments) as peer:
        for turn in range(WARM_UP_TURNS + arguments.turns):
            atoms = alloy(seed=1000 + turn)
            results = {"mace-torch": peers_turn(peer, atoms)} | {name: our_turn(ours[name], atoms) for name in ours}
            _, expected = results["mace-torch"]
            for name, (taken, forces) in results.items():
                seconds[name].append(taken)
                difference = float(np.linalg.norm(forces - expected) / np.linalg.norm(expected))
                differences[name] = max(differences[name], difference)

    medians = {name: median(times[WARM_UP_TURNS:]) for name, times in seconds.items()}
    rows = [["", "ms", "gain", "difference of the forces"]]
    for name, taken in medians.items():
        rows.append([name, f"{1000 * taken:.1f}", f"{medians['mace-torch'] / taken:.1f}", f"{differences[name]:.0e}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .model file of mace-torch that knows those five elements")
    parser.add_argument("--mace-python", required=True, help="the Python of an environment with mace-torch")
    parser.add_argument("--head", help="which one, if the model has several")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32", help="of both sides")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7, help="the median is taken over so many")
    arguments = parser.parse_args()
    with command_line():
        print(text_table(compare(arguments)))


if __name__ == "__main__":
    main()
