"""Write a program as a Triton kernel. One instance takes a tile of rows and channels."""

from backbones.kernels.backends.emitter import Emitter
from backbones.kernels.operations import Operation
from backbones.kernels.program import SHARED_ROW, Operand, Place, Program

WARPS = 4
TILE = 32 * WARPS  # rows × channels: one value for each thread, since a program holds many values at once


def tile_shape(channels: int) -> tuple[int, int]:
    """Its rows and its channels, both powers of two."""
    lanes = min(2 ** (channels - 1).bit_length(), TILE)
    return TILE // lanes, lanes


def accumulated_slots(program: Program, channels: int) -> set[int]:
    """The outputs that must start at zero: several instances add to them, or the program leaves gaps in them."""
    slots = set()
    for slot, operand in program.outputs.items():
        written = {place for place in program.stores if place.slot == slot}
        own_row = {Place(slot, None, component) for component in range(operand.components)}
        summed_across_tiles = not operand.channelwise and channels > TILE
        if summed_across_tiles or written != own_row:
            slots.add(slot)
    return slots


class TritonEmitter(Emitter):
    """Every value is a tile [rows, channels], or broadcasts to one. `single` is for float32."""

    def __init__(self, program: Program, channels: int, single: bool) -> None:
        super().__init__(program, channels)
        self.real = "tl.float32" if single else "tl.float64"
        self.accumulated = accumulated_slots(program, channels)

    def source(self) -> str:
        """Defines `kernel(rows, inputs by slot, outputs by slot, the indices that it uses)`."""
        tile_rows, lanes = tile_shape(self.channels)
        indices = self.program.used_indices()
        # Past the last row or channel, a tile reads the last one again and writes nothing.
        body = [
            f"row = tl.program_id(0).to(tl.int64) * {tile_rows} + tl.arange(0, {tile_rows})[:, None]",
            f"channel = tl.program_id(1) * {lanes} + tl.arange(0, {lanes})[None, :]",
            "row_mask = row < rows",
            f"mask = row_mask & (channel < {self.channels})",
            "row = tl.minimum(row, rows - 1)",
            f"channel = tl.minimum(channel, {self.channels - 1})",
            f"zero = tl.zeros((1, 1), {self.real})",
            *(f"row{at} = tl.load(index{at} + row)" for at in indices),
            *self.statements(),
        ]
        parameters = ["rows", *self.program.operands(), *(f"index{at}" for at in indices)]
        lines = [
            "import triton",
            "import triton.language as tl",
            "",
            '@triton.jit(do_not_specialize=["rows"])',
            f"def kernel({', '.join(parameters)}):",
            *(f"    {line}" for line in body),
        ]
        return "\n".join(lines) + "\n"

    def spelling(self, operation: Operation) -> str:
        return operation.value.triton

    def number(self, value: float) -> str:
        return f"tl.full((1, 1), {value!r}, {self.real})"  # a bare number would be rounded to float32

    def load(self, variable: str, operand: Operand, place: Place) -> str:
        return f"tl.load({self._address(variable, operand, place)})"

    def define(self, name: str, expression: str) -> str:
        return f"{name} = {expression}"

    def store(self, variable: str, operand: Operand, place: Place, value: str) -> str:
        address, mask = self._address(variable, operand, place), "mask"
        if not operand.channelwise:
            value, mask = f"tl.sum(tl.where(mask, {value}, zero), 1)[:, None]", "row_mask"
        if place.slot in self.accumulated:
            return f'tl.atomic_add({address}, {value}, {mask}, sem="relaxed")'
        return f"tl.store({address}, {value}, {mask})"

    def _address(self, variable: str, operand: Operand, place: Place) -> str:
        row = {None: "row", SHARED_ROW: "row * 0"}.get(place.at, f"row{place.at}")
        offset = f"{place.component * self.channels} + channel" if operand.channelwise else place.component
        return f"{variable} + {row} * {operand.row_length(self.channels)} + {offset}"
