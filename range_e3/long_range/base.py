"""What a force field asks of a long-range block."""

from abc import ABC, abstractmethod
from math import inf
from typing import Any

from torch import Tensor, nn

from backbones import Edges, Features, LayerOutput
from data_lmdb import Batch
from range_e3.long_range.domain import Domain


class LongRange(nn.Module, ABC):
    reach = inf
    """Å. If it is finite, `start` gets a batch whose pairs have their fragments, linked that far."""
    molecules = False
    """Whether those pairs must have their molecules too."""

    @property
    def grouping(self) -> dict[str, Any]:
        """The keywords that `find_pairs` and `load_batches` need for this block."""
        return {"reach": self.reach, "molecules": self.molecules}

    @abstractmethod
    def start(self, batch: Batch, edges: Edges, features: Features) -> Any:
        """The state that is carried from layer to layer."""

    @abstractmethod
    def exchange(self, layer: int, features: Features, local: LayerOutput, state: Any) -> tuple[Features, Any]:
        """The features after `layer`, from its input `features` and its `local` output."""

    @abstractmethod
    def become_identity(self) -> None:
        """Zero the maps that write to the atoms or to the energy, for a warm start."""

    def check(self, batch: Batch, domain: Domain | None) -> None:
        """Raise an `InputError` for a structure that this block would get wrong. `domain` is None before training."""

    def energy(self, state: Any) -> Tensor | None:  # [structures]
        """An energy of the block's own, in the units of the readouts."""
        return None

    def penalty(self) -> Tensor | float:
        """A term for the loss."""
        return 0.0


class NoLongRange(LongRange):
    def start(self, batch: Batch, edges: Edges, features: Features) -> None:
        return None

    def exchange(self, layer: int, features: Features, local: LayerOutput, state: None) -> tuple[Features, None]:
        return local.features, state

    def become_identity(self) -> None:
        pass
