"""Write a program as C, with channels in the lanes of a vector."""

from importlib.resources import files
from itertools import zip_longest

from backbones.kernels.program import SHARED_ROW, Operand, Place, Program, row_length


def generate_c(program: Program, channels: int, single: bool, vector_bytes: int) -> str:
    """Source of `int run(const Call *)`, whose operands are the program's inputs, then its outputs, by slot."""
    width = min(vector_bytes // (4 if single else 8), 2 ** (channels.bit_length() - 1))
    names = [f"in{slot}" for slot in sorted(program.inputs)] + [f"out{slot}" for slot in sorted(program.outputs)]
    operands = [operand for table in (program.inputs, program.outputs) for _, operand in sorted(table.items())]
    lengths = [row_length(operand, channels) for operand in operands]
    writer = _RowWriter(program, channels, overlapping=channels % width != 0)

    reached_by = [0] * len(names)
    pointers = []
    for (name, at), pointer in writer.pointers.items():
        k = names.index(name)
        row, bit = ("row", 1) if at is None else ("0", 2) if at == SHARED_ROW else (f"index[{at}][row]", 4 << at)
        reached_by[k] |= bit
        pointers.append(f"real *{pointer} = data[{k}] + {row} * {lengths[k]};")

    return "\n".join(
        [
            f"typedef {'float' if single else 'double'} real;",
            f"#define SINGLE {int(single)}",
            f"#define CHANNELS {channels}",
            f"#define WIDTH {width}",
            f"#define EVEN_LANES {', '.join(map(str, range(0, 2 * width, 2)))}",
            f"#define ODD_LANES {', '.join(map(str, range(1, 2 * width, 2)))}",
            f"#define INPUTS {len(program.inputs)}",
            f"#define OUTPUTS {len(program.outputs)}",
            f"#define INDICES {(max(reached_by) >> 2).bit_length()}",
            f"static const long ROW_LENGTH[] = {{{', '.join(map(str, lengths))}}};",
            f"static const int REACHED_BY[] = {{{', '.join(map(str, reached_by))}}};",
            files("backbones.kernels").joinpath("runtime.h").read_text(encoding="utf-8"),
            "static void run_rows(Span rows, real *const *data, const int64_t *const *index) {",
            "for (int64_t row = rows.begin; row < rows.end; row++) {",
            *pointers,
            *(f"vec total{n} = {{0}};" for n in range(len(writer.sums))),
            '_Pragma("GCC unroll 1") for (int next = 0; next < CHANNELS; next += WIDTH) {',
            "const int c = next + WIDTH > CHANNELS ? CHANNELS - WIDTH : next;",
            "const vec fresh = fresh_lanes(next - c);",
            *writer.per_channel,
            "}",
            *_sum_lanes(writer.sums, width),
            "}}",
        ]
    )


def _sum_lanes(assignments: list[str], width: int) -> list[str]:
    """Sum the lanes of `width` totals at a time."""
    lines = []
    for start in range(0, len(assignments), width):
        group = assignments[start : start + width]
        level = [f"total{start + n}" for n in range(len(group))]
        for _ in range(width.bit_length() - 1):
            level = [f"fold({a}, {b})" for a, b in zip_longest(level[::2], level[1::2], fillvalue="SPLAT(0)")]
        lines += [f"vec sums{start} = {level[0]};", *(f"{target} sums{start}[{n}];" for n, target in enumerate(group))]
    return lines


class _RowWriter:
    """The statements for one row. Loads come as late and stores as early as they can, to spare registers."""

    def __init__(self, program: Program, channels: int, overlapping: bool) -> None:
        self.program, self.channels, self.overlapping = program, channels, overlapping
        self.pointers: dict[tuple[str, int | None], str] = {}
        self.per_channel: list[str] = []
        self.sums: list[str] = []  # where the sum over channels of each total goes
        self.loaded: set[int] = set()
        self.scattered = {place.slot for place in program.stores if place.at is not None}

        stores = program.stores_by_node()
        for number, (node, live) in enumerate(zip(program.nodes, program.live(), strict=True)):
            if live and node.operation != "load":
                self.per_channel.append(f"vec v{number} = {self.expression(number)};")
            for place in stores.get(number, ()):
                self.store(place, self.value(number))
        for slot, operand in program.outputs.items():
            for place in (Place(slot, None, component) for component in range(operand.components)):
                if slot not in self.scattered and place not in program.stores:
                    self.store(place, "SPLAT(0)")

    def address(self, side: str, place: Place, operand: Operand) -> str:
        pointer = self.pointers.setdefault((f"{side}{place.slot}", place.at), f"p{len(self.pointers)}")
        if operand.channelwise:
            return f"AT({pointer} + c + {place.component * self.channels})"
        return f"{pointer}[{place.component}]"

    def value(self, number: int) -> str:
        node = self.program.nodes[number]
        if node.operation == "load" and number not in self.loaded:
            self.loaded.add(number)
            operand = self.program.inputs[node.constant.slot]
            address = self.address("in", node.constant, operand)
            self.per_channel.append(f"vec v{number} = {address if operand.channelwise else f'SPLAT({address})'};")
        return f"v{number}"

    def expression(self, number: int) -> str:
        node = self.program.nodes[number]
        values = [self.value(argument) for argument in node.arguments]
        if node.constant is not None:
            values.append(f"(real){node.constant!r}")
        operator = {"add": " + ", "shift": " + ", "multiply": " * ", "scale": " * "}.get(node.operation)
        return operator.join(values) if operator else f"vec_{node.operation}({values[0]})"

    def store(self, place: Place, value: str) -> None:
        operand = self.program.outputs[place.slot]
        address = self.address("out", place, operand)
        assign = "+=" if place.slot in self.scattered else "="
        if self.overlapping and (assign == "+=" or not operand.channelwise):
            value += " * fresh"
        if operand.channelwise:
            self.per_channel.append(f"{address} {assign} {value};")
        else:
            self.per_channel.append(f"total{len(self.sums)} += {value};")
            self.sums.append(f"{address} {assign}")
