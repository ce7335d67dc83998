"""SOAP (Vyas et al., arXiv 2409.11321): Adam, run in the eigenbasis of each weight matrix's gradient statistics."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.torch_private import add_each, scale_each

MOMENTUM, SQUARE_DECAY, STATISTICS_DECAY = 0.95, 0.99, 0.99
REFRESH_STEPS = 20
LONGEST_SIDE = 384  # a longer side keeps its own axes: its eigenvectors would cost more than they gain


class Soap(torch.optim.Optimizer):
    """The last two axes of a weight are its matrix. Matrices of one shape are updated together, as one batch."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        by_shape: dict[tuple[int, ...], list[Tensor]] = {}
        for parameter in parameters:
            by_shape.setdefault(tuple(parameter.shape[-2:]), []).append(parameter)
        groups = [
            {"params": members, "weight_decay": weight_decay * (len(shape) == 2)} for shape, members in by_shape.items()
        ]
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            members = group["params"]
            shape = (1, 1, *members[0].shape)[-2:]
            gradient = torch.cat([member.grad.reshape(-1, *shape) for member in members])
            update = _direction(self.state[members[0]], gradient, matrix=members[0].ndim > 1)
            pieces = update.flatten().split([member.numel() for member in members])
            if group["weight_decay"]:
                scale_each(members, 1 - group["lr"] * group["weight_decay"])
            steps = [piece.view_as(member) for piece, member in zip(pieces, members, strict=True)]
            add_each(members, steps, factor=-group["lr"])


def _direction(state: dict[str, Any], gradient: Tensor, matrix: bool) -> Tensor:  # [matrices, rows, columns]
    if not state:
        state.update(step=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
        for side, size in (("rows", gradient.shape[1]), ("columns", gradient.shape[2])):
            if matrix and 1 < size <= LONGEST_SIDE:
                state[f"{side}_statistics"] = gradient.new_zeros(len(gradient), size, size)
                state[f"{side}_basis"] = torch.eye(size).to(gradient).repeat(len(gradient), 1, 1)
    state["step"] += 1
    step = int(state["step"])

    rotated = _rotate(state, gradient)
    state["mean"].lerp_(rotated, 1 - MOMENTUM)
    state["square"].lerp_(rotated.square(), 1 - SQUARE_DECAY)
    unbiased = (1 - SQUARE_DECAY**step) ** 0.5 / (1 - MOMENTUM**step)
    direction = _rotate(state, state["mean"] / state["square"].sqrt().add_(1e-10), back=True).mul_(unbiased)

    for side, factor in (("rows", gradient), ("columns", gradient.mT)):
        if f"{side}_basis" in state:
            state[f"{side}_statistics"].baddbmm_(factor, factor.mT, beta=STATISTICS_DECAY)
            if step % REFRESH_STEPS == 0 or step in (2, 5, 10):
                _refresh(state, side)
    return direction


def _rotate(state: dict[str, Any], values: Tensor, back: bool = False) -> Tensor:
    if (left := state.get("rows_basis")) is not None:
        values = torch.bmm(left if back else left.mT, values)
    if (right := state.get("columns_basis")) is not None:
        values = torch.bmm(values, right.mT if back else right)
    return values


def _refresh(state: dict[str, Any], side: str) -> None:
    """One step of subspace iteration. Adam's moments follow the basis, the second as if it had no correlations."""
    old = state[f"{side}_basis"]
    image = state[f"{side}_statistics"] @ old
    order = (old * image).sum(1, keepdim=True).argsort(dim=2, descending=True, stable=True)
    # In float64, since the eigenvalues span more than float32 resolves and its QR then crawls through denormals.
    new = torch.linalg.qr(image.take_along_dim(order, dim=2).double()).Q.to(old.dtype).contiguous()
    change = old.mT @ new
    state[f"{side}_basis"] = new
    for name, transform in (("mean", change), ("square", change.square())):
        state[name] = transform.mT @ state[name] if side == "rows" else state[name] @ transform
