"""The processes of one run under `torchrun`, or this process alone, and the device of each."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from data_lmdb import InputError

T = TypeVar("T")


class Ranks(NamedTuple):
    """This process is `rank` of `size`. Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes and reports."""
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, tensor: Tensor) -> Tensor:
        """Over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def from_leader(self, tensor: Tensor) -> Tensor:
        """The leader's values, in place."""
        if self.size > 1:
            dist.broadcast(tensor, src=0)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in their order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_leader(self, action: Callable[[], T]) -> T:
        """Run it once. Every rank gets its result, or its error."""
        outcome: T | Exception | None = None
        if self.leads:
            try:
                outcome = action()
            except (InputError, OSError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome  # type: ignore[return-value]


ALONE = Ranks()


def is_first_rank() -> bool:
    """Also before the ranks have joined, and after."""
    return os.environ.get("RANK", "0") == "0"


def usable_device(name: str) -> torch.device:
    """The torch device of that name, or an `InputError`."""
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:  # torch's word for it depends on how it was built
        raise InputError(f"The device {name!r} cannot be used ({str(error).splitlines()[0]}). Try cpu.") from None


@contextmanager
def join_ranks(device_name: str) -> Iterator[tuple[Ranks, torch.device]]:
    """Over NCCL with one GPU for each rank of a node, or over gloo."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ALONE, usable_device(device_name)
        return
    device = usable_device(f"cuda:{os.environ['LOCAL_RANK']}" if device_name == "cuda" else device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size()), device
    finally:
        # After an error of this rank alone, NCCL would wait here for the others. torchrun ends them once we exit.
        if device.type != "cuda" or sys.exception() is None:
            dist.destroy_process_group()
