"""The long-range methods that the paper's studies set side by side."""

from collections.abc import Sequence
from typing import Any

from range_e3.config import SMOOTH_FEATURES
from range_e3.parsing import Parser

_MASTERS = {"long_range": "range", "master_degree": 0}
METHODS: dict[str, dict[str, Any]] = {
    "local": {"long_range": "none"},
    "range": _MASTERS,
    "range-paper": _MASTERS | {"range_variant": "paper"} | dict.fromkeys(SMOOTH_FEATURES),
    "degree-2": _MASTERS | {"master_degree": 2},
    "ewald": {"long_range": "ewald"},
    "p3m": {"long_range": "p3m"},
}


def add_methods(parser: Parser, default: Sequence[str]) -> None:
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(default), help="which to train")


def method_options(method: str, **more: Any) -> dict[str, Any]:
    """A variant: the method, and further model options."""
    return {f"model.{name}": value for name, value in (METHODS[method] | more).items()}
