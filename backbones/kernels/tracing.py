"""Turn a formula into a program, by running it on symbols."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from backbones.kernels.formula import SHARED, Block, Formula, Function, Rows, clebsch_gordan
from backbones.kernels.program import SHARED_ROW, Operand, Place, Program


class Output(NamedTuple):
    block_shape: tuple[int, ...]
    channelwise: bool
    indexed: bool


class SymbolicRows(Rows):
    """Blocks are NumPy arrays of symbols. A program knows operands by number: their place in the order of first use."""

    def __init__(self) -> None:
        self.program = Program()
        self.inputs: list[str] = []
        self.indices: list[str] = []
        self.outputs: dict[str, Output] = {}

    def read(self, name: str, shape: tuple[int, ...] = (), at: str | None = None, channelwise: bool = True) -> Block:
        slot, index = _number(name, self.inputs), self._index(at)
        operand = Operand(prod(shape), channelwise)
        symbols = [self.program.load(Place(slot, index, component), operand) for component in range(prod(shape))]
        return np.array(symbols, dtype=object).reshape(shape)[()]

    def add(self, name: str, block: Block, at: str | None = None, channelwise: bool = True) -> None:
        self.outputs[name] = Output(np.shape(block), channelwise, indexed=at is not None)
        slot, index = list(self.outputs).index(name), self._index(at)
        symbols = np.ravel(block)
        for component, symbol in enumerate(symbols):
            self.program.store(Place(slot, index, component), Operand(len(symbols), channelwise), symbol)

    def _index(self, at: str | None) -> int | None:
        if at is None:
            return None
        return SHARED_ROW if at == SHARED else _number(at, self.indices)

    def couple(self, left: Block, right: Block, degree: int) -> Block:
        coefficients = clebsch_gordan(len(left) // 2, len(right) // 2, degree)
        result = np.zeros(2 * degree + 1, dtype=object)
        for i, j, k in np.argwhere(np.abs(coefficients) > 1e-12):
            result[k] += left[i] * right[j] * float(coefficients[i, j, k])
        return result

    def apply(self, function: Function, block: Block) -> Block:
        return np.frompyfunc(lambda symbol: symbol.apply(function), 1, 1)(block)

    def stack(self, blocks: Sequence[Block], axis: int = 0) -> Block:
        return np.stack(blocks, axis)


def _number(name: str, known: list[str]) -> int:
    if name not in known:
        known.append(name)
    return known.index(name)


def trace(formula: Formula) -> SymbolicRows:
    rows = SymbolicRows()
    formula(rows)
    return rows
