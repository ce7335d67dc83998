"""The constants that a model takes from its training data rather than learns."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from data_lmdb import ReadOptions
from range_e3.long_range.domain import Domain
from range_e3.physics.priors import Priors

NO_ENERGY_ZERO = (
    "This model was trained without energies, so only its energy differences between structures of the same atoms "
    "have a meaning."
)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Python floats, so they stay float64 whatever the model is cast to. `training/data/survey.py` fits them."""

    elements: Sequence[int]
    """Atomic numbers, ascending."""
    reference_energies: Sequence[float]
    """One for each element, eV."""
    binding_energies: Sequence[float] | None = None
    """If the references are given isolated-atom energies: what an atom with neighbours adds on average, eV."""
    state_energies: Sequence[float] = (0.0, 0.0, 0.0)
    """Energy per unit of charge, charge² and multiplicity - 1, eV."""
    knows_energy_zero: bool = True
    """False after training without energies. Only differences between structures of the same atoms then count."""
    energy_scale: float = 1.0
    """The network's unit of energy, eV."""
    mean_neighbours: float = 20.0
    """Of an atom, within the cutoff."""
    atom_range: Sequence[int] = (1, 1)
    """The fewest and the most atoms in a structure."""
    charge_range: Sequence[float] | None = None
    spin_range: Sequence[float] | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)
    """How the training data was read, and so how other data is."""
    priors: Priors | None = None
    """Of a model of beads."""
    domain: Domain | None = None
    """None where the training data is not known: in a new, an imported or a version 1 model."""

    def bound_energies(self) -> list[float]:
        """For each element, the constant that an atom with neighbours adds, eV."""
        binding = self.binding_energies or [0.0] * len(self.elements)
        return [reference + gain for reference, gain in zip(self.reference_energies, binding, strict=True)]

    def to_json(self) -> dict[str, Any]:
        """As a model file stores it."""
        return asdict(self) | {"reading": self.reading.to_json()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Calibration":
        """The inverse of `to_json`."""
        records: dict[str, Any] = {"reading": ReadOptions, "priors": Priors, "domain": Domain}
        nested = {name: kind.from_json(values[name]) for name, kind in records.items() if values.get(name)}
        return cls(**{**values, "reading": ReadOptions(), **nested})
