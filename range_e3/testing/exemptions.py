"""A law that a model is known to break."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True, kw_only=True)
class Exemption:
    """Each check that this names must fail, for each model and each structure. Pytest reports it as `xfailed`."""

    checks: str | Sequence[str]
    """Names of checks."""
    models: str | Sequence[str] = "*"
    """Keys of the suite's `models`; * stands for any text."""
    structures: str | Sequence[str] = "*"
    """Names of structures, in the same way. The check must still pass on the others."""
    match: str = ""
    """A regular expression that the failure must contain. With "forces", the energy must still be right."""
    reason: str
    """Why the model cannot obey the law."""

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise ValueError(f"The exemption from {self.checks} has no reason. Say why the model cannot pass.")

    def names_check(self, check: str) -> bool:
        """Whether this concerns the check of that name."""
        return _matches(check, self.checks)

    def covers(self, check: str, model: str, structure: str) -> bool:
        """Whether this excuses a failure of the check, the model and the structure of these names."""
        return self.names_check(check) and _matches(model, self.models) and _matches(structure, self.structures)

    def require_known(self, field: str, known: Iterable[str]) -> None:
        """Refuse a pattern in `field` that matches none of the `known` names."""
        names = list(known)
        for pattern in _listed(getattr(self, field)):
            if not any(_matches(name, pattern) for name in names):
                choices = ", ".join(names)
                raise ValueError(f"An exemption names {pattern!r} among its {field}, but the choices are: {choices}.")


def _listed(patterns: str | Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def _matches(name: str, patterns: str | Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _listed(patterns))
