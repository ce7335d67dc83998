"""The processes of one run under `torchrun`, or this process alone."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from data_lmdb import InputError
from range_e3.model.model_file import usable_device

T = TypeVar("T")


class Ranks(NamedTuple):
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def from_leader(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, src=0)
        return tensor

    def gather(self, value: T) -> list[T]:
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
