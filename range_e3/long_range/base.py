"""What a force field asks of a long-range block."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from backbones import Edges, Features, LayerOutput
from data_lmdb import Batch


class LongRange(nn.Module, ABC):
    @abstractmethod
    def start(self, batch: Batch, edges: Edges, features: Features) -> Any:
        """The state that is carried from layer to layer."""

    @abstractmethod
    def exchange(self, layer: int, features: Features, local: LayerOutput, state: Any) -> tuple[Features, Any]:
        """The features after `layer`, from its input `features` and its `local` output."""

    @abstractmethod
    def become_identity(self) -> None:
        """Zero the maps that write to the atoms or to the energy, for a warm start."""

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
