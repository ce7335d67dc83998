"""How a backbone, or any other part that is chosen by name, declares its options."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self


class OptionError(ValueError):
    """A part cannot be built with these options."""


class Within(NamedTuple):
    """The limits of a number, or of each number of a list: `channels: Annotated[int, Within(1, 4096)] = 128`."""

    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field of a subclass is a keyword and a flag, and the text under the field is its help.

    Types and `Within` limits are checked for you. Check combinations in `__post_init__`, with an `OptionError`.
    """

    def idle(self) -> Collection[str]:
        """The options that have no effect, given the values of the others. A user who sets one is told so."""
        return ()

    def with_defaults(self, **defaults: object) -> Self:
        """With these values for the options that are still open, which are those that are None."""
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})


Channels = Annotated[int, Within(1, 4096)]
Widths = Annotated[tuple[int, ...], Within(1, 4096)]
Layers = Annotated[int, Within(1, 32)]
Degree = Annotated[int, Within(0, 3)]
Heads = Annotated[int, Within(1, 64)]
BasisSize = Annotated[int, Within(1, 256)]
EnvelopePower = Annotated[int, Within(2, 16)]
