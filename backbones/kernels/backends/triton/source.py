"""Write one pass of a program as a Triton kernel. `passes` explains strands and runs."""

import re

from backbones.kernels.backends.emitter import Emitter
from backbones.kernels.backends.triton.passes import WARP, WARPS, Pass, Tiling
from backbones.kernels.operations import Operation
from backbones.kernels.program import SHARED_ROW, Operand, Place

THREADS = WARP * WARPS


class TritonEmitter(Emitter):
    """Every value is a vector with one number for each thread, so Triton never moves one between threads.

    The outputs in the `accumulated` slots are added to, and the others written. `single` is for float32.
    """

    def __init__(self, part: Pass, channels: int, single: bool, accumulated: set[int]) -> None:
        super().__init__(part.program, channels)
        self.part, self.single, self.accumulated = part, single, accumulated
        self.tiling = Tiling.of(channels)
        self.real = "tl.float32" if single else "tl.float64"
        self.pointers: dict[tuple[str, int | None], str] = {}  # to this thread's channel, in the row that `at` picks
        self.kept_sums: list[str] = []

    def source(self, title: str) -> str:
        """Defines `kernel(rows, run_length, inputs, outputs, indices, perhaps their order)`. Profiles show `title`."""
        indices = self.program.used_indices()
        statements = "\n".join(self.statements()).splitlines()
        one_row = [*self._find_rows(indices), *self._pointer_definitions(), *statements]
        body = [*self._place_threads(), *(f"{name} = zero" for name in self.kept_sums)]
        if self.part.kept:
            body += ["for step in range(run_length):", *_indented(["place = strand * run_length + step", *one_row])]
        else:
            body += ["place = strand", *one_row]

        parameters = ["rows", "run_length", *self.program.operands(), *(f"index{at}" for at in indices)]
        if self.part.sorted_by is not None:
            parameters.append("order")
        name = re.sub("[^0-9A-Za-z]", "_", title)
        head = ["import triton", "import triton.language as tl", "", f"@triton.jit(repr=lambda _: {name!r})"]
        return "\n".join([*head, f"def kernel({', '.join(parameters)}):", *_indented(body), ""])

    def spelling(self, operation: Operation) -> str:
        return operation.value.triton

    def number(self, value: float) -> str:
        if self.single:
            return repr(value)
        return f"tl.full(({THREADS},), {value!r}, tl.float64)"  # a bare number may be rounded to float32

    def load(self, variable: str, operand: Operand, place: Place) -> str:
        return f"tl.load({self._address(variable, operand, place)})"

    def define(self, name: str, expression: str) -> str:
        return f"{name} = {expression}"

    def store(self, variable: str, operand: Operand, place: Place, value: str) -> str:
        address, mask = self._address(variable, operand, place), "writes"
        if not operand.channelwise and self.tiling.lanes > 1:
            value, mask = self._sum_over_lanes(value), "leads"
        if place.slot not in self.accumulated:
            return f"tl.store({address}, {value}, {mask})"
        if place.at not in self.part.kept:
            return f'tl.atomic_add({address}, {value}, {mask}, sem="relaxed")'
        name, ends = f"sum{len(self.kept_sums)}", f"ends_{_row(place.at)}"
        self.kept_sums.append(name)
        return (
            f"{name} += {value}\n"
            f'tl.atomic_add({address}, {name}, {mask} & {ends}, sem="relaxed")\n'
            f"{name} = tl.where({ends}, zero, {name})"
        )

    def _place_threads(self) -> list[str]:
        """Past the last channel or row, a thread reads the last one again and writes nothing."""
        lanes, strands, _ = self.tiling
        return [
            f"thread = tl.arange(0, {THREADS})",
            f"strand = tl.program_id(0).to(tl.int64) * {strands} + thread // {lanes}",
            f"lane = thread % {lanes}",
            f"channel = tl.program_id(1) * {lanes} + lane",
            f"has_channel = channel < {self.channels}",
            f"channel = tl.minimum(channel, {self.channels - 1})",
            f"zero = tl.zeros(({THREADS},), {self.real})",
        ]

    def _find_rows(self, indices: list[int]) -> list[str]:
        """From the `place` in this pass's order: the row, the rows that the indices pick, and which sums end here."""
        lines = [
            "writes = has_channel & (place < rows)",
            "leads = writes & (lane == 0)",
            f"row = {self._row_at('place')}",
            *(f"{_row(at)} = tl.load(index{at} + row)" for at in indices),
        ]
        if self.part.kept:
            lines += ["is_last = place + 1 >= tl.minimum((strand + 1) * run_length, rows)"]
            lines += [f"next_row = {self._row_at('place + 1')}"]
        for at in sorted(self.part.kept):
            changes = "" if at == SHARED_ROW else f" | (tl.load(index{at} + next_row) != {_row(at)})"
            lines.append(f"ends_{_row(at)} = is_last{changes}")
        return lines

    def _row_at(self, place: str) -> str:
        within = f"tl.minimum({place}, rows - 1)"
        return within if self.part.sorted_by is None else f"tl.load(order + {within})"

    def _address(self, variable: str, operand: Operand, place: Place) -> str:
        pointer = self.pointers.setdefault((variable, place.at), f"p{len(self.pointers)}")
        return f"{pointer} + {place.component * self.channels if operand.channelwise else place.component}"

    def _pointer_definitions(self) -> list[str]:
        operands, lines = self.program.operands(), []
        for (variable, at), pointer in self.pointers.items():
            operand = operands[variable]
            start = "row * 0" if at == SHARED_ROW else f"{_row(at)} * {operand.row_length(self.channels)}"
            lines.append(f"{pointer} = {variable} + {start}{' + channel' if operand.channelwise else ''}")
        return lines

    def _sum_over_lanes(self, value: str) -> str:
        """Each thread gets the sum of its strand."""
        lanes, strands, _ = self.tiling
        if self.channels % lanes:
            value = f"tl.where(has_channel, {value}, zero)"
        sums = f"tl.sum(tl.reshape({value}, ({strands}, {lanes})), 1, keep_dims=True)"
        return f"tl.reshape(tl.broadcast_to({sums}, ({strands}, {lanes})), ({THREADS},))"


def _row(at: int | None) -> str:
    return {None: "row", SHARED_ROW: "shared_row"}.get(at, f"row{at}")


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
