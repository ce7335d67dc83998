"""Throw two molecules at each other at constant energy, in float64, and report how well each model conserves it."""

from pathlib import Path

import numpy as np
import torch
from ase.data import atomic_masses
from scipy.spatial.transform import Rotation

from data_lmdb import Structure, collate
from range_e3 import freeze, load
from range_e3.cli import command_line
from range_e3.cli.parser import Parser, add_read_options, open_for
from range_e3.md.forces import ModelForces
from range_e3.md.integrator import Integrator
from range_e3.report.tables import text_table
from range_e3.studies.results import find_models, mean_and_spread, plus_minus

START_GAP = 1.6  # cutoffs, which is past the default reach
TEMPERATURE = 300.0  # K, of the molecules' own motion


def facing_pair(molecule: Structure, gap: float, seed: int) -> Structure:
    """Two turned copies on the x axis, `gap` Å apart."""
    left, right = Rotation.random(2, seed).as_matrix() @ (molecule.positions - molecule.positions.mean(0)).T
    right[0] += left[0].max() - right[0].min() + gap
    return Structure(numbers=np.tile(molecule.numbers, 2), positions=np.hstack([left, right]).T)


def collide(path: Path, molecule: Structure, speed: float, timestep: float, seed: int) -> tuple[float, float]:
    """The standard deviation of the total energy in meV/atom, and the closest approach in Å."""
    model, atoms = freeze(load(path, "float64")), len(molecule.numbers)
    gap = START_GAP * model.config.cutoff
    batch = collate([facing_pair(molecule, gap, seed)])
    masses, mobile = torch.tensor(atomic_masses[batch.numbers]), torch.ones(2 * atoms, 3, dtype=torch.bool)
    state = Integrator(ModelForces(model, batch, skin=1.0), masses, mobile, timestep, 0, TEMPERATURE, seed)
    velocities = state.thermal_velocities(1)
    velocities[0, :atoms, 0] += speed / 2
    velocities[0, atoms:, 0] -= speed / 2
    state.place(batch.positions[None], velocities)
    totals, closest = [], gap
    for _ in range(round(2 * gap / speed / timestep)):
        state.step()
        totals.append((state.energy + state.kinetic_energy()).item())
        closest = min(closest, torch.cdist(*state.positions[0].split(atoms)).min().item())
    return 1000 * float(np.std(totals)) / (2 * atoms), closest


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("data", help="its first structure is the molecule")
    parser.add_argument("models", nargs="+", help="model files, run folders, or the folders of a study's variants")
    parser.add_argument("--speed", type=float, default=0.01, help="of the approach, in Å/fs")
    parser.add_argument("--timestep", type=float, default=0.5, help="in fs")
    add_read_options(parser)
    with command_line():
        arguments = parser.parse_args()
        rows = [["model", "fluctuation (meV/atom)", "closest approach (Å)", "n"]]
        for name, paths in find_models(arguments.models).items():
            molecule = open_for(load(paths[0]), arguments.data, arguments, require_labels=False)[0]
            runs = [collide(path, molecule, arguments.speed, arguments.timestep, n) for n, path in enumerate(paths)]
            rows.append(
                [name, *(plus_minus(*mean_and_spread(list(part))) for part in zip(*runs, strict=True)), str(len(runs))]
            )
        print(text_table(rows))


if __name__ == "__main__":
    main()
