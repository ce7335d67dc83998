"""The generators of stand-in data, at tiny counts."""

import runpy
import sys
from itertools import islice
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import molecule
from ase.calculators.calculator import CalculationFailed

pytest.importorskip("tblite")
pytest.importorskip("rdkit")

from rdkit import Chem  # noqa: E402

from range_e3.studies import stand_ins  # noqa: E402

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def generate(tmp_path, monkeypatch):
    def run(script, *flags, out="set.xyz"):
        monkeypatch.setattr(sys, "argv", [script, "--out", str(tmp_path / out), *map(str, flags)])
        runpy.run_path(str(SCRIPTS / script))["main"]()
        structures = ase.io.read(tmp_path / out, ":")
        assert all(atoms.info["labels"] == "GFN2-xTB" and not atoms.pbc.any() for atoms in structures)
        return structures

    return run


def values_within_groups(structures, group, key):
    groups = {}
    for atoms in structures:
        groups.setdefault(atoms.info[group], set()).add(atoms.info[key])
    return list(groups.values())


def slope(energy, positions, direction, step=2e-3):
    return (energy(positions + step * direction) - energy(positions - step * direction)) / (2 * step)


def test_labelled_forces_are_the_gradient_of_the_xtb_energy():
    methanol = molecule("CH3OH")
    methanol.rattle(0.05)
    atoms = stand_ins.labelled(methanol, stand_ins.xtb())
    direction = atoms.get_forces() / np.linalg.norm(atoms.get_forces())

    def energy(positions):
        return stand_ins.xtb().get_potential_energy(Atoms(atoms.numbers, positions))

    assert atoms.get_potential_energy() == pytest.approx(energy(atoms.positions), abs=1e-6)
    assert -slope(energy, atoms.positions, direction) == pytest.approx(np.linalg.norm(atoms.get_forces()), rel=1e-3)


def test_sampling_forces_do_not_depend_on_the_previous_call():
    generator = np.random.default_rng(0)
    butanol = Chem.AddHs(Chem.MolFromSmiles("CCCCO"))
    field = stand_ins.MMFF(butanol)
    previous, positions = (stand_ins.embedded(butanol, generator).positions for _ in range(2))
    field.energy(previous)
    forces = field.forces(positions)
    size = np.linalg.norm(forces)
    assert -slope(field.energy, positions, forces / size) == pytest.approx(size, rel=1e-3)


def test_langevin_dynamics_gives_each_spring_half_kt():
    stiffness, temperature = 10.0, 400.0
    trajectory = stand_ins.langevin(Atoms("H50C50"), lambda x: -stiffness * x, temperature, np.random.default_rng(0))
    variance = np.var(list(islice(trajectory, 500, 3000)))
    assert stiffness * variance == pytest.approx(units.kB * temperature, rel=0.05)


def test_a_failed_scf_is_skipped_and_counted(generate, monkeypatch, capsys):
    real, fails = stand_ins.labelled, iter([True, False])

    def unreliable(atoms, calculator):
        if next(fails):
            raise CalculationFailed("SCF not converged")
        return real(atoms, calculator)

    monkeypatch.setattr(stand_ins, "labelled", unreliable)
    assert len(generate("make_dha_conformers.py", "--conformers", 1, "--frames", 2)) == 1
    assert "1 skipped" in capsys.readouterr().out


def test_an_existing_file_is_never_overwritten(generate, tmp_path, capsys):
    path = tmp_path / "set.xyz"
    path.write_text("mine")
    with pytest.raises(SystemExit):
        generate("make_dimers.py")
    assert "exists already" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        stand_ins.write(path, [Atoms("H", info={"split": "train"})], failed=0)
    assert path.read_text() == "mine" and list(tmp_path.iterdir()) == [path]


def test_a_seed_fixes_the_geometries(generate):
    first, again, other = (
        generate("make_organic_molecules.py", "--molecules", 1, "--conformers", 1, "--seed", seed, out=f"{run}.xyz")[0]
        for run, seed in enumerate([1, 1, 2])
    )
    assert first == again and first != other


def test_dha_frames_are_thermal_and_split_by_conformer(generate):
    frames = generate("make_dha_conformers.py", "--conformers", 3, "--frames", 2)
    assert len(frames) == 6 and frames[0].get_chemical_formula() == "C22H32O2"
    assert all((atoms.numbers == frames[0].numbers).all() for atoms in frames)
    assert sorted(map(list, values_within_groups(frames, "conformer", "split"))) == [["test"], ["train"], ["train"]]
    assert 0.7 < np.std([atoms.get_forces() for atoms in frames]) < 1.6
    double_bonds = range(5, 21, 3)
    assert all(np.cos(np.radians(a.get_dihedral(i - 1, i, i + 1, i + 2))) > 0.5 for a in frames for i in double_bonds)


def test_molecules_span_the_sizes_of_aqm_and_are_split_whole(generate):
    conformers = generate("make_organic_molecules.py", "--molecules", 4, "--conformers", 2)
    assert (min(map(len, conformers)), max(map(len, conformers))) == (30, 92)
    splits = values_within_groups(conformers, "smiles", "split")
    assert sorted(map(list, splits)) == [["test"], ["train"], ["train"], ["train"]]
    assert all(set(atoms.numbers) <= {1, 6, 7, 8} and atoms.numbers.sum() % 2 == 0 for atoms in conformers)
    assert max(atoms.get_forces().std() for atoms in conformers) < 1.0


def test_dimers_are_split_by_distance_and_end_as_two_point_charges(generate):
    structures = generate("make_dimers.py", "--dimers", 1)
    assert len(structures) == 6 * 13 and max(map(len, structures)) <= 22
    assert {atoms.info["label"] for atoms in structures} == {"CC", "CP", "PP", "CA", "PA", "AA"}
    assert [atoms.info["split"] for atoms in structures].count("valid") == 4
    for atoms in structures:
        info = atoms.info
        size = Chem.MolFromSmiles(info["smilesA"]).GetNumAtoms(onlyExplicit=False)
        between = atoms[:size].get_center_of_mass() - atoms[size:].get_center_of_mass()
        assert info["distance"] == pytest.approx(np.linalg.norm(between), abs=1e-4)
        assert (info["split"] == "test") == (info["distance"] > info["distance_initial"] + 4)
    for atoms in structures[12::13]:
        info = atoms.info
        coulomb = 14.4 * info["chargeA"] * info["chargeB"] / info["distance"]
        interaction = atoms.get_potential_energy() - info["energyA"] - info["energyB"]
        assert interaction == pytest.approx(coulomb, rel=0.15, abs=0.1)
