"""Every check on every model, as cases of pytest."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

import pytest

from data_lmdb import InputError
from range_e3 import ForceField
from range_e3.testing.checks import CHECKS
from range_e3.testing.comparisons import Violation
from range_e3.testing.exemptions import Exemption
from range_e3.testing.subject import Subject, perturb


class PhysicsSuite:
    """Derive a class whose name starts with Test, and give it `models`. docs/physics-suite.md lists the checks."""

    models: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """A name for each model, and its keywords of `build_model`."""
    exemptions: ClassVar[Sequence[Exemption]] = ()
    """The laws that some of them are known to break."""

    @staticmethod
    def prepare(model: ForceField) -> None:
        """Change a newly built model in place, so that it stands for a trained one."""
        perturb(model)

    def test_physics(self, model: str, check: str, structures: Sequence[str], exemption: Exemption | None) -> None:
        """One check of one model. It must pass on all these `structures`, or with an `exemption` fail on each."""
        __tracebackhide__ = True
        subject = self.subject(model)
        if exemption is None:
            CHECKS[check](subject, structures)
            return
        for structure in structures:
            try:
                CHECKS[check](subject, [structure])
            except (Violation, InputError) as failure:  # refusing a structure is excused too, but NaN is not
                if not re.search(exemption.match, str(failure)):
                    raise
            else:
                pytest.fail(f"{model} passes {check} on {structure!r}. Narrow or remove this: {exemption}", False)
        pytest.xfail(exemption.reason)

    @classmethod
    @cache
    def subject(cls, model: str) -> Subject:
        """The model of this name. It is built at its first use, so a fixture may register a plug-in before."""
        return Subject(cls.models[model], cls.prepare)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Pytest calls this as it collects the class."""
        if metafunc.function.__name__ != "test_physics":
            return
        self._require_valid_tables()
        cases = [case for model in self.models for check in CHECKS for case in self._cases(model, check)]
        metafunc.parametrize(("model", "check", "structures", "exemption"), cases)

    def _require_valid_tables(self) -> None:
        if not self.models:
            raise ValueError(f"{type(self).__name__} has no models. Set models = {{name: keywords of build_model}}.")
        for exemption in self.exemptions:
            exemption.require_known("checks", CHECKS)
            exemption.require_known("models", self.models)
            named = [check for name, check in CHECKS.items() if exemption.names_check(name)]
            structures = [structure for check in named for structure in check.structures]
            exemption.require_known("structures", dict.fromkeys(structures))

    def _cases(self, model: str, check: str) -> Iterator[Any]:
        """A case for the structures that must pass, and one for those of each exemption."""
        if CHECKS[check].needs_charges and not self.subject(model).has_charges:
            return
        remaining = list(CHECKS[check].structures)
        for exemption in self.exemptions:
            covered = [structure for structure in remaining if exemption.covers(check, model, structure)]
            remaining = [structure for structure in remaining if structure not in covered]
            if covered:
                yield pytest.param(model, check, covered, exemption, id=f"{model}-{check}-exempt")
        if remaining:
            yield pytest.param(model, check, remaining, None, id=f"{model}-{check}")
