"""What a model costs in time and memory."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from data_lmdb import Batch
from range_e3.model.force_field import ForceField

WARM_UP = 2  # turns that do not count


class Cost(NamedTuple):
    """The median time of a step, and the peak of its tensors."""

    seconds: float
    bytes: int


def model_step(model: ForceField, batch: Batch) -> Callable[[], None]:
    """Energy and forces, and in training mode the gradient of a loss on them. The neighbour search is left out."""
    batch = model.ready(batch).to(model.device)

    def step() -> None:
        energy, forces, _ = model(batch)
        if model.training:
            torch.autograd.grad(energy.sum() + forces.square().sum(), list(model.parameters()), allow_unused=True)
        if model.device.type == "cuda":
            torch.cuda.synchronize(model.device)

    return step


def measure_costs(steps: Sequence[Callable[[], None]], device: torch.device, turns: int = 9) -> list[Cost]:
    """The median time of each, taking turns so that a drifting machine treats all alike."""
    seconds: list[list[float]] = [[] for _ in steps]
    for _ in range(WARM_UP + turns):
        for step, times in zip(steps, seconds, strict=True):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return [
        Cost(statistics.median(times[WARM_UP:]), peak_bytes(step, device))
        for step, times in zip(steps, seconds, strict=True)
    ]


def peak_bytes(step: Callable[[], None], device: torch.device) -> int:
    """The most that the tensors made by `step` take at once. Unlike resident memory, it repeats exactly."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))
