"""Turn a formula into a program, by running it on symbols."""

from collections.abc import Sequence
from math import prod

import numpy as np

from backbones.kernels.formula import Block, Formula, Function, Rows, clebsch_gordan
from backbones.kernels.program import Operand, Place, Program


class SymbolicRows(Rows):
    """Blocks are NumPy arrays of symbols."""

    def __init__(self) -> None:
        self.program = Program()

    def read(self, slot: int, shape: tuple[int, ...], at: int | None = None, channelwise: bool = True) -> Block:
        operand = Operand(prod(shape), channelwise)
        symbols = [self.program.load(Place(slot, at, component), operand) for component in range(prod(shape))]
        return np.array(symbols, dtype=object).reshape(shape)

    def add(self, slot: int, block: Block, at: int | None = None, channelwise: bool = True) -> None:
        symbols = np.ravel(block)
        for component, symbol in enumerate(symbols):
            self.program.store(Place(slot, at, component), Operand(len(symbols), channelwise), symbol)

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


def trace(formula: Formula) -> Program:
    rows = SymbolicRows()
    formula(rows)
    return rows.program
