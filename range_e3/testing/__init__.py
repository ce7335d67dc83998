"""The physics that every force field must obey, as tests that a plug-in can run on itself. This needs pytest."""

from range_e3.testing.checks import CHECKS
from range_e3.testing.comparisons import NothingToCompare, Violation, assert_close, assert_vanishes
from range_e3.testing.exemptions import Exemption
from range_e3.testing.subject import Subject, perturb
from range_e3.testing.suite import PhysicsSuite

__all__ = [
    "CHECKS",
    "Exemption",
    "NothingToCompare",
    "PhysicsSuite",
    "Subject",
    "Violation",
    "assert_close",
    "assert_vanishes",
    "perturb",
]
