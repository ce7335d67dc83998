"""Write a program as C."""

from collections.abc import Iterable
from itertools import zip_longest

from backbones.kernels.backends.emitter import Emitter
from backbones.kernels.operations import Operation
from backbones.kernels.program import SHARED_ROW, Operand, Place, Program, output_variable

BY_OWN_ROW, BY_ALL_ROWS, BY_INDEX = 1, 2, 4  # the bits of REACHED_BY, as in runtime.h


class CEmitter(Emitter):
    """Takes the channels a vector at a time. `single` is for float32, and `vector_bytes` is the processor's width."""

    def __init__(self, program: Program, channels: int, single: bool, vector_bytes: int) -> None:
        super().__init__(program, channels)
        self.single = single
        lanes = vector_bytes // (4 if single else 8)
        self.width = min(lanes, 2 ** (channels.bit_length() - 1))  # a power of two, and at most all channels
        self.scattered = {place.slot for place in program.stores if place.at is not None}
        self.pointers: dict[tuple[str, int | None], str] = {}  # to the row of an operand that an `at` picks
        self.sum_targets: list[str] = []  # where the sum of each total's lanes goes

    def source(self) -> str:
        """Defines `int run(const Call *)`, whose operands are the program's inputs, then its outputs, by slot."""
        body = self.statements() + self._zeros()
        lines = [
            *self._definitions(),
            '#include "runtime.h"',
            "static void run_rows(Span rows, real *const *data, const int64_t *const *index) {",
            "for (int64_t row = rows.begin; row < rows.end; row++) {",
            *self._pointer_definitions(),
            *(f"vec total{n} = {{0}};" for n in range(len(self.sum_targets))),
            '_Pragma("GCC unroll 1") for (int next = 0; next < CHANNELS; next += WIDTH) {',
            "const int c = next + WIDTH > CHANNELS ? CHANNELS - WIDTH : next;",
            "const vec fresh = fresh_lanes(next - c);",
            *body,
            "}",
            *self._lane_sums(),
            "}}",
        ]
        return "\n".join(lines)

    def spelling(self, operation: Operation) -> str:
        return operation.value.c

    def number(self, value: float) -> str:
        return f"(real){value!r}"

    def load(self, variable: str, operand: Operand, place: Place) -> str:
        address = self._address(variable, operand, place)
        return address if operand.channelwise else f"SPLAT({address})"

    def define(self, name: str, expression: str) -> str:
        return f"vec {name} = {expression};"

    def store(self, variable: str, operand: Operand, place: Place, value: str) -> str:
        address = self._address(variable, operand, place)
        scattered = place.slot in self.scattered
        assign = "+=" if scattered else "="
        last_vector_overlaps = self.channels % self.width != 0
        if last_vector_overlaps and (scattered or not operand.channelwise):
            value += " * fresh"  # or a sum would count some channels twice
        if operand.channelwise:
            return f"{address} {assign} {value};"
        total = f"total{len(self.sum_targets)}"
        self.sum_targets.append(f"{address} {assign}")
        return f"{total} += {value};"

    def _address(self, variable: str, operand: Operand, place: Place) -> str:
        pointer = self.pointers.setdefault((variable, place.at), f"p{len(self.pointers)}")
        if operand.channelwise:
            return f"AT({pointer} + c + {place.component * self.channels})"
        return f"{pointer}[{place.component}]"

    def _zeros(self) -> list[str]:
        """For the components that the program leaves out. runtime.h clears only the outputs that are scattered."""
        lines = []
        for slot, operand in self.program.outputs.items():
            for component in range(operand.components):
                place = Place(slot, None, component)
                if slot not in self.scattered and place not in self.program.stores:
                    lines.append(self.store(output_variable(slot), operand, place, "SPLAT(0)"))
        return lines

    def _definitions(self) -> list[str]:
        """What runtime.h expects."""
        operands = self.program.operands()
        reached_by = dict.fromkeys(operands, 0)
        for variable, at in self.pointers:
            reached_by[variable] |= _reach_bit(at)
        indices = (max(reached_by.values()) // BY_INDEX).bit_length()
        row_lengths = [operand.row_length(self.channels) for operand in operands.values()]
        return [
            f"typedef {'float' if self.single else 'double'} real;",
            f"#define SINGLE {1 if self.single else 0}",
            f"#define CHANNELS {self.channels}",
            f"#define WIDTH {self.width}",
            f"#define EVEN_LANES {_listed(range(0, 2 * self.width, 2))}",
            f"#define ODD_LANES {_listed(range(1, 2 * self.width, 2))}",
            f"#define INPUTS {len(self.program.inputs)}",
            f"#define OUTPUTS {len(self.program.outputs)}",
            f"#define INDICES {indices}",
            f"static const long ROW_LENGTH[] = {{{_listed(row_lengths)}}};",
            f"static const int REACHED_BY[] = {{{_listed(reached_by.values())}}};",
        ]

    def _pointer_definitions(self) -> list[str]:
        operands, lines = self.program.operands(), []
        for (variable, at), pointer in self.pointers.items():
            number, length = list(operands).index(variable), operands[variable].row_length(self.channels)
            lines.append(f"real *{pointer} = data[{number}] + {_row(at)} * {length};")
        return lines

    def _lane_sums(self) -> list[str]:
        """Sum the lanes of `width` totals at a time, by folding pairs of vectors until one is left."""
        lines = []
        for start in range(0, len(self.sum_targets), self.width):
            targets = self.sum_targets[start : start + self.width]
            vectors = [f"total{start + n}" for n in range(len(targets))]
            for _ in range(self.width.bit_length() - 1):
                vectors = [f"fold({a}, {b})" for a, b in zip_longest(vectors[::2], vectors[1::2], fillvalue="SPLAT(0)")]
            lines.append(f"vec sums{start} = {vectors[0]};")
            lines += [f"{target} sums{start}[{lane}];" for lane, target in enumerate(targets)]
        return lines


def _row(at: int | None) -> str:
    if at is None:
        return "row"
    return "0" if at == SHARED_ROW else f"index[{at}][row]"


def _reach_bit(at: int | None) -> int:
    if at is None:
        return BY_OWN_ROW
    return BY_ALL_ROWS if at == SHARED_ROW else BY_INDEX << at


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))
