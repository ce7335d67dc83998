"""BAOAB (Leimkuhler and Matthews, 2013). Without friction it is velocity Verlet."""

from collections.abc import Callable
from math import exp

import torch
from ase import units
from torch import Tensor

Forces = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Positions [replicas, atoms, 3] → energies [replicas], forces [replicas, atoms, 3]."""


class Integrator:
    def __init__(
        self,
        forces: Forces,
        masses: Tensor,  # [atoms] Da
        mobile: Tensor,  # [atoms, 3]
        timestep: float,  # fs
        friction: float,  # 1/ps
        temperature: float,  # K
        seed: int,
    ) -> None:
        self.evaluate, self.timestep = forces, timestep
        self.inertia = masses[:, None] / units.fs**2  # eV fs² / Å²
        self.mobility = mobile / self.inertia
        self.thermal_speed = (units.kB * temperature * self.mobility).sqrt()
        self.memory = exp(-friction * timestep / 1000)
        self.generator = torch.Generator(masses.device).manual_seed(seed)
        # Without a thermostat or a fixed atom the total momentum is conserved, and starts at zero.
        self.keeps_momentum = not friction and bool(mobile.all()) and len(masses) > 1
        self.degrees_of_freedom = int(mobile.sum()) - 3 * self.keeps_momentum

    def thermal_velocities(self, replicas: int) -> Tensor:  # [replicas, atoms, 3] Å/fs
        speed = self.thermal_speed
        return speed * torch.randn(
            replicas, *speed.shape, generator=self.generator, dtype=speed.dtype, device=speed.device
        )

    def without_drift(self, velocities: Tensor) -> Tensor:  # [replicas, atoms, 3]
        drift = (self.inertia * velocities).sum(1, keepdim=True) / self.inertia.sum()
        return (velocities - drift * self.keeps_momentum) * (self.mobility > 0)

    def place(self, positions: Tensor, velocities: Tensor) -> None:
        self.positions, self.velocities, self.sampled_velocities = positions, velocities, velocities
        self.energy, self.forces = self.evaluate(positions)

    def step(self) -> None:
        half = self.timestep / 2
        before = after = self.velocities + half * self.mobility * self.forces
        if self.memory < 1:
            after = self.memory * before + (1 - self.memory**2) ** 0.5 * self.thermal_velocities(len(before))
        self.positions = self.positions + half * (before + after)
        self.energy, self.forces = self.evaluate(self.positions)
        self.velocities = after + half * self.mobility * self.forces
        # Under the thermostat, velocities in mid-step have the exact distribution; those at its end are too cold.
        self.sampled_velocities = after if self.memory < 1 else self.velocities

    def kinetic_energy(self) -> Tensor:  # [replicas] eV
        return (self.inertia * self.sampled_velocities.square()).sum((1, 2)) / 2

    def temperature(self) -> Tensor:  # [replicas] K
        return 2 * self.kinetic_energy() / (self.degrees_of_freedom * units.kB)
