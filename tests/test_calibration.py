import numpy as np
import pytest

from data_lmdb import InputError, Structure
from range_e3.training.data import survey as fitting


def calibrate(data, cutoff, **options):
    return fitting.calibrate(fitting.Survey(data, cutoff), **options)


def chain(numbers, energy, **labels):
    return Structure(numbers=numbers, positions=np.arange(len(numbers))[:, None] * [1.0, 0, 0], energy=energy, **labels)


def test_reference_energies_keep_their_digits_over_many_structures():
    generator, truth = np.random.default_rng(0), {1: -13.6001, 8: -2041.0002, 79: -518000.0003}
    compositions = [generator.choice(list(truth), size=generator.integers(2, 9)) for _ in range(5000)]
    data = [chain(numbers, sum(truth[z] for z in numbers)) for numbers in compositions]
    calibration = calibrate([*data, chain([1, 1], None)], 3.0)
    assert calibration.elements == [1, 8, 79] and calibration.atom_range == (2, 8)
    assert calibration.reference_energies == pytest.approx(list(truth.values()), abs=1e-7, rel=0)


def test_one_composition_gets_the_minimum_norm_fit():
    calibration = calibrate([chain([8, 1, 1], -499.0), chain([8, 1, 1], -501.0)], 1.5)
    assert calibration.reference_energies == pytest.approx([-200, -100])
    assert calibration.energy_scale == pytest.approx(1 / 3)  # without forces, the spread per atom
    assert calibration.mean_neighbours == pytest.approx(4 / 3)


def test_the_scale_is_the_rms_of_the_forces_that_are_present():
    data = [chain([1, 1], 0.0, forces=np.full((2, 3), -0.25)), chain([1, 1], 0.0)]
    assert calibrate(data, 3.0).energy_scale == 0.25


def test_forces_that_are_only_noise_do_not_set_the_scale():
    data = [chain([29, 29], energy, forces=np.full((2, 3), 1e-6)) for energy in (-7.0, -7.4)]
    assert calibrate(data, 3.0).energy_scale == pytest.approx(0.1)


def test_charge_and_spin_take_only_what_composition_cannot_explain():
    def energy(size, charge, spin):
        return -100.0 * size + 7 * charge + 2 * charge**2 + 0.5 * (spin - 1)

    states = [(size, charge, spin) for size in (2, 3) for charge in (-1, 0, 1) for spin in (1, 3)]
    data = [chain([6] * size, energy(size, charge, spin), charge=charge, spin=spin) for size, charge, spin in states]
    assert calibrate(data, 3.0).state_energies == pytest.approx([7, 2, 0.5])
    assert calibrate(data, 3.0, charge_input=False, spin_input=False).state_energies == [0, 0, 0]

    protonated = calibrate([chain([6, 1], -110.0), chain([6, 1, 1], -120.0, charge=1)], 3.0)
    assert protonated.state_energies == [0, 0, 0] and protonated.reference_energies == pytest.approx([-10, -100])


def test_given_isolated_energies_are_kept_and_must_be_complete():
    data = [chain([8, 1, 1], -2077.2)]
    calibration = calibrate(data, 3.0, isolated_energies={1: -13.6, 8: -2040.0, 6: -1000.0})
    assert calibration.reference_energies == [-13.6, -2040.0]
    assert calibration.binding_energies == pytest.approx([-4, -2])
    with pytest.raises(InputError, match=r"not for atomic numbers \[8\]"):
        calibrate(data, 3.0, isolated_energies={1: -13.6})
