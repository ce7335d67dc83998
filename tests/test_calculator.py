from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress

import range_e3
from data_lmdb import InputError


def attached(atoms, model):
    atoms.calc = range_e3.Calculator(model)
    return atoms


def test_forces_and_stress_follow_ases_conventions(build):
    atoms = attached(bulk("CO", "rocksalt", a=3.4), build())
    atoms.set_cell(atoms.cell @ [[1, 0.1, 0.05], [0, 0.95, 0.2], [0, 0, 1.1]])
    atoms.rattle(0.1, seed=0)
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-6)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-6), atol=1e-6)
    assert np.abs(atoms.get_stress()).min() > 1e-5


def test_a_molecule_has_stress_only_in_a_box(build):
    atoms = attached(molecule("H2O"), build())
    with pytest.raises(PropertyNotImplementedError):
        atoms.get_stress()
    atoms.center(vacuum=4)
    atoms.get_forces()
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-6), atol=1e-8)


def test_changing_charge_or_spin_on_the_same_atoms_gives_a_new_result(build):
    atoms = attached(molecule("H2O"), build(charge_input=True, spin_input=True))
    results = []
    for state in ({}, {"charge": 1}, {"charge": 1, "spin": 2}, {}):
        atoms.info = state
        results.append(atoms.get_forces()[0, 2])
    assert len(set(results)) == 3 and results[0] == results[3]


def test_a_charge_that_the_model_cannot_see_is_refused(build):
    model = build()
    model.calibration = replace(model.calibration, charge_range=(0, 0))
    atoms = attached(molecule("H2O"), model)
    atoms.get_forces()
    atoms.info["charge"] = -1
    for _ in range(2):
        with pytest.raises(InputError, match="charge -1, but this model has no charge input"):
            atoms.get_forces()


def test_a_state_outside_the_training_range_is_pointed_out(build):
    model = build(spin_input=True)
    model.calibration = replace(model.calibration, spin_range=(1, 3))
    with pytest.warns(UserWarning, match="spin 9, but this model was trained on spin 1 to 3"):
        attached(molecule("H2O", info={"spin": 9}), model).get_forces()


def test_forces_come_in_any_gradient_mode(build):
    model = build()
    calculator = range_e3.Calculator(model)
    with torch.inference_mode():
        inside = calculator.get_forces(molecule("H2O"))
    np.testing.assert_allclose(inside, attached(molecule("H2O"), model).get_forces(), atol=1e-12)


def test_an_unknown_element_is_named(build):
    with pytest.raises(InputError, match="contains S, but this model knows H, C, O only"):
        attached(molecule("SH2"), build()).get_potential_energy()


def test_coincident_atoms_are_refused_rather_than_given_nan(build):
    with pytest.raises(InputError, match="same place"):
        attached(Atoms("H2"), build()).get_forces()


def test_float32_resolves_a_millielectronvolt_on_huge_totals(build):
    model = build(dtype="float32")
    stretched = molecule("H2O")
    stretched.positions[1, 1] += 0.002

    def difference(model):
        return (
            attached(stretched, model).get_potential_energy() - attached(molecule("H2O"), model).get_potential_energy()
        )

    expected = difference(build(dtype="float32").double())
    model.calibration = replace(model.calibration, reference_energies=[-13.6, -1e3, -1e5])
    assert 1e-5 < abs(expected) < 4e-3
    assert difference(model.float()) == pytest.approx(expected, abs=2e-6)


def test_a_calculator_leaves_its_model_and_torch_alone(build, tmp_path):
    random_state, model = torch.get_rng_state(), build().train()
    range_e3.save(model, tmp_path / "model.safetensors")
    calculators = [range_e3.Calculator(model), range_e3.Calculator(tmp_path, dtype="float32")]
    double, single = (calculator.get_forces(molecule("H2O")) for calculator in calculators)
    assert 0 < np.abs(double - single).max() < 1e-5
    assert model.training and all(weight.requires_grad for weight in model.parameters())
    assert torch.get_default_dtype() == torch.float32 and torch.equal(random_state, torch.get_rng_state())


def test_zbl_is_the_screened_coulomb_repulsion(build):
    def repulsion(distance):
        with_zbl, without = (attached(Atoms("CO", [[0, 0, 0], [0, 0, distance]]), build(zbl=z)) for z in (True, False))
        return with_zbl.get_potential_energy() - without.get_potential_energy()

    x = 0.1 / (0.8854 * 0.529177 / (6**0.23 + 8**0.23))
    screening = np.dot([0.1818, 0.5099, 0.2802, 0.02817], np.exp(-x * np.array([3.2, 0.9423, 0.4029, 0.2016])))
    assert repulsion(0.1) == pytest.approx(14.3996 * 48 / 0.1 * screening, rel=5e-4)
    assert repulsion(1.43) == 0  # past the sum of the covalent radii, 0.76 + 0.66 Å
