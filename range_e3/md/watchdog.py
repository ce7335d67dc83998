"""Notice that a run has blown up, and remember how it got there."""

from collections import deque
from typing import NamedTuple

import torch
from ase import units
from torch import Tensor

from range_e3.md.integrator import Integrator

KEPT_FRAMES = 20
LONGEST_STEP = 0.5  # Å; a hydrogen at 300 K moves 0.03 Å in 1 fs
HEAT_FACTOR = 10  # times the target, the first temperature or 300 K, whichever is highest
HEAT_ALLOWANCE = 50  # k_B T more, for the fluctuations of a few atoms


class BlownUp(RuntimeError):
    pass


class Frame(NamedTuple):
    step: int
    positions: Tensor  # [replicas, atoms, 3]
    velocities: Tensor  # [replicas, atoms, 3]
    energy: Tensor  # [replicas]


class Watchdog:
    def __init__(self, integrator: Integrator, temperature: float) -> None:
        self.integrator, self.frames = integrator, deque[Frame](maxlen=KEPT_FRAMES)
        self.most_kinetic = units.kB * temperature * (HEAT_FACTOR * integrator.degrees_of_freedom / 2 + HEAT_ALLOWANCE)

    def check(self, step: int) -> tuple[int, str] | None:
        """The first replica that has blown up, and why. The step ahead is judged now, before it is searched."""
        state = self.integrator
        self.frames.append(Frame(step, state.positions, state.velocities, state.energy))
        ahead = state.timestep * (state.velocities + state.timestep / 2 * state.mobility * state.forces).norm(dim=2)
        healthy = (
            (ahead.amax(1) < LONGEST_STEP) & (state.kinetic_energy() < self.most_kinetic) & state.energy.isfinite()
        )
        if healthy.all():
            return None
        replica = int(torch.nonzero(~healthy)[0])
        if not (state.energy[replica] + state.forces[replica].sum()).isfinite():
            return replica, "its energy or a force is not finite"
        if (distance := ahead[replica].max()) >= LONGEST_STEP:
            return replica, f"atom {int(ahead[replica].argmax())} would move {distance:.3g} Å in one step"
        return replica, f"its temperature has reached {state.temperature()[replica]:,.0f} K"
