"""Which checks there are, and which structures each runs on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from range_e3.testing import electric_laws, laws, routes
from range_e3.testing.structures import BALANCED, GENERAL, PERIODIC, SYMMETRIC
from range_e3.testing.subject import Subject

OWN = "its own structures"  # stands for them in a check that takes none
WITH_FORCES = (*GENERAL, *SYMMETRIC, "no edges")


@dataclass(frozen=True)
class Check:
    """`function` takes a subject and the name of one of the `structures`, or only a subject if it brings its own."""

    function: Callable[..., None]
    structures: tuple[str, ...] = (OWN,)
    needs_charges: bool = False
    """Whether it is only for models with electrostatics."""

    def __call__(self, subject: Subject, structures: Sequence[str] | None = None) -> None:
        """Raise at the first failure, on the `structures` of these names or else on all of the check's."""
        __tracebackhide__ = True
        for name in structures or self.structures:
            if name == OWN:
                self.function(subject)
                continue
            if name == "no edges" and self.compares_forces and not subject.results(name).forces.any():
                continue  # lone atoms feel no force unless a block looks at their positions
            try:
                self.function(subject, name)
            except Exception as error:
                error.add_note(f"The structure is {name!r}, of range_e3.testing.structures.STRUCTURES.")
                raise

    @property
    def compares_forces(self) -> bool:
        """Whether the check runs on every structure that has forces."""
        return set(WITH_FORCES) <= set(self.structures)


CHECKS = {
    check.function.__name__: check
    for check in (
        Check(laws.rotation, (*WITH_FORCES, "diamond", "one-atom fcc")),
        Check(laws.inversion, (*WITH_FORCES, "diamond")),
        Check(laws.translation, GENERAL),
        Check(laws.permutation, GENERAL),
        Check(laws.outputs),
        Check(laws.balance, BALANCED),
        Check(laws.forces, WITH_FORCES),
        Check(laws.stress, ("crystal", "slab", "wire", "diamond", "linked round a cell")),
        Check(laws.continuity),
        Check(laws.parting),
        Check(laws.batching),
        Check(laws.wrapping, PERIODIC),
        Check(laws.cell_choice, PERIODIC),
        Check(laws.supercell, ("crystal", "slab", "wire", "one-atom fcc", "linked round a cell")),
        Check(laws.coupling),
        Check(laws.additivity),
        Check(laws.vacuum, ("molecule", "slab", "wire")),
        Check(electric_laws.total_charge, (*GENERAL, "one atom", "no edges"), needs_charges=True),
        Check(electric_laws.neutrality, needs_charges=True),
        Check(electric_laws.born_charges, ("molecule", "linked"), needs_charges=True),
        Check(electric_laws.born_symmetry, ("molecule", "crystal", "slab", "wire"), needs_charges=True),
        Check(routes.finite_gradients, (*SYMMETRIC, *BALANCED, "no edges")),
        Check(routes.used_weights),
        Check(routes.kernels),
        Check(routes.float32),
        Check(routes.tables),
        Check(routes.calculator),
        Check(routes.model_file),
    )
}
"""By name. `CHECKS["rotation"](Subject(options))` runs one outside pytest."""
