"""The error for a user's mistake."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """A user's mistake. The message says what was found, what was expected and what to do."""


def require_new_folder(path: str | Path) -> Path:
    """Refuse a path that holds anything, so that nothing is overwritten."""
    path = Path(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder. Remove it, or choose another --out.")
    return path


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put a place, such as a file and a structure, in front of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
