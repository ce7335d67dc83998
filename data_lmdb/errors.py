"""The error for a user's mistake."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A user's mistake. The message says what was found, what was expected and what to do."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put a place, such as a file and a structure, in front of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
