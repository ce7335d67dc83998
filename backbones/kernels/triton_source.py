"""Write a program as a Triton kernel. One instance takes a tile of rows and channels."""

from backbones.kernels.program import SHARED_ROW, Operand, Place, Program, row_length

_FUNCTIONS = {
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "exp": "tl.exp({0})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "rsqrt": "1 / tl.sqrt({0})",
    "reciprocal": "1 / {0}",
    "relu": "tl.where({0} < 0, zero, {0})",
    "step": "tl.where({0} > 0, zero + 1, zero)",
}
TILE = 128  # rows × channels: one value for each thread of four warps, since a program holds many values at once


def tile_shape(channels: int) -> tuple[int, int]:
    lanes = min(1 << (channels - 1).bit_length(), TILE)
    return TILE // lanes, lanes


def accumulated_slots(program: Program, channels: int) -> set[int]:
    """The outputs that must start at zero: several instances add to them, or the program leaves gaps in them."""
    return {
        slot
        for slot, operand in program.outputs.items()
        if (not operand.channelwise and channels > TILE)
        or {place for place in program.stores if place.slot == slot}
        != {Place(slot, None, component) for component in range(operand.components)}
    }


def generate_triton(program: Program, channels: int, single: bool) -> str:
    """Source of `kernel(rows, inputs by slot, outputs by slot, the indices that it uses)`."""
    tile_rows, lanes = tile_shape(channels)
    real, accumulated = "tl.float32" if single else "tl.float64", accumulated_slots(program, channels)
    arguments = [f"in{slot}" for slot in sorted(program.inputs)] + [f"out{slot}" for slot in sorted(program.outputs)]
    # Past the last row or channel, a tile reads the last one again and writes nothing.
    lines = [
        f"row = tl.program_id(0).to(tl.int64) * {tile_rows} + tl.arange(0, {tile_rows})[:, None]",
        f"channel = tl.program_id(1) * {lanes} + tl.arange(0, {lanes})[None, :]",
        "row_mask = row < rows",
        f"mask = row_mask & (channel < {channels})",
        "row = tl.minimum(row, rows - 1)",
        f"channel = tl.minimum(channel, {channels - 1})",
        f"zero = tl.zeros((1, 1), {real})",
        *(f"row{at} = tl.load(index{at} + row)" for at in program.used_indices()),
    ]
    loaded: set[int] = set()

    def address(side: str, place: Place, operand: Operand) -> str:
        row = "row" if place.at is None else "row * 0" if place.at == SHARED_ROW else f"row{place.at}"
        offset = f"{place.component * channels} + channel" if operand.channelwise else place.component
        return f"{side}{place.slot} + {row} * {row_length(operand, channels)} + {offset}"

    def value(number: int) -> str:
        node = program.nodes[number]
        if node.operation == "load" and number not in loaded:
            loaded.add(number)
            lines.append(f"v{number} = tl.load({address('in', node.constant, program.inputs[node.constant.slot])})")
        return f"v{number}"

    stores = program.stores_by_node()
    for number, (node, live) in enumerate(zip(program.nodes, program.live(), strict=True)):
        if live and node.operation != "load":
            terms = [value(argument) for argument in node.arguments]
            if node.constant is not None:  # typed, or it would be rounded to float32
                terms.append(f"tl.full((1, 1), {node.constant!r}, {real})")
            operator = {"add": " + ", "shift": " + ", "multiply": " * ", "scale": " * "}.get(node.operation)
            lines.append(
                f"v{number} = {operator.join(terms) if operator else _FUNCTIONS[node.operation].format(*terms)}"
            )
        for place in stores.get(number, ()):
            operand, stored = program.outputs[place.slot], value(number)
            if not operand.channelwise:
                stored = f"tl.sum(tl.where(mask, {stored}, zero), 1)[:, None]"
            call = f"({address('out', place, operand)}, {stored}, {'mask' if operand.channelwise else 'row_mask'}"
            lines.append(f'tl.atomic_add{call}, sem="relaxed")' if place.slot in accumulated else f"tl.store{call})")

    signature = ", ".join(["rows", *arguments, *(f"index{at}" for at in program.used_indices())])
    head = ["import triton", "import triton.language as tl", "", '@triton.jit(do_not_specialize=["rows"])']
    return "\n".join([*head, f"def kernel({signature}):", *(f"    {line}" for line in lines), ""])
