"""What a force field asks of a long-range block."""

from abc import ABC, abstractmethod
from math import inf
from typing import Any

from torch import Tensor, nn

from backbones import Edges, Features, LayerOutput
from data_lmdb import Batch, InputError
from range_e3.long_range.domain import Domain


class LongRange(nn.Module, ABC):
    """Whatever passes information beyond the cutoff. docs/new-block.md has an example.

    Override `start` and `exchange`; the rest is optional. The constructor takes its options, and any of these keywords:

        backbone: whose `layer_irreps` say what features to expect. Do not store it: its weights would count twice.
        cutoff: of the backbone, in Å.
        elements, atomic_numbers: how many elements the model knows, and which.
        mean_neighbours: of an atom in the training data.
        atom_range: the fewest and the most atoms of a training structure.
    """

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
        """The state that is carried from layer to layer. `features` are the embedding's."""

    @abstractmethod
    def exchange(self, layer: int, features: Features, local: LayerOutput, state: Any) -> tuple[Features, Any]:
        """The features and the state after `layer`, from its input `features` and its `local` output."""

    def energy(self, state: Any) -> Tensor | None:  # [structures]
        """An energy of the block's own, from the last state, in the units of the readouts."""
        return None

    def outputs(self, state: Any) -> dict[str, Tensor]:
        """Further predictions from the last state, each under the name and in the shape and unit of a label.

        Where the data has that label, the prediction is trained and gets its errors reported.
        """
        return {}

    def check(self, batch: Batch, domain: Domain | None) -> None:
        """Raise an `InputError` for a structure that this block would get wrong. `domain` is None before training."""

    def penalty(self) -> Tensor | float:
        """A term of the loss that depends on the weights alone. `train.gate_penalty` multiplies it."""
        return 0.0

    def become_identity(self) -> None:
        """Zero the maps that write to the atoms or to the energy, for a warm start."""
        raise InputError(f"{type(self).__name__} has no `become_identity`, so it cannot join a trained model.")


class NoLongRange(LongRange):
    """That of a local model."""

    def start(self, batch: Batch, edges: Edges, features: Features) -> None:
        return None

    def exchange(self, layer: int, features: Features, local: LayerOutput, state: None) -> tuple[Features, None]:
        return local.features, state

    def become_identity(self) -> None:
        pass
