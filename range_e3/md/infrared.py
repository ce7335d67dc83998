"""The infrared spectrum, from the current J = dP/dt = Σ_i Z*_i v_i that flows as the atoms move.

A structure absorbs with the cross-section S(ν) / (12 ε0 c k_B T), where S is the power spectrum of J. Over one band
this adds up to the intensity that a harmonic calculation gives. The nuclei are classical.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import units
from scipy.signal import find_peaks, welch
from torch import Tensor

from data_lmdb import Batch
from range_e3.model.force_field import ForceField
from range_e3.report.plots import new_figure
from range_e3.report.tables import write_csv

LONGEST_INTERVAL = 3.0  # fs between samples, which resolves 5,500 / cm
WINDOW = 1000.0  # fs; the spectra of windows this long are averaged, with a point every 33 / cm
FEWEST_SAMPLES = 16
LEAST_PROMINENCE = 0.05  # of a band, as a share of the highest
LIGHT_SPEED = units._c * 1e-13  # cm / fs
# N_A e² / (12 ε0 c² · 1 Da), in km/mol: the intensity of a charge of 1 e with a mass of 1 Da.
UNIT_INTENSITY = 1e-3 * units._Nav * units._e**2 / (12 * units._eps0 * units._c**2 * units._amu)


class Spectrum(NamedTuple):
    """Of one whole structure."""

    wavenumbers: np.ndarray  # [points] 1 / cm
    intensity: np.ndarray  # [points] km/mol for each 1 / cm

    def bands(self) -> list[float]:
        """The wavenumbers of the peaks that fall to half their height on both sides. Others may be noise."""
        least_prominence = np.maximum(LEAST_PROMINENCE * self.intensity.max(), self.intensity / 2)
        peaks, _ = find_peaks(self.intensity, prominence=least_prominence)
        return self.wavenumbers[peaks].round().tolist()

    def absorption(self, volume: float) -> np.ndarray:  # Å³ → [points] 1 / cm
        """The absorption coefficient α times the refractive index n, of bulk whose cell has this `volume`."""
        cross_section = self.intensity * 1e5 / units._Nav  # cm²
        return cross_section / (volume * 1e-24)


def steps_between_samples(timestep: float) -> int:  # fs
    """Of the current."""
    return max(1, int(LONGEST_INTERVAL / timestep))


def current(model: ForceField, batch: Batch, velocities: Tensor) -> Tensor:  # [replicas, atoms, 3] → [replicas, 3]
    """J in e Å / fs, for the replicas of `batch` with these `velocities` in Å / fs."""
    born_charges = model.predict(batch, electric=["born_charges"])["born_charges"]
    return (born_charges.view(*velocities.shape, 3) @ velocities[..., None]).sum(1)[..., 0]


def spectrum_of(
    currents: np.ndarray,  # [samples, replicas, 3] e Å / fs
    timestep: float,  # fs, of the integrator
    temperature: float,  # K
) -> Spectrum:
    """The mean over the replicas, by Welch's method."""
    interval = timestep * steps_between_samples(timestep)
    window = min(len(currents), round(WINDOW / interval))
    frequencies, power = welch(currents, fs=1 / interval, nperseg=window, axis=0)  # 1 / fs, and e² Å² / fs
    squared_speed = units.kB * temperature * units.fs**2  # k_B T / 1 Da, in Å² / fs²
    intensity = UNIT_INTENSITY * LIGHT_SPEED * power.sum(2).mean(1) / squared_speed

    # Verlet's steps speed an oscillator up: its own frequency is sin(π ν Δt) / (π Δt).
    phases = np.pi * frequencies * timestep
    resolved = phases < 1  # towards π / 2 the steps are unstable
    wavenumbers = np.sin(phases) / (np.pi * timestep * LIGHT_SPEED)
    return Spectrum(wavenumbers[resolved], intensity[resolved] / np.cos(phases[resolved]))


def write_spectrum(spectrum: Spectrum, volume: float | None, table: Path, plot: Path) -> None:
    """With the absorption too, if the structure is bulk and its cell has this `volume` (Å³)."""
    columns = {"wavenumber_per_cm": spectrum.wavenumbers, "intensity_km_per_mol_cm": spectrum.intensity}
    shown, label = spectrum.intensity, "intensity (km/mol per cm⁻¹)"
    if volume is not None:
        columns["absorption_per_cm"] = spectrum.absorption(volume)
        shown, label = columns["absorption_per_cm"], "absorption α n (cm⁻¹)"
    write_csv(table, list(columns), np.column_stack(list(columns.values())))

    figure, (panel,) = new_figure(1, width=6.0)
    panel.plot(spectrum.wavenumbers, shown)
    panel.set(xlabel="wavenumber (cm⁻¹)", ylabel=label, xlim=(0, min(4500, spectrum.wavenumbers[-1])), ylim=(0, None))
    figure.savefig(plot)
