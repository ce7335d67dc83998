"""The long-range methods that the paper's studies set side by side."""

from collections.abc import Sequence
from typing import Any

from range_e3.cli.parser import Parser
from range_e3.model.config import PAPER_BLOCK

# A recipe may switch the size gate off for every method, where the atom count would give the answer away.
_AS_PUBLISHED = {name: None for name in PAPER_BLOCK if name != "size_gate"}
_MASTERS = {"long_range": "range", "master_degree": 0}
METHODS: dict[str, dict[str, Any]] = {
    "local": {"long_range": "none"},
    "range": _MASTERS,
    "range-paper": _MASTERS | {"range_variant": "paper"} | _AS_PUBLISHED,
    "degree-2": _MASTERS | {"master_degree": 2},
    "ewald": {"long_range": "ewald"},
    "p3m": {"long_range": "p3m"},
}


def add_methods(parser: Parser, default: Sequence[str]) -> None:
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(default), help="which to train")


def method_options(method: str, **more: Any) -> dict[str, Any]:
    """A variant: the method, and further model options."""
    return {f"model.{name}": value for name, value in (METHODS[method] | more).items()}
