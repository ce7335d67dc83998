"""The conditions that choose structures. simpleeval evaluates them, so that a config file can run no code."""

import ast
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from simpleeval import SimpleEval

from data_lmdb.errors import InputError
from data_lmdb.splits.marks import mark_keys_among, set_named

MAX_LENGTH = 2_000  # characters. With no powers and no arithmetic on text, this bounds the work too.
_GRAMMAR = "Use names, numbers, 'text', + - * / // %, abs(), == != < <= > >=, in [...], and, or, not."

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_ORDERING = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
# An absent value is None, which equals nothing.
_EQUALITY = {
    ast.Eq: lambda left, right: left is not None and left == right,
    ast.NotEq: lambda left, right: left is None or left != right,
}
_MEMBERSHIP = {
    ast.In: lambda value, choices: value is not None and value in choices,
    ast.NotIn: lambda value, choices: value is None or value not in choices,
}
_OPERATORS: dict[Any, Any] = {**_ARITHMETIC, **_ORDERING, **_EQUALITY, **_MEMBERSHIP, ast.Not: operator.not_}
_LISTS = (ast.List, ast.Tuple, ast.Set)


class _Kind(NamedTuple):
    types: tuple[type, ...]
    description: str


_ANYTHING = _Kind((object,), "anything")
_NUMBER = _Kind((int, float, np.number), "a number")
_TRUTH = _Kind((bool, np.bool_), "true or false")


class Filter:
    """A condition such as "label == 'CC' and distance > 4", whose grammar is checked before it meets any data.

    Text that it compares with a mark is respelled as train, valid or test, and the values must be respelled alike.
    """

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise InputError(f"it is longer than the limit of {MAX_LENGTH:,} characters. Shorten it.")
        self._text = text
        self._kind_of: dict[ast.Name, _Kind] = {}  # what each name must hold where it stands
        self._values: Mapping[str, Any] = {}
        self.unknown_sets: set[str] = set()  # text that is compared with `split`, and names no set
        try:
            self._tree = ast.parse(text.strip(), mode="eval").body
            self._check(self._tree, _TRUTH)
        except (SyntaxError, RecursionError) as error:
            raise InputError(f"it is not a valid expression ({error.args[0]}). {_GRAMMAR}") from None
        self.names = {node.id for node in self._kind_of}
        self._evaluator = SimpleEval(operators=_OPERATORS, functions={"abs": abs})
        self._evaluator.nodes |= {ast.Name: self._look_up, **dict.fromkeys(_LISTS, self._evaluate_list)}

    def holds(self, values: Mapping[str, Any]) -> bool:
        """For these values of its names. An absent one equals nothing, and is an error in arithmetic or ordering."""
        self._values = values
        try:
            return self._evaluator.eval(self._text, self._tree)
        except (ArithmeticError, RecursionError) as error:
            raise InputError(f"it cannot be computed ({error}). Exclude that case first, with `and`.") from None

    def _look_up(self, node: ast.Name) -> Any:
        value = self._values.get(node.id)
        kind = self._kind_of[node]
        if not isinstance(value, kind.types):
            raise _wrong_kind(node, "absent" if value is None else repr(value), kind)
        return value

    def _evaluate_list(self, node: ast.List) -> list[Any]:
        return [self._evaluator.eval(self._text, item) for item in node.elts]

    def _check(self, node: ast.expr, expected: _Kind) -> None:
        """Python would take any text or number for true, so that `label == 'CC' or 'CP'` would choose everything."""
        found: type
        match node:
            case ast.Name():
                if self._kind_of.get(node, _ANYTHING) is _ANYTHING:  # the middle of a chain is checked twice
                    self._kind_of[node] = expected
                return
            case ast.Constant(value=str() | int() | float() as value):
                found = type(value)
            case ast.BoolOp(values=operands):
                found = bool
                for operand in operands:
                    self._check(operand, _TRUTH)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                found = bool
                self._check(operand, _TRUTH)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _ARITHMETIC:
                found = float
                self._check(operand, _NUMBER)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                found = float
                self._check(left, _NUMBER)
                self._check(right, _NUMBER)
            case ast.Call(func=ast.Name(id="abs"), args=[operand], keywords=[]):
                found = float
                self._check(operand, _NUMBER)
            case ast.Compare(left=first, ops=ops, comparators=others):
                found = bool
                for left, comparison, right in zip([first, *others], ops, others, strict=False):
                    self._check_comparison(left, comparison, right)
            case _:
                raise _not_allowed(node)
        if not issubclass(found, expected.types):
            raise _wrong_kind(node, "text" if found is str else "a number", expected)

    def _check_comparison(self, left: ast.expr, comparison: ast.cmpop, right: ast.expr) -> None:
        if type(comparison) in _ORDERING:
            operands, kind = [left, right], _NUMBER
        elif type(comparison) in _EQUALITY:
            operands, kind = [left, right], _ANYTHING
        elif type(comparison) in _MEMBERSHIP and isinstance(right, _LISTS):
            operands, kind = [left, *right.elts], _ANYTHING
        else:
            raise _not_allowed(ast.Compare(left, [comparison], [right]))
        for operand in operands:
            self._check(operand, kind)
        self._respell_marks(operands)

    def _respell_marks(self, operands: list[ast.expr]) -> None:
        keys = mark_keys_among(tuple(operand.id for operand in operands if isinstance(operand, ast.Name)))
        if not keys:
            return
        for operand in operands:
            if isinstance(operand, ast.Constant) and isinstance(operand.value, str):
                if set_named(operand.value):
                    operand.value = set_named(operand.value)
                elif "split" in keys:
                    self.unknown_sets.add(operand.value)


def _not_allowed(node: ast.expr) -> InputError:
    return InputError(f"`{ast.unparse(node)}` is not allowed. {_GRAMMAR}")


def _wrong_kind(node: ast.expr, found: str, expected: _Kind) -> InputError:
    return InputError(
        f"`{ast.unparse(node)}` is {found}, where {expected.description} is expected. Compare it with == or !=."
    )
