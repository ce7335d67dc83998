"""SOAP (Vyas et al., arXiv 2409.11321): Adam, run in the eigenbasis of each weight matrix's gradient statistics."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.torch_private import add_each, scale_each

MOMENTUM = 0.95  # β1
SQUARE_DECAY = 0.99  # β2
STATISTICS_DECAY = 0.99  # β3
EPSILON = 1e-10
REFRESH_STEPS = 20  # between updates of the bases
EARLY_REFRESHES = (2, 5, 10)  # the bases begin as the identity, far from the eigenvectors
LONGEST_SIDE = 384  # a longer side keeps its own axes: its eigenvectors would cost more than they gain

State = dict[str, Any]
"""Of one batch of matrices, under the names that checkpoints store.

step                                  t
mean, square                          M, V     [matrices, rows, columns]
rows_statistics, rows_basis           L, Q_L   [matrices, rows, rows]; absent if that side keeps its axes
columns_statistics, columns_basis     R, Q_R   [matrices, columns, columns]; likewise
"""


class Soap(torch.optim.Optimizer):
    """Updates `parameters` with the learning rate `lr` (η). `weight_decay` (λ) acts on matrices only.

    The last two axes of a weight are its matrix W. With its gradient G, and ∘ for the product of elements, step t is

        G' = Q_Lᵀ G Q_R
        M ← β1 M + (1 - β1) G'
        V ← β2 V + (1 - β2) G' ∘ G'
        W ← (1 - η λ) W - η √(1 - β2ᵗ) / (1 - β1ᵗ) · Q_L [M / (√V + ε)] Q_Rᵀ
        L ← β3 L + G Gᵀ,    R ← β3 R + Gᵀ G.

    Q_L and Q_R follow the eigenvectors of L and R. A vector or a scalar has neither, and so gets plain Adam.
    Matrices of one shape are updated together, as one batch.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape[-2:]].append(parameter)
        groups = [
            {"params": members, "weight_decay": weight_decay if _is_matrix(members[0]) else 0.0}
            for members in by_shape.values()
        ]
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update every weight from its gradient. `closure` is there for torch's interface, and is not called."""
        for group in self.param_groups:
            members = group["params"]
            gradient = _batched_gradients(members)
            state = self.state[members[0]]  # the whole group's
            if not state:
                state.update(_first_state(gradient, rotates=_is_matrix(members[0])))
            state["step"] += 1

            direction = _adam_direction(state, gradient)
            _follow_gradient(state, gradient)

            if group["weight_decay"]:
                scale_each(members, 1 - group["lr"] * group["weight_decay"])
            add_each(members, _unbatched(direction, members), factor=-group["lr"])


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim >= 2


def _batched_gradients(members: list[Tensor]) -> Tensor:  # [matrices, rows, columns]
    """A vector or a scalar counts as one row."""
    first = members[0]
    rows, columns = first.shape[-2:] if _is_matrix(first) else (1, first.numel())
    gradients: list[Any] = [member.grad for member in members]
    return torch.cat([gradient.reshape(-1, rows, columns) for gradient in gradients])


def _unbatched(values: Tensor, members: list[Tensor]) -> list[Tensor]:
    pieces = values.flatten().split([member.numel() for member in members])
    return [piece.view_as(member) for piece, member in zip(pieces, members, strict=True)]


def _first_state(gradient: Tensor, rotates: bool) -> State:
    matrices, rows, columns = gradient.shape
    state = {"step": 0, "mean": torch.zeros_like(gradient), "square": torch.zeros_like(gradient)}
    for side, size in (("rows", rows), ("columns", columns)):
        if rotates and 1 < size <= LONGEST_SIDE:
            state[f"{side}_statistics"] = gradient.new_zeros(matrices, size, size)
            state[f"{side}_basis"] = torch.eye(size).to(gradient).repeat(matrices, 1, 1)
    return state


def _adam_direction(state: State, gradient: Tensor) -> Tensor:  # [matrices, rows, columns]
    """Update M and V, and return what W loses for each unit of η."""
    rotated = _into_eigenbasis(state, gradient)
    state["mean"].lerp_(rotated, 1 - MOMENTUM)
    state["square"].lerp_(rotated.square(), 1 - SQUARE_DECAY)
    normalised = state["mean"] / state["square"].sqrt().add_(EPSILON)

    step = int(state["step"])
    bias_correction = (1 - SQUARE_DECAY**step) ** 0.5 / (1 - MOMENTUM**step)
    return _out_of_eigenbasis(state, normalised).mul_(bias_correction)


def _into_eigenbasis(state: State, values: Tensor) -> Tensor:
    """Q_Lᵀ X Q_R."""
    if "rows_basis" in state:
        values = torch.bmm(state["rows_basis"].mT, values)
    if "columns_basis" in state:
        values = torch.bmm(values, state["columns_basis"])
    return values


def _out_of_eigenbasis(state: State, values: Tensor) -> Tensor:
    """Q_L X Q_Rᵀ."""
    if "rows_basis" in state:
        values = torch.bmm(state["rows_basis"], values)
    if "columns_basis" in state:
        values = torch.bmm(values, state["columns_basis"].mT)
    return values


def _follow_gradient(state: State, gradient: Tensor) -> None:
    """Update L and R, and now and then their bases."""
    step = int(state["step"])
    refresh_is_due = step % REFRESH_STEPS == 0 or step in EARLY_REFRESHES
    for side, factor in (("rows", gradient), ("columns", gradient.mT)):
        if f"{side}_basis" in state:
            state[f"{side}_statistics"].baddbmm_(factor, factor.mT, beta=STATISTICS_DECAY)
            if refresh_is_due:
                _refresh_basis(state, side)


def _refresh_basis(state: State, side: str) -> None:
    """Adam's moments follow the basis: M as a vector does, and V as if its entries had no correlations."""
    old = state[f"{side}_basis"]
    new = _subspace_iteration(state[f"{side}_statistics"], old)
    state[f"{side}_basis"] = new

    change = old.mT @ new
    if side == "rows":
        state["mean"] = change.mT @ state["mean"]
        state["square"] = change.square().mT @ state["square"]
    else:
        state["mean"] = state["mean"] @ change
        state["square"] = state["square"] @ change.square()


def _subspace_iteration(statistics: Tensor, basis: Tensor) -> Tensor:  # each [matrices, size, size]
    """One step towards the eigenvectors of S: the columns of S Q, by falling qᵀ S q, made orthonormal."""
    image = statistics @ basis
    eigenvalues = (basis * image).sum(1, keepdim=True)
    order = eigenvalues.argsort(dim=2, descending=True, stable=True)
    image = image.take_along_dim(order, dim=2)
    # In float64, since the eigenvalues span more than float32 resolves and its QR then crawls through denormals.
    orthonormal = torch.linalg.qr(image.double()).Q
    return orthonormal.to(basis.dtype).contiguous()
