"""Throw two molecules at each other at constant energy, in float64, and report how well each model conserves it."""

from math import inf
from pathlib import Path

import numpy as np
import torch
from ase.data import atomic_masses
from scipy.spatial.transform import Rotation

from data_lmdb import InputError, Structure, collate
from range_e3 import ForceField, freeze, load
from range_e3.cli import command_line
from range_e3.cli.flags import add_read_options, given_read_options
from range_e3.cli.parser import Parser
from range_e3.md.forces import ModelForces
from range_e3.md.integrator import Integrator
from range_e3.model.reading import read_for
from range_e3.report.tables import text_table
from range_e3.studies.results import find_models, mean_and_spread, plus_minus

START_GAP = 1.6  # cutoffs, which is past the default reach
PAST_REACH = 1.05  # reaches, where a model's reach is longer
TEMPERATURE = 300.0  # K, of the molecules' own motion


def facing_pair(molecule: Structure, gap: float, seed: int) -> Structure:
    """Two copies on the x axis, `gap` Å apart, each turned at random."""
    centred = molecule.positions - molecule.positions.mean(0)
    left, right = centred @ Rotation.random(2, seed).as_matrix().mT
    right[:, 0] += left[:, 0].max() - right[:, 0].min() + gap
    return Structure(
        numbers=np.tile(molecule.numbers, 2),
        positions=np.vstack([left, right]),
        charge=2 * molecule.charge,
        spin=2 * molecule.spin - 1,  # the multiplicity 2 S + 1, with the spins aligned
    )


def start_gap(model: ForceField) -> float:
    """In Å: out of the model's reach, unless that is infinite."""
    gap, reach = START_GAP * model.config.cutoff, model.long_range.reach
    return gap if reach == inf else max(gap, PAST_REACH * reach)


def collide(path: Path, molecule: Structure, speed: float, timestep: float, seed: int) -> tuple[float, float]:
    """The standard deviation of the total energy in meV/atom, and the closest approach in Å.

    The molecules approach at `speed` Å/fs, for twice the time that they need to meet.
    """
    model = freeze(load(path, "float64"))
    if model.calibration.priors is not None:
        raise InputError(f"{path} is a model of beads. This script collides molecules of atoms.")
    gap, size = start_gap(model), len(molecule.numbers)
    batch = collate([facing_pair(molecule, gap, seed)])
    masses = torch.tensor(atomic_masses[batch.numbers])
    mobile = torch.ones(2 * size, 3, dtype=torch.bool)
    forces = ModelForces(model, batch, skin=1.0)
    state = Integrator(forces, masses, mobile, timestep, friction=0, temperature=TEMPERATURE, seed=seed)
    velocities = state.thermal_velocities(1)
    velocities[0, :size, 0] += speed / 2
    velocities[0, size:, 0] -= speed / 2
    state.place(batch.positions[None], velocities)

    totals, closest = [], inf
    for _ in range(round(2 * gap / speed / timestep)):
        state.step()
        totals.append((state.energy + state.kinetic_energy()).item())
        left, right = state.positions[0].split(size)
        closest = min(closest, torch.cdist(left, right).min().item())
    return 1000 * float(np.std(totals)) / (2 * size), closest


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("data", help="its first structure is the molecule")
    parser.add_argument("models", nargs="+", help="model files, run folders, or the folders of a study's variants")
    parser.add_argument("--speed", type=float, default=0.01, help="of the approach, in Å/fs")
    parser.add_argument("--timestep", type=float, default=0.5, help="in fs")
    add_read_options(parser)
    with command_line():
        arguments = parser.parse_args()
        if not (arguments.speed > 0 and arguments.timestep > 0):
            raise InputError("--speed and --timestep must be positive.")
        reading = given_read_options(arguments)
        rows = [["model", "fluctuation (meV/atom)", "closest approach (Å)", "n"]]
        for name, paths in find_models(arguments.models).items():
            molecule = read_for(load(paths[0]), arguments.data, require_labels=False, **reading).structures[0]
            if molecule.pbc.any():
                raise InputError(f"{arguments.data} is periodic, but only molecules can collide. Try --ignore-cell.")
            runs = [collide(path, molecule, arguments.speed, arguments.timestep, n) for n, path in enumerate(paths)]
            fluctuations, approaches = zip(*runs, strict=True)
            cells = [plus_minus(*mean_and_spread(list(values))) for values in (fluctuations, approaches)]
            rows.append([name, *cells, str(len(runs))])
        print(text_table(rows))


if __name__ == "__main__":
    main()
