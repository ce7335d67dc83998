"""A small subset of Python expressions, evaluated over the syntax tree so that a config file can run no code."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from data_lmdb.errors import InputError

MAX_LENGTH = 2_000  # characters

Values = Mapping[str, Any]
Term = Callable[[Values], Any]

_ON_NUMBERS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_GRAMMAR = "Use names, numbers, 'text', + - * / // %, abs(), == != < <= > >=, in [...], and, or, not."


class Condition:
    """A name that a structure lacks equals nothing, and is an error in arithmetic or ordering."""

    def __init__(self, text: str) -> None:
        self.names: set[str] = set()
        if len(text) > MAX_LENGTH:
            raise InputError(f"it is longer than the limit of {MAX_LENGTH:,} characters. Shorten it.")
        try:
            self.holds = self._truth(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, RecursionError) as error:
            raise InputError(f"it is not a valid expression ({error.args[0]}). {_GRAMMAR}") from None

    def _term(self, node: ast.expr) -> Term:
        match node:
            case ast.Constant(value=str() | int() | float() as value):
                return lambda values: value
            case ast.Name(id=name):
                self.names.add(name)
                return lambda values: values.get(name)
            case ast.BoolOp(op=op, values=operands):
                combine, tests = all if isinstance(op, ast.And) else any, [self._truth(item) for item in operands]
                return lambda values: combine(test(values) for test in tests)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                test = self._truth(operand)
                return lambda values: not test(values)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _ON_NUMBERS:
                return self._on_numbers(_ON_NUMBERS[type(op)], operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ON_NUMBERS:
                return self._on_numbers(_ON_NUMBERS[type(op)], left, right)
            case ast.Call(func=ast.Name(id="abs"), args=[operand], keywords=[]):
                return self._on_numbers(abs, operand)
            case ast.Compare(left=left, ops=ops, comparators=rights):
                links = [self._comparison(*link) for link in zip([left, *rights], ops, rights, strict=False)]
                return lambda values: all(link(values) for link in links)
        raise InputError(f"`{ast.unparse(node)}` is not allowed. {_GRAMMAR}")

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Term:
        if type(op) in _ON_NUMBERS:
            return self._on_numbers(_ON_NUMBERS[type(op)], left, right)
        if isinstance(op, ast.Eq | ast.NotEq):
            choices = [self._term(right)]
        elif isinstance(op, ast.In | ast.NotIn) and isinstance(right, ast.List | ast.Tuple | ast.Set):
            choices = [self._term(item) for item in right.elts]
        else:
            raise InputError(f"`{ast.unparse(ast.Compare(left, [op], [right]))}` is not allowed. {_GRAMMAR}")
        subject, wanted = self._term(left), isinstance(op, ast.Eq | ast.In)

        def compare(values: Values) -> bool:
            value = subject(values)
            return (value is not None and any(value == choice(values) for choice in choices)) == wanted

        return compare

    def _on_numbers(self, function: Callable[..., Any], *nodes: ast.expr) -> Term:
        operands = [self._typed(node, (int, float, np.number), "a number") for node in nodes]

        def apply(values: Values) -> Any:
            try:
                return function(*(operand(values) for operand in operands))
            except ArithmeticError as error:
                raise InputError(f"it cannot be computed ({error}). Exclude that case first, with `and`.") from None

        return apply

    def _truth(self, node: ast.expr) -> Term:
        return self._typed(node, (bool, np.bool_), "true or false")

    def _typed(self, node: ast.expr, kinds: tuple[type, ...], description: str) -> Term:
        term, text = self._term(node), ast.unparse(node)

        def checked(values: Values) -> Any:
            value = term(values)
            if not isinstance(value, kinds):
                found = "absent" if value is None else repr(value)
                raise InputError(f"`{text}` is {found}, where {description} is expected. Compare it with == or !=.")
            return value

        return checked
