"""Generate a stand-in for AQM: conformers of drug-like molecules labelled with GFN2-xTB. Needs the extra [xtb].

A molecule is a chain of rings and linkers between two ends. All come from short lists, so held-out molecules are new
as a whole but not in their local chemistry. Conformers of one molecule share a split.
"""

from itertools import islice

import numpy as np
from ase import Atoms
from rdkit import Chem
from tqdm import tqdm

from range_e3.studies import stand_ins

# Fragments are written so that joining their text joins them by a bond.
FIRST_ENDS = ["", "C", "CC", "CC(C)", "CO", "O", "N", "CN(C)", "N#C", "NC(=O)", "CC(=O)N", "OC(=O)", "OCC"]
LAST_ENDS = ["", "C", "CC", "C(C)C", "OC", "O", "N", "N(C)C", "C#N", "C(=O)N", "NC(=O)C", "C(=O)O", "CCO"]
LINKERS = ["-", "C", "CC", "CCC", "O", "CO", "OCC", "N", "CN(C)", "C(=O)", "C(=O)N", "NC(=O)", "NC(=O)N", "C(=O)OC"]
RINGS = [
    "c1ccc(cc1)",
    "c1cccc(c1)",
    "c1ccccc1",
    "c1ccc(nc1)",
    "c1cnc(nc1)",
    "c1ccc(o1)",
    "c1cnc([nH]1)",
    "c1ccc2[nH]cc(c2c1)",
    "C1CCC(CC1)",
    "C1CCN(CC1)",
    "N1CCN(CC1)",
    "C1COC(C1)",
]
# Joints that drugs avoid: two heteroatoms bonded or on one saturated carbon, carbonic acids, adjacent acyl groups.
UNUSUAL = [
    Chem.MolFromSmarts(pattern)
    for pattern in ("[#7,#8]~[#7,#8]", "[#7,#8][CX4][#7,#8]", "[OH]C(=O)[#7,#8]", "N#C[#7,#8]", "O=CC=O")
]
FEWEST_ATOMS, MEAN_ATOMS, MOST_ATOMS = 30, 48, 92
TEMPERATURE = 100.0  # K
COOLING_STEPS = 600  # six friction times, which drain the strain of a raw conformer


def sizes(count: int) -> list[int]:
    """Evenly spaced quantiles of the Beta(1, b) distribution, whose mean is 1 / (1 + b)."""
    b = (MOST_ATOMS - MEAN_ATOMS) / (MEAN_ATOMS - FEWEST_ATOMS)
    fractions = 1 - np.linspace(1, 0, count) ** (1 / b)
    return [round(FEWEST_ATOMS + (MOST_ATOMS - FEWEST_ATOMS) * fraction) for fraction in fractions]


def new_smiles(size: int, taken: list[str], generator: np.random.Generator) -> str:
    """Draw chains until one has exactly this many atoms."""
    while True:
        joints = generator.integers(1, size // 12)
        parts = [FIRST_ENDS, RINGS, *[LINKERS, RINGS] * joints, LAST_ENDS]
        molecule = Chem.MolFromSmiles("".join(part[generator.integers(len(part))] for part in parts))
        if molecule.GetNumAtoms(onlyExplicit=False) != size or any(map(molecule.HasSubstructMatch, UNUSUAL)):
            continue
        # With stereocentres left open, the conformers of one molecule would be different isomers.
        for centre in Chem.FindPotentialStereo(molecule):
            molecule.GetAtomWithIdx(centre.centeredOn).SetChiralTag(Chem.ChiralType.CHI_TETRAHEDRAL_CW)
        smiles = Chem.CanonSmiles(Chem.MolToSmiles(molecule))
        if smiles not in taken:
            return smiles


def conformer(smiles: str, generator: np.random.Generator, **info: int | str) -> Atoms:
    """A random conformer, cooled to `TEMPERATURE`, with the metadata in `info`."""
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    start = stand_ins.embedded(molecule, generator)
    trajectory = stand_ins.langevin(start, stand_ins.MMFF(molecule).forces, TEMPERATURE, generator)
    return Atoms(start.numbers, next(islice(trajectory, COOLING_STEPS, None)), info={**info, "smiles": smiles})


def main() -> None:
    parser = stand_ins.stand_in_parser(__doc__)
    parser.add_argument("--molecules", type=stand_ins.positive, default=100)
    parser.add_argument("--conformers", type=stand_ins.positive, default=8, help="of each molecule")
    arguments = parser.parse_args()

    generator = np.random.default_rng(arguments.seed)
    molecules: list[str] = []
    for size in sizes(arguments.molecules):
        molecules.append(new_smiles(size, molecules, generator))
    splits = stand_ins.shuffled_splits(len(molecules), valid=0.05, test=0.15, generator=generator)
    conformers = []
    for index, smiles in enumerate(tqdm(molecules, desc="sampling")):
        for _ in range(arguments.conformers):
            conformers.append(conformer(smiles, generator, molecule=index, split=splits[index]))
    structures = stand_ins.label_neutral(conformers)
    stand_ins.write(arguments.out, structures, failed=len(conformers) - len(structures))


if __name__ == "__main__":
    main()
