"""torch's AdamW, with the interface of `Soap`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from range_e3.training.optimisers.stacking import shaped_like


class Adam:
    """Updates `weights`. `weight_decay` acts on matrices only."""

    def __init__(self, weights: Sequence[Tensor], weight_decay: float = 0.0) -> None:
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(groups, fused=True)
        self.weights = weights
        self.gradient = weights[0].new_zeros(sum(weight.numel() for weight in weights))
        self.gradient_of_each = shaped_like(weights, self.gradient)

    def step(self, gradient: Tensor, learning_rate: float) -> None:  # [weights]
        """Update the weights from the `gradient` of them all."""
        self.gradient.copy_(gradient)
        for weight, piece in zip(self.weights, self.gradient_of_each, strict=True):
            weight.grad = piece
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate
        self.adamw.step()

    def state(self) -> dict[str, Tensor]:
        """torch's entries for weight N, as N/name."""
        state: dict[str, Tensor] = {}
        for number, entries in self.adamw.state_dict()["state"].items():
            state |= {f"{number}/{name}": value for name, value in entries.items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """The inverse of `state`."""
        nested = self.adamw.state_dict()
        for key, value in state.items():
            number, name = key.split("/")
            nested["state"].setdefault(int(number), {})[name] = value
        self.adamw.load_state_dict(nested)
