"""Generate a stand-in for MD22's DHA: thermal conformers labelled with GFN2-xTB. Needs the extra [xtb].

Each parent conformer starts a short MMFF94 trajectory at its own temperature. A spring on the radius of gyration folds
or stretches the chain, which takes far longer to happen unaided. Frames of one parent share a split.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from ase import Atoms
from rdkit import Chem
from tqdm import tqdm

from range_e3.studies import stand_ins

DHA = r"OC(=O)CC/C=C\C/C=C\C/C=C\C/C=C\C/C=C\C/C=C\CC"
TEMPERATURES = (300.0, 600.0)  # K
RADII = (2.4, 7.2)  # Å; wider than the chain can follow, so that the extremes press atoms together or pull them taut
SPRING = 6.0  # eV/Å²
STRONGEST_PULL = 5.0  # eV/Å on the radius, which all atoms share
SETTLING_STEPS = 1500
STEPS_BETWEEN_FRAMES = 120


def gyration_forces(positions: np.ndarray, target: float) -> np.ndarray:
    """Of a spring that pulls the radius of gyration to `target` Å, with at most `STRONGEST_PULL`."""
    offsets = positions - positions.mean(axis=0)
    radius = np.sqrt(np.vdot(offsets, offsets) / len(offsets))
    pull = max(-STRONGEST_PULL, min(SPRING * (target - radius), STRONGEST_PULL))
    return pull / (len(offsets) * radius) * offsets  # d radius / d position = offset / (atoms × radius)


def thermal_frames(molecule: Chem.Mol, generator: np.random.Generator, **info: int | str) -> Iterator[Atoms]:
    """Frames without end from one new parent conformer, each with the metadata in `info`."""
    parent = stand_ins.embedded(molecule, generator)
    field = stand_ins.MMFF(molecule)
    temperature = round(generator.uniform(*TEMPERATURES))
    radius = generator.uniform(*RADII)
    trajectory = stand_ins.langevin(
        parent, lambda positions: field.forces(positions) + gyration_forces(positions, radius), temperature, generator
    )
    for positions in islice(trajectory, SETTLING_STEPS, None, STEPS_BETWEEN_FRAMES):
        yield Atoms(parent.numbers, positions, info={**info, "temperature": temperature})


def main() -> None:
    parser = stand_ins.stand_in_parser(__doc__)
    parser.add_argument("--conformers", type=stand_ins.positive, default=300)
    parser.add_argument("--frames", type=stand_ins.positive, default=5, help="of each conformer")
    arguments = parser.parse_args()

    generator = np.random.default_rng(arguments.seed)
    molecule = Chem.AddHs(Chem.MolFromSmiles(DHA))
    splits = stand_ins.shuffled_splits(arguments.conformers, valid=1 / 30, test=1 / 5, generator=generator)
    frames: list[Atoms] = []
    for conformer, split in enumerate(tqdm(splits, desc="sampling")):
        frames += islice(thermal_frames(molecule, generator, conformer=conformer, split=split), arguments.frames)
    structures = stand_ins.label_neutral(frames)
    stand_ins.write(arguments.out, structures, failed=len(frames) - len(structures))


if __name__ == "__main__":
    main()
