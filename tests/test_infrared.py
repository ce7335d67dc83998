"""The infrared spectrum of `md`, against a harmonic oscillator."""

import json
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import molecule

import range_e3
from range_e3.md.infrared import LIGHT_SPEED, current, spectrum_of, steps_between_samples
from range_e3.md.integrator import Integrator
from range_e3.testing.structures import STRUCTURES, displaced
from range_e3.testing.subject import batch_of


@pytest.mark.parametrize("timestep", [0.5, 2.0])
def test_an_oscillator_has_its_wavenumber_and_intensity_whatever_the_timestep(timestep):
    charge, mass, wavenumber, kelvin = 0.6, 2.0, 2500.0, 300.0
    spring = mass / units.fs**2 * (2 * np.pi * wavenumber * LIGHT_SPEED) ** 2
    mobile = torch.tensor([[True, False, False]])
    state = Integrator(lambda x: (x.sum((1, 2)), -spring * x), torch.tensor([mass]), mobile, timestep, 3, kelvin, 0)
    velocities = state.thermal_velocities(replicas=400).double()
    state.place(torch.zeros_like(velocities), velocities)
    currents = []
    for step in range(round(4000 / timestep)):
        state.step()
        if step % steps_between_samples(timestep) == 0:
            currents.append(charge * state.sampled_velocities[:, 0].numpy())

    spectrum = spectrum_of(np.array(currents[len(currents) // 2 :]), timestep, kelvin)
    assert spectrum.bands() == pytest.approx([wavenumber], abs=17)
    # Gaussian's and ASE's factor: 1 (D / Å)² / Da is 42.2561 km/mol.
    expected = 42.2561 * (charge / units.Debye) ** 2 / mass
    assert np.trapezoid(spectrum.intensity, spectrum.wavenumbers) == pytest.approx(expected, rel=0.1)
    assert spectrum.absorption(volume=30) == pytest.approx(spectrum.intensity / (units._Nav * 30e-29))


def test_the_current_is_the_rate_at_which_the_dipole_changes(build):
    model, atoms = build(backbone="schnet", electrostatics=True), STRUCTURES["linked"]
    velocities = np.random.default_rng(0).normal(size=(2, len(atoms), 3))
    after, before = (
        model.predict(batch_of(*(displaced(atoms, time * own) for own in velocities)))["dipole"]
        for time in (1e-6, -1e-6)
    )
    found = current(model, batch_of(atoms, atoms), torch.tensor(velocities))
    np.testing.assert_allclose(found, (after - before) / 2e-6, atol=1e-7)


@pytest.fixture
def md(build, run, tmp_path):
    def md(out, *flags, atoms=None, electrostatics=True):
        faint = {"permittivity": 100} if electrostatics else {}
        model = build(dtype="float32", backbone="schnet", electrostatics=electrostatics, **faint)
        model.calibration = replace(model.calibration, energy_scale=1e-3)  # so weak that its atoms stay cool
        range_e3.save(model, tmp_path / "model.safetensors")
        ase.io.write(tmp_path / "start.xyz", atoms or molecule("CH3OH"))
        return run("md", tmp_path / "model.safetensors", tmp_path / "start.xyz", "--out", tmp_path / out, *flags)

    return md


def test_a_run_that_is_extended_has_the_spectrum_of_one_that_is_not(md, tmp_path):
    flags = ["--infrared", "true", "--replicas", 2]
    status, printed, _ = md("whole", *flags, "--steps", 50)
    assert status == 0 and "infrared bands" in printed and (tmp_path / "whole/infrared.png").stat().st_size
    assert "too short" in md("parts", *flags, "--steps", 20)[2]
    assert "infrared was True, not False" in md("parts", "--replicas", 2, "--steps", 50)[2]
    assert md("parts", *flags, "--steps", 50)[0] == 0
    for name in ("current.csv", "infrared.csv"):
        assert (tmp_path / "parts" / name).read_text() == (tmp_path / "whole" / name).read_text()
    assert "infrared_bands" in json.loads((tmp_path / "parts/summary.json").read_text())


def test_bulk_gets_its_absorption_and_a_model_without_charges_is_refused(md, tmp_path):
    crystal = Atoms("CO", [[0, 0, 0], [1.2, 0, 0]], cell=[3.5] * 3, pbc=True)
    assert md("bulk", "--infrared", "true", "--steps", 48, atoms=crystal)[0] == 0
    assert (tmp_path / "bulk/infrared.csv").read_text().splitlines()[0].endswith("absorption_per_cm")
    status, _, error = md("none", "--infrared", "true", electrostatics=False)
    assert status and "--model.electrostatics true" in error and not (tmp_path / "none").exists()
