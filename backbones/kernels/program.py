"""A formula as straight-line scalar code, and its derivative as another such program.

Programs are closed under reverse-mode differentiation, so forces and the double backward of training need no code of
their own, and no intermediate value ever reaches memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

SHARED_ROW = -1  # as a place's `at`: the operand has one row


class Place(NamedTuple):
    """One component of an operand, in the row that `at` picks."""

    slot: int
    at: int | None
    component: int


class Operand(NamedTuple):
    components: int
    channelwise: bool


def row_length(operand: Operand, channels: int) -> int:
    return operand.components * (channels if operand.channelwise else 1)


class Node(NamedTuple):
    operation: str
    arguments: tuple[int, ...] = ()
    constant: Any = None
    """A `Place` for a load, a number for scale and shift."""


class Symbol:
    """A value in a program. Arithmetic on it records nodes."""

    __slots__ = ("program", "node")

    def __init__(self, program: Program, node: int) -> None:
        self.program, self.node = program, node

    def __add__(self, other: Symbol | float) -> Symbol:
        if isinstance(other, Symbol):
            return self.program.record(Node("add", (min(self.node, other.node), max(self.node, other.node))))
        if not isinstance(other, int | float):
            return NotImplemented
        return self if other == 0 else self.program.record(Node("shift", (self.node,), float(other)))

    def __mul__(self, other: Symbol | float) -> Symbol:
        if isinstance(other, Symbol):
            return self.program.record(Node("multiply", (min(self.node, other.node), max(self.node, other.node))))
        if not isinstance(other, int | float):
            return NotImplemented
        # Coefficients that are 1 on paper arrive with rounding errors.
        return self if abs(other - 1) < 1e-15 else self.program.record(Node("scale", (self.node,), float(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Symbol | float) -> Symbol:
        return self + other * -1

    def __rsub__(self, other: float) -> Symbol:
        return self * -1 + other

    def apply(self, function: str) -> Symbol:
        return self.program.record(Node(function, (self.node,)))


# dy/dx of each element-wise function, from its argument x and its value y. A step is flat.
_SLOPES: dict[str, Callable[[Symbol, Symbol], Symbol]] = {
    "sigmoid": lambda x, y: y * (1 - y),
    "exp": lambda x, y: y,
    "sin": lambda x, y: x.apply("cos"),
    "cos": lambda x, y: x.apply("sin") * -1,
    "rsqrt": lambda x, y: y * y * y * -0.5,
    "reciprocal": lambda x, y: y * y * -1,
    "relu": lambda x, y: x.apply("step"),
}


class Program:
    def __init__(self) -> None:
        self.inputs: dict[int, Operand] = {}
        self.outputs: dict[int, Operand] = {}
        self.nodes: list[Node] = []
        self.stores: dict[Place, Symbol] = {}
        self._known: dict[Node, Symbol] = {}

    def record(self, node: Node) -> Symbol:
        if node not in self._known:
            self._known[node] = Symbol(self, len(self.nodes))
            self.nodes.append(node)
        return self._known[node]

    def load(self, place: Place, operand: Operand) -> Symbol:
        self.inputs[place.slot] = operand
        return self.record(Node("load", (), place))

    def store(self, place: Place, operand: Operand, value: Symbol) -> None:
        self.outputs[place.slot] = operand
        self.stores[place] = value + self.stores.get(place, 0)

    def stores_by_node(self) -> dict[int, list[Place]]:
        places: dict[int, list[Place]] = {}
        for place, symbol in self.stores.items():
            places.setdefault(symbol.node, []).append(place)
        return places

    def used_indices(self) -> list[int]:
        places = [*self.stores, *(node.constant for node in self.nodes if node.operation == "load")]
        return sorted({place.at for place in places if place.at is not None and place.at >= 0})

    def live(self) -> list[bool]:
        """Which nodes some store depends on."""
        live = [False] * len(self.nodes)
        for value in self.stores.values():
            live[value.node] = True
        for number in reversed(range(len(self.nodes))):
            if live[number]:
                for argument in self.nodes[number].arguments:
                    live[argument] = True
        return live


def differentiate(program: Program, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Program:
    """The program that gives the gradients of the `wanted` inputs from the gradients of the `given` outputs.

    Its inputs are those of `program`, then one gradient for each output. Its output n is the gradient of input n.
    """
    result = Program()
    copies: dict[int, Symbol] = {}

    def value(number: int) -> Symbol:
        # Recomputed at first use, which keeps it near that use and in a register. Sums are too deep to recurse.
        pending = [number]
        while number not in copies:
            node = program.nodes[pending[-1]]
            if missing := [argument for argument in node.arguments if argument not in copies]:
                pending.append(missing[0])
            elif node.operation == "load":
                copies[pending.pop()] = result.load(node.constant, program.inputs[node.constant.slot])
            else:
                copies[pending.pop()] = result.record(
                    node._replace(arguments=tuple(copies[argument].node for argument in node.arguments))
                )
        return copies[number]

    varies: list[bool] = []
    for node in program.nodes:
        inherits = node.operation != "step" and any(varies[argument] for argument in node.arguments)
        varies.append(wanted[node.constant.slot] if node.operation == "load" else inherits)

    seeds: dict[int, list[Place]] = {}
    for place, stored in program.stores.items():
        if given[place.slot]:
            seeds.setdefault(stored.node, []).append(place)

    gradients: dict[int, Symbol] = {}
    for number in reversed(range(len(program.nodes))):
        if not varies[number]:
            continue
        for place in seeds.get(number, ()):
            seed = result.load(place._replace(slot=len(wanted) + place.slot), program.outputs[place.slot])
            gradients[number] = seed + gradients.get(number, 0)
        if number not in gradients:
            continue
        node, gradient = program.nodes[number], gradients.pop(number)
        if node.operation == "load":
            result.store(node.constant, program.inputs[node.constant.slot], gradient)
        for position, argument in enumerate(node.arguments):
            if not varies[argument]:
                continue
            slope: Symbol | float
            if node.operation in ("add", "shift"):
                slope = 1
            elif node.operation == "scale":
                slope = node.constant
            elif node.operation == "multiply":
                slope = value(node.arguments[1 - position])
            else:
                slope = _SLOPES[node.operation](value(argument), value(number))
            gradients[argument] = gradient * slope + gradients.get(argument, 0)
    return result
