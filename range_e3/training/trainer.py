"""One optimisation step, shared among ranks."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from backbones.kernels.torch_private import copy_each, lerp_each
from data_lmdb import Batch
from range_e3.evaluation.errors import label_counts
from range_e3.model.force_field import ForceField
from range_e3.runs.ranks import ALONE, Ranks
from range_e3.training.config import TrainConfig
from range_e3.training.loss import TERMS, mean_square_shares, root, squared_loss
from range_e3.training.soap import Soap


class TrainingDiverged(RuntimeError):
    pass


class Trainer:
    """A model, its optimiser and the running average of its weights."""

    def __init__(self, model: ForceField, config: TrainConfig, total_steps: int, ranks: Ranks = ALONE) -> None:
        if config.freeze_backbone:
            model.backbone.requires_grad_(False)
        self.model, self.config, self.total_steps, self.ranks = model.train(), config, total_steps, ranks
        self.average = copy.deepcopy(model).eval()
        self.weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        self.averaged_weights: list[Tensor] = [weight for weight in self.average.parameters() if weight.requires_grad]
        self.steps = 0
        self.optimizer: torch.optim.Optimizer
        if config.optimizer == "soap":
            self.optimizer = Soap(self.weights, config.learning_rate, config.weight_decay)
        else:
            groups = [
                {"params": [w for w in self.weights if w.ndim > 1], "weight_decay": config.weight_decay},
                {"params": [w for w in self.weights if w.ndim <= 1], "weight_decay": 0.0},
            ]
            self.optimizer = torch.optim.AdamW(groups, config.learning_rate, fused=True)

    @property
    def learning_rate(self) -> float:
        rising = (self.steps + 1) / max(self.config.warmup * self.total_steps, 1)
        falling = (self.total_steps - self.steps) / max((1 - self.config.warmup) * self.total_steps, 1)
        return self.config.learning_rate * min(rising, falling, 1)

    def gradient(self, batches: Sequence[Batch]) -> tuple[Tensor, Tensor]:  # [], [weights]
        """The loss of all ranks' batches as one, and its gradient with the penalty's. A rank may have no batch.

        DistributedDataParallel would average the ranks' own losses, which differs as soon as their label counts do.
        """
        config, model = self.config, self.model
        no_labels = torch.zeros(len(TERMS), dtype=torch.long, device=model.device)
        counts = self.ranks.sum(sum(map(label_counts, batches), no_labels))
        squared = torch.zeros((), dtype=torch.float64, device=model.device)
        gradient = self.weights[0].new_zeros(sum(weight.numel() for weight in self.weights))
        for batch in batches:
            prediction = model(batch, stress=self.needs_stress(batch))
            share = squared_loss(mean_square_shares(prediction, batch, counts), config, model.calibration.energy_scale)
            gradient += self._gradient_of(share)
            squared += share.detach()
        loss = root(self.ranks.sum(squared))
        gradient = self.ranks.sum(gradient) / (2 * loss)
        if isinstance(penalty := model.long_range.penalty(), Tensor):
            gradient += config.gate_penalty * self._gradient_of(penalty)
        return loss, gradient

    def needs_stress(self, batch: Batch) -> bool:
        """Off the CPU it is computed regardless, since the host would have to wait for the answer."""
        return self.config.stress_weight > 0 and (not batch.has_stress.is_cpu or bool(batch.has_stress.any()))

    def step(self, batches: Sequence[Batch]) -> float:
        """Returns the loss before the step, without the penalty."""
        loss, gradient = self.gradient(batches)
        norm = gradient.norm()
        if not (loss + norm).isfinite():
            raise TrainingDiverged(f"The loss or its gradient is not finite at step {self.steps + 1}.")
        clipped = gradient * (self.config.clip / norm).clamp(max=1)
        for weight, piece in zip(self.weights, self._split(clipped), strict=True):
            weight.grad = piece
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate
        self.optimizer.step()
        self.steps += 1
        with torch.no_grad():
            if self.ranks.size > 1:  # unlike processors round differently, and SOAP's eigenvectors would amplify that
                agreed = self.ranks.from_leader(parameters_to_vector(self.weights))
                copy_each(self.weights, self._split(agreed))
            # The average forgets faster at first, so the random start leaves no trace.
            decay = min(self.config.average_decay, self.steps / (self.steps + 9))
            lerp_each(self.averaged_weights, self.weights, 1 - decay)
        return loss.item()

    def state(self) -> dict[str, Tensor]:
        """Everything but the model's own weights."""
        state = {f"average/{name}": tensor for name, tensor in self.average.state_dict().items()}
        for number, entries in self.optimizer.state_dict()["state"].items():
            state |= {f"optimizer/{number}/{name}": torch.as_tensor(value) for name, value in entries.items()}
        return state | {"steps": torch.tensor(self.steps)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.steps = int(state["steps"])
        self.average.load_state_dict({name: state[f"average/{name}"] for name in self.average.state_dict()})
        optimizer = self.optimizer.state_dict()
        for key in (key for key in state if key.startswith("optimizer/")):
            _, number, name = key.split("/")
            optimizer["state"].setdefault(int(number), {})[name] = state[key]
        self.optimizer.load_state_dict(optimizer)

    def _gradient_of(self, value: Tensor) -> Tensor:
        return parameters_to_vector(
            [part.contiguous() for part in torch.autograd.grad(value, self.weights, materialize_grads=True)]
        )

    def _split(self, vector: Tensor) -> list[Tensor]:
        pieces = vector.split([weight.numel() for weight in self.weights])
        return [piece.view_as(weight) for piece, weight in zip(pieces, self.weights, strict=True)]
