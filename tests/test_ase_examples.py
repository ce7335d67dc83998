"""The examples of docs/md.md, on models whose results are known."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ase import units
from ase.build import bulk

import range_e3
from data_lmdb.species import new_atoms
from range_e3.physics.priors import Molecule, Priors

PAGE = (Path(__file__).parents[1] / "docs" / "md.md").read_text(encoding="utf-8")
RELAXATION, VIBRATIONS, NPT = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def example(code, model, atoms):
        range_e3.save(model, "model.safetensors")
        exec(code, names := {"range_e3": range_e3, "atoms": atoms, "path": "model.safetensors"})
        return names

    return example


def test_a_spring_relaxes_to_its_length_and_vibrates_at_its_frequency(build, example):
    model = build([1001], backbone="schnet")
    spring = Molecule(numbers=[1001] * 2, masses=[12, 16], bonds=[[0, 1, 1.2, 50.0]], angles=[])
    priors = Priors(molecules=[spring], diameters=[[1.0]], thermal_energy=0.0)
    model.calibration = replace(model.calibration, energy_scale=0.0, priors=priors)
    atoms = new_atoms(np.array([1001, 1001]), positions=[[0, 0, 0], [0.3, 0.5, 1.4]], masses=[12, 16])
    example(RELAXATION, model, atoms)
    assert atoms.get_distance(0, 1) == pytest.approx(1.2, abs=1e-5)
    angular = (2 * 50.0 * 1.602177e-19 / 1e-20 / (12 * 16 / 28 * 1.660539e-27)) ** 0.5
    expected = angular / (2 * np.pi * 2.997925e10)
    assert example(VIBRATIONS, model, atoms)["wavenumbers"][-1] == pytest.approx(expected, rel=1e-4)


def test_npt_expands_a_repulsive_crystal_and_conserves_its_extended_energy(build, example):
    model, atoms = build(dtype="float32", backbone="schnet", zbl=True), bulk("C", "diamond", a=3.4, cubic=True)
    model.calibration = replace(model.calibration, energy_scale=1e-3)
    np.random.seed(0)
    dynamics, volume = example(NPT.replace("dynamics.run(100)", ""), model, atoms)["dynamics"], atoms.get_volume()
    before, pressure = dynamics.get_conserved_energy(), -atoms.get_stress(include_ideal_gas=True)[:3].mean()
    dynamics.run(100)
    work = pressure * (atoms.get_volume() - volume)
    assert pressure > 1000 * units.bar and atoms.get_volume() > 1.001 * volume
    assert abs(dynamics.get_conserved_energy() - before) < 0.05 * work
