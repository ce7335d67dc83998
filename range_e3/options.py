"""Read a dataclass as a list of options, and check the values that a user gives for them.

Keywords, flags and config files all pass through here, so they accept the same values and give the same messages.
"""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields, is_dataclass
from difflib import get_close_matches
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from backbones import OptionError, Within
from data_lmdb import InputError

Settings = TypeVar("Settings")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}


class UnusedOptionWarning(UserWarning):
    """An option was given that has no effect."""


@dataclass(frozen=True)
class Option:
    """One field of a dataclass. Its `default` is `dataclasses.MISSING` if a value is required."""

    name: str
    type: Any
    default: Any = None
    limits: Within | None = None

    @property
    def alternatives(self) -> tuple[Any, ...]:
        """The members of its type, if that is a union."""
        return get_args(self.type) if get_origin(self.type) in (Union, UnionType) else (self.type,)

    def checked(self, given: Any) -> Any:
        """The value in this option's type, such as a tuple for a list, or an `InputError`."""
        if isinstance(given, np.generic | np.ndarray):
            given = given.tolist()
        if isinstance(given, os.PathLike):
            given = os.fspath(given)
        expected = " or ".join(map(_describe, self.alternatives))
        refusal = InputError(f"{self.name} is {given!r}, but must be {expected}.")
        takes_a_switch = bool in self.alternatives or Any in self.alternatives
        if isinstance(given, bool) and not takes_a_switch:  # pydantic would take it for 0 or 1
            raise refusal
        try:
            value = self._converter.validate_python(given)
        except ValidationError:
            raise refusal from None
        self._check_limits(value)
        return value

    @cached_property
    def _converter(self) -> TypeAdapter:
        return TypeAdapter(self.type, config=ConfigDict(coerce_numbers_to_str=True))

    def _check_limits(self, value: Any) -> None:
        if self.limits is None or value is None:
            return
        low, high = self.limits
        if isinstance(value, tuple):
            if not all(low <= each <= high for each in value):
                raise InputError(f"{self.name} is {list(value)}, but each must lie between {low} and {high}.")
        elif not low <= value <= high:
            raise InputError(f"{self.name} is {value}, but must lie between {low} and {high}.")


def options_in(settings: type) -> dict[str, Option]:
    """The options of a dataclass, by name. A field that is itself a dataclass is a section, and is left out."""
    return _options_in(settings)


@cache
def _options_in(settings: Any) -> dict[str, Option]:
    annotations = get_type_hints(settings, include_extras=True)
    options = {}
    for field in fields(settings):
        kind, limits = annotations[field.name], None
        if get_origin(kind) is Annotated:
            kind, *notes = get_args(kind)
            limits = next((note for note in notes if isinstance(note, Within)), None)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if not is_dataclass(kind):
            options[field.name] = Option(field.name, kind, default, limits)
    return options


def check_fields(settings: Any) -> None:
    """For the `__post_init__` of a frozen dataclass: check each field, and store it in its declared type."""
    for name, option in options_in(type(settings)).items():
        object.__setattr__(settings, name, option.checked(getattr(settings, name)))


def pick_options(settings: type[Settings], given: Mapping[str, Any]) -> Settings:
    """That dataclass, with those of the `given` values that are its own."""
    values = {}
    for name, option in options_in(settings).items():
        if name in given:
            values[name] = option.checked(given[name])
        elif option.default is MISSING:
            raise InputError(f"The option {name} has no default. Give it a value.")
    with as_input_errors():
        return settings(**values)


def refuse_unknown(given: Mapping[str, Any], known: Mapping[str, Any], section: str) -> None:
    """Raise an `InputError` for the first of the `given` names that is not `known` in this `section` of a config."""
    for name in given:
        if name not in known:
            similar = get_close_matches(str(name), known, n=1)
            advice = f"Did you mean {similar[0]}?" if similar else "`range-e3 train --help` lists the options."
            raise InputError(f"{section}.{name} is not an option. {advice}")


def without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    """None stands for "not given"."""
    return {name: value for name, value in options.items() if value is not None}


def plain(value: Any) -> Any:
    """As JSON and YAML store it: lists for tuples, and "inf" for infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    return str(value) if isinstance(value, float) and math.isinf(value) else value


@contextmanager
def as_input_errors() -> Iterator[None]:
    """`backbones` cannot import `data_lmdb`, and so has an error of its own for a user's mistake."""
    try:
        yield
    except OptionError as error:
        raise InputError(str(error)) from None


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(map(str, get_args(kind)))}"
    if get_origin(kind) is tuple:
        element = get_args(kind)[0]
        return f"a list, each entry {_WORDS[element]}" if element in _WORDS else "a list"
    return _WORDS.get(kind, str(kind))
