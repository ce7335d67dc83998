"""The options of the electrostatic term."""

from dataclasses import dataclass, fields
from typing import Annotated, Self

from backbones import OptionError, Options, Within
from data_lmdb.neighbours.fragments import USUAL_REACH
from range_e3.long_range.domain import Domain
from range_e3.long_range.masters.options import SHORTEST_REACH


@dataclass(frozen=True, kw_only=True)
class ElectrostaticOptions(Options):
    """docs/electrostatics.md has the equation behind each."""

    electrostatics: bool = False
    """Learn the atoms' charges, and add their energy under Coulomb's law. The model then predicts dipoles too."""
    smearing: Annotated[float, Within(0.1, 20)] = 1.25
    """σ in Å: two charges act on each other as erf(r / √2σ) / r. The backbone learns what that leaves out."""
    atomic_dipoles: bool = True
    """Give each atom a dipole beside its charge."""
    induction: bool = True
    """Let each atom gain a dipole in the field of the others, by a learned polarisability."""
    permittivity: Annotated[float, Within(1, 100)] = 1.0
    """ε∞, by which the electrons of a condensed phase screen Coulomb's law: 1.78 for water. Born charges need it."""
    charge_transfer: bool = True
    """Let charge move anywhere within a fragment. Without, it passes between neighbours only, as in an insulator."""
    separate_ions: bool | None = None
    """Let distant fragments keep whole charges, where otherwise each is neutral (default: if the training data has
    gaps wider than the cutoff)."""
    charge_reach: Annotated[float | None, Within(0, 1000)] = None
    """Fragments can pass charge up to this gap, in Å (default: as for the masters' reach, which takes its place)."""

    def fitted(self, cutoff: float, domain: Domain | None) -> Self:
        """With the open options that follow from the `domain` of the training data, and the model's `cutoff` (Å)."""
        if domain is None:
            return self.with_defaults(separate_ions=False, charge_reach=USUAL_REACH * cutoff)
        return self.with_defaults(separate_ions=domain.largest_gap > 0, charge_reach=domain.reach(cutoff))

    def check_reach(self, cutoff: float) -> None:
        """Fragments must not part too abruptly for MD."""
        shortest = SHORTEST_REACH * cutoff
        if self.charge_reach is not None and not self.charge_reach >= shortest:
            raise OptionError(
                f"charge_reach is {self.charge_reach:g}, but must be at least {SHORTEST_REACH} cutoffs, {shortest:g} Å."
            )

    def idle(self) -> list[str]:
        return [] if self.electrostatics else [option.name for option in fields(self)][1:]
