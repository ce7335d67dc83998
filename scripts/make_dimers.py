"""Generate a stand-in for the bio-dimers: side-chain pairs pulled apart, labelled with GFN2-xTB. Needs the extra [xtb].

Monomers are relaxed alone and then rigid. Each dimer settles into contact from a random orientation, and is pulled
along the line between its centres of mass. Classes pair charged (C), polar (P) and apolar (A) monomers.
Unlike the real set, CC holds like charges only: GFN2-xTB does not keep an anion and a cation charged when apart.
"""

import sys
from dataclasses import dataclass
from itertools import cycle, islice, product

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import CalculationFailed
from ase.optimize import BFGS
from rdkit import Chem
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation
from tqdm import tqdm

from range_e3.studies import stand_ins

MONOMERS = {
    "C": ["CC(=O)[O-]", "CCC(=O)[O-]", "C[NH3+]", "CC[NH3+]", "NC(N)=[NH2+]", "CNC(N)=[NH2+]"],
    "P": ["CO", "CCO", "CC(N)=O", "CCC(N)=O", "c1cnc[nH]1", "Oc1ccccc1"],
    "A": ["C", "CC", "CCC", "CC(C)C", "c1ccccc1", "Cc1ccccc1"],
}
PI_BOND = Chem.MolFromSmarts("*=,:*")
LABELS = ["CC", "CP", "PP", "CA", "PA", "AA"]
MOST_ATOMS = 22
PULLS = 8.0 * np.linspace(0, 1, 13) ** 1.5  # Å beyond contact; closer together where the energy changes fast
TEST_PULL = 4.0  # Å
VALID_FRACTION = 0.08
SQUEEZE = 0.02  # eV/Å; brings together a pair that starts with its repelling sides facing
COULOMB = units.Hartree * units.Bohr  # eV Å
CHARGE_TOLERANCE = 0.05  # e
BONDING_PULL = 1.5  # Å; closer in, a hydrogen bond rightly moves some charge


@dataclass(frozen=True)
class Monomer:
    """Relaxed alone, which gave it this `energy` in eV."""

    smiles: str
    molecule: Chem.Mol
    atoms: Atoms  # with its centre of mass at the origin
    charge: int
    energy: float


def relaxed_monomer(smiles: str, generator: np.random.Generator) -> Monomer:
    """A random conformer at its nearest minimum of GFN2-xTB."""
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    atoms, charge = stand_ins.embedded(molecule, generator), Chem.GetFormalCharge(molecule)
    atoms.calc = stand_ins.xtb(charge)
    BFGS(atoms, logfile=None).run(fmax=0.01, steps=300)
    centred = Atoms(atoms.numbers, atoms.positions - atoms.get_center_of_mass())
    return Monomer(smiles, molecule, centred, charge, round(atoms.get_potential_energy(), 6))


