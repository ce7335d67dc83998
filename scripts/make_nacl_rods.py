"""Generate the demo's data: NaCl rods labelled with GFN2-xTB. Needs the extra [xtb].

A rod is a 2×2×4 block of rock salt with charge +1, as Na8Cl8+, or as Na9Cl8+ with one more sodium on an end. That
atom decides whether the rod lacks an electron, which changes the bonds at the other end, 10 Å away.
"""

import argparse
from collections.abc import Iterator
from itertools import cycle, islice, product
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms
from ase.optimize import BFGS
from tblite.ase import TBLite

from range_e3.studies import stand_ins

BOND = 2.6  # Å
RATTLE = 0.12  # Å
ELECTRONIC_TEMPERATURE = 1000.0  # K; the hole of Na8Cl8+ is shared by near-degenerate levels
SCAN = np.linspace(-0.2, 0.2, 17)  # Å


def xtb(charge: int = 1) -> TBLite:
    """A calculator for this total charge, with the smearing that the rods need."""
    return stand_ins.xtb(charge, ELECTRONIC_TEMPERATURE)


def relaxed(atoms: Atoms, charge: int, fixed: int = 0) -> Atoms:
    """A copy at its nearest minimum, with the first `fixed` atoms held."""
    atoms = Atoms(atoms.numbers, atoms.positions, constraint=FixAtoms(range(fixed)), calculator=xtb(charge))
    BFGS(atoms, logfile=None).run(fmax=0.01, steps=300)
    return Atoms(atoms.numbers, atoms.positions)


def both_rods() -> list[Atoms]:
    """The long axis is z. Atoms 0 and 3 are the sodiums of the low end; the extra one caps the high end.

    Both share the geometry of the neutral block. Relaxed apart, their shapes would give away which is which.
    """
    sites = [(x, y, z) for z, x, y in product(range(4), range(2), range(2))]
    symbols = ["Na" if sum(site) % 2 == 0 else "Cl" for site in sites]
    block = relaxed(Atoms(symbols, BOND * np.array(sites)), charge=0)
    cap = Atoms("Na", [BOND * np.array([0.5, 0.5, 3.7])])
    return [block, relaxed(block + cap, charge=1, fixed=len(block))]


def labelled(rod: Atoms, positions: np.ndarray, **info: float) -> Atoms:
    """The rod at these positions, with its labels, its name and the metadata in `info`."""
    name = f"Na{rod.symbols.count('Na')}Cl8+"
    atoms = stand_ins.labelled(Atoms(rod.numbers, positions, info={"rod": name, "charge": 1}), xtb())
    atoms.info.update(info)
    return atoms


def scan(rod: Atoms) -> Iterator[Atoms]:
    """Pull the two sodium atoms of the far end apart, each by the displacement."""
    apart = rod.positions[3] - rod.positions[0]
    for displacement in SCAN:
        positions = rod.positions.copy()
        positions[[0, 3]] += np.outer([-displacement, displacement], apart / np.linalg.norm(apart))
        yield labelled(rod, positions, displacement=round(float(displacement), 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="folder for rods.xyz and scan.xyz")
    parser.add_argument("--structures", type=stand_ins.positive, default=400)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in ("rods.xyz", "scan.xyz"):
        if (arguments.out / name).exists():
            parser.error(f"{arguments.out / name} exists already. Delete it or name another folder.")

    generator = np.random.default_rng(arguments.seed)
    rods = both_rods()
    rattled = [
        labelled(rod, rod.positions + generator.normal(scale=RATTLE, size=(len(rod), 3)))
        for rod in islice(cycle(rods), arguments.structures)
    ]
    arguments.out.mkdir(parents=True, exist_ok=True)
    ase.io.write(arguments.out / "rods.xyz", rattled)
    ase.io.write(arguments.out / "scan.xyz", [atoms for rod in rods for atoms in scan(rod)])


if __name__ == "__main__":
    main()
