"""Share a program's work among a GPU's threads, so that few of its sums need atomic additions.

A *strand* is a few threads of one warp: one for each of up to 32 channels. It takes a *run* of consecutive rows, and
keeps its sums in registers for as long as their index stays the same. Only then does it add them to memory. That is
right for any order of the rows, and fast where equal indices lie side by side. An index that is known to be unsorted
gets a *pass* of its own, which takes the rows in the order of that index.
"""

from collections import Counter
from math import ceil
from typing import NamedTuple

from backbones.kernels.program import Place, Program

WARP = 32  # threads
WARPS = 4  # in one instance of a kernel
BUSY_THREADS = 48_000  # about what a large GPU holds of a kernel with many registers; runs leave at least so many
LONGEST_RUN = 32
LEAST_SORTED_SUMS = 8  # for each row; fewer atomic additions cost less than a second reading of the inputs
MOST_KEPT_SUMS = 64  # in registers, of which a thread has 255


class Tiling(NamedTuple):
    """How the threads of a kernel lie over rows and channels."""

    lanes: int  # threads in a strand, a power of two
    strands: int  # in one instance
    channel_tiles: int  # instances side by side, for one row's channels

    @classmethod
    def of(cls, channels: int) -> "Tiling":
        """A strand never leaves its warp, so a sum over its channels needs no shared memory and no barrier."""
        lanes = min(2 ** (channels - 1).bit_length(), WARP)
        return cls(lanes, WARP * WARPS // lanes, ceil(channels / lanes))

    def run_length(self, rows: int) -> int:
        """As long as it can be while the GPU stays busy."""
        threads_for_one_row_each = rows * self.lanes * self.channel_tiles
        return min(max(threads_for_one_row_each // BUSY_THREADS, 1), LONGEST_RUN)

    def grid(self, rows: int, run_length: int) -> tuple[int, int]:
        """The instances along the rows, and along the channels."""
        return ceil(rows / (run_length * self.strands)), self.channel_tiles


class Pass(NamedTuple):
    """One launch, which makes some of a program's stores."""

    program: Program
    sorted_by: int | None  # the index in whose order it takes the rows; None for their own order
    kept: frozenset[int]  # the indices, and perhaps the shared row, whose sums wait in registers


def plan_passes(program: Program, unsorted: int | None) -> list[Pass]:
    """One pass, unless the `unsorted` index takes many sums. Then each index that takes many has its own."""
    sums = Counter(place.at for place in program.stores if place.at is not None)
    heavy = [at for at, count in sums.items() if count >= LEAST_SORTED_SUMS]
    if unsorted not in heavy:
        return [_pass(program, None, unsorted)]
    passes = []
    for at in heavy:
        part = program.restricted_to([place for place in program.stores if place.at == at])
        passes.append(_pass(part, at if at == unsorted else None, unsorted))
    others = [place for place in program.stores if place.at not in heavy]
    if others:
        passes.append(_pass(program.restricted_to(others), None, unsorted))
    return passes


def _pass(program: Program, sorted_by: int | None, unsorted: int | None) -> Pass:
    out_of_order = unsorted if sorted_by is None else None
    in_runs = [place.at for place in program.stores if place.at is not None and place.at != out_of_order]
    return Pass(program, sorted_by, frozenset(in_runs if len(in_runs) <= MOST_KEPT_SUMS else ()))


def accumulated_slots(program: Program, tiling: Tiling) -> set[int]:
    """The outputs that must start at zero: several strands add to them, or the program leaves gaps in them."""
    slots = set()
    for slot, operand in program.outputs.items():
        written = {place for place in program.stores if place.slot == slot}
        own_row = {Place(slot, None, component) for component in range(operand.components)}
        summed_across_tiles = not operand.channelwise and tiling.channel_tiles > 1
        if summed_across_tiles or written != own_row:
            slots.add(slot)
    return slots