def contact(first: Monomer, second: Monomer, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The second monomer's turned positions and its centre, at a minimum of MMFF94 with the first at the origin."""
    field = stand_ins.MMFF(Chem.CombineMols(first.molecule, second.molecule))
    # Like charges have no minimum, so their net repulsion is left out of the search.
    repulsion = COULOMB * max(first.charge * second.charge, 0)

    def turned(pose: np.ndarray) -> np.ndarray:  # a pose is a rotation vector, and then the centre
        return second.atoms.positions @ Rotation.from_rotvec(pose[:3]).as_matrix().T

    def energy(pose: np.ndarray) -> float:
        distance = float(np.linalg.norm(pose[3:]))
        positions = np.vstack([first.atoms.positions, turned(pose) + pose[3:]])
        return field.energy(positions) - repulsion / distance + SQUEEZE * distance

    clearance = 2.0 + sum(np.linalg.norm(monomer.atoms.positions, axis=1).max() for monomer in (first, second))
    orientation, direction = Rotation.from_quat(generator.normal(size=(2, 4)))
    start = np.concatenate([orientation.as_rotvec(), direction.apply([0, 0, clearance])])
    pose = minimize(energy, start, tol=1e-3).x
    return turned(pose), pose[3:]


def pulled_apart(
    first: Monomer, second: Monomer, generator: np.random.Generator, **info: int | str
) -> tuple[list[Atoms], float]:
    """The structures whose SCF converged, and the most charge that moved between monomers out of contact."""
    turned, centre = contact(first, second, generator)
    initial = float(np.linalg.norm(centre))
    charge = first.charge + second.charge
    structures, leak = [], 0.0
    for pull in PULLS:
        atoms = first.atoms + Atoms(second.atoms.numbers, turned + centre * (1 + pull / initial))
        atoms.info = {**info, "charge": charge, "distance": round(initial + pull, 5)}
        atoms.info["distance_initial"] = round(initial, 5)
        atoms.info["split"] = "test" if pull > TEST_PULL else "train"
        for name, monomer in (("A", first), ("B", second)):
            atoms.info[f"energy{name}"] = monomer.energy
            atoms.info[f"charge{name}"] = monomer.charge
            atoms.info[f"smiles{name}"] = monomer.smiles
        calculator = stand_ins.xtb(charge)
        try:
            structures.append(stand_ins.labelled(atoms, calculator))
        except CalculationFailed:
            continue
        if pull > BONDING_PULL:
            leak = max(leak, abs(calculator.results["charges"][: len(first.atoms)].sum() - first.charge))
    return structures, leak


def keeps_its_charges(first: Monomer, second: Monomer) -> bool:
    """In GFN2-xTB, an anion's highest level lies above the empty levels of cations and of π systems.

    Electrons then move across at any distance. Imidazolium likewise takes them from π systems, so it is not listed.
    """
    for anion, other in ((first, second), (second, first)):
        is_neutral_pi_system = other.charge == 0 and other.molecule.HasSubstructMatch(PI_BOND)
        if anion.charge < 0 and (other.charge > 0 or is_neutral_pi_system):
            return False
    return True


def pairs(label: str, monomers: dict[str, Monomer]) -> list[tuple[Monomer, Monomer]]:
    """Every allowed pair of the class with this `label`, once. `monomers` are by their SMILES."""
    first_kind, second_kind = label[0], label[1]
    allowed = []
    for first_smiles, second_smiles in product(MONOMERS[first_kind], MONOMERS[second_kind]):
        if first_kind == second_kind and first_smiles > second_smiles:
            continue
        first, second = monomers[first_smiles], monomers[second_smiles]
        if len(first.atoms) + len(second.atoms) <= MOST_ATOMS and keeps_its_charges(first, second):
            allowed.append((first, second))
    return allowed


def main() -> None:
    parser = stand_ins.stand_in_parser(__doc__)
    parser.add_argument("--dimers", type=stand_ins.positive, default=12, help="of each class")
    arguments = parser.parse_args()

    generator = np.random.default_rng(arguments.seed)
    monomers = {smiles: relaxed_monomer(smiles, generator) for kind in MONOMERS.values() for smiles in kind}
    chosen = []
    for label in LABELS:
        allowed = pairs(label, monomers)
        order = islice(cycle(generator.permutation(len(allowed))), arguments.dimers)
        chosen += [(label, *allowed[index]) for index in order]

    structures, largest_leak = [], 0.0
    for dimer, (label, first, second) in enumerate(tqdm(chosen, desc="labelling")):
        curve, leak = pulled_apart(first, second, generator, label=label, dimer=dimer)
        if leak > CHARGE_TOLERANCE:
            sys.exit(f"{leak:.2f} e moved between {first.smiles} and {second.smiles} out of contact. Try another seed.")
        structures += curve
        largest_leak = max(largest_leak, leak)

    near = [atoms for atoms in structures if atoms.info["split"] != "test"]
    splits = stand_ins.shuffled_splits(len(near), valid=VALID_FRACTION, test=0.0, generator=generator)
    for atoms, split in zip(near, splits, strict=True):
        atoms.info["split"] = split
    stand_ins.write(arguments.out, structures, failed=len(chosen) * len(PULLS) - len(structures))
    print(f"More than {BONDING_PULL} Å beyond contact, at most {largest_leak:.3f} e moved between monomers.")


if __name__ == "__main__":
    main()
