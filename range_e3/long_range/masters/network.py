"""Solve (diag(μ) + Laplacian(g)) x = b over fragments: a network of conductances g, with each node grounded by μ.

Conductances span twenty orders of magnitude, so neither solver lets its result rest on the difference of two of them.
"""

from typing import Any, Protocol

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from scipy.sparse.linalg import SuperLU, splu
from torch import Tensor

from backbones.kernels.tape import refuse_recording
from data_lmdb import InputError, Links

LARGEST_DENSE_GROUP = 32  # fragments
MOST_DENSE_WORK = 2_000_000  # groups × largest_group³; beyond, a CPU is faster with the sparse solver
TOLERANCE = 1e-13  # of the sparse solver's error, in the network's energy norm
MOST_ITERATIONS = 5_000
COLUMNS = 8  # solved at a time, so that the vectors of a large group stay in the cache
STRONG_BRANCHES = 1.0  # for each fragment; with more, their loops fill the factors faster than linearly
TINY = np.finfo(np.float64).tiny  # in denominators, since a column of zeros has 0 / 0


class Network(Protocol):
    """The solver for one grounding μ and one set of conductances g."""

    def solve(self, sources: Tensor) -> Tensor:  # [fragments, columns] both, float64
        """x for the `sources` b. It is differentiable to any order, in the grounding and the conductances too."""


def is_dense(links: Links) -> bool:
    """Whether `links` are solved by torch alone, which a tape can record and a GPU's host need not wait for."""
    too_slow = links.seat.is_cpu and links.groups * links.largest_group**3 > MOST_DENSE_WORK
    return links.largest_group <= LARGEST_DENSE_GROUP and not too_slow


def build_network(
    grounding: Tensor,  # [fragments], positive
    conductance: Tensor,  # [links]
    first: Tensor,  # [links] the fragment at each end
    second: Tensor,  # [links]
    links: Links,
) -> Network:
    """The solver that suits the size of the groups of linked fragments."""
    if is_dense(links):
        return DenseNetwork(grounding, conductance, first, second, links)
    return SparseNetwork(grounding, conductance, first, second)


class DenseNetwork:
    """The inverse matrix of each group, Γ_AB = P_AB / μ_B.

    P_AB is the chance that a random walk from A ends at B, if it steps along links with the odds g and stops with the
    odds μ. Nodes are eliminated in turn (Grassmann, Taksar and Heyman, Oper. Res. 33, 1107, 1985).
    The arguments are those of `build_network`.
    """

    def __init__(self, grounding: Tensor, conductance: Tensor, first: Tensor, second: Tensor, links: Links) -> None:
        groups = links.groups
        size = links.largest_group
        self.seat = links.seat  # [fragments] group × size + place in the group

        entry = self.seat[first] * size + self.seat[second] % size  # of each link in [groups, size, size]
        one_way = conductance.new_zeros(groups * size * size).index_add(0, entry, conductance).view(groups, size, size)
        stepping = one_way + one_way.mT
        stopping = grounding.new_ones(groups * size).index_copy(0, self.seat, grounding).view(groups, size)

        ending = _odds_of_ending(stepping, stopping)
        self.inverse = ending / (ending.sum(2, keepdim=True) * stopping[:, None])

    def solve(self, sources: Tensor) -> Tensor:
        groups, size, _ = self.inverse.shape
        seated = sources.new_zeros(groups * size, sources.shape[1]).index_copy(0, self.seat, sources)
        solution = self.inverse @ seated.view(groups, size, -1)
        return solution.flatten(0, 1).index_select(0, self.seat)


def _odds_of_ending(
    stepping: Tensor,  # [groups, size, size] the odds of a step from A to B
    stopping: Tensor,  # [groups, size] the odds of a stop at A
) -> Tensor:  # [groups, size, size] P_AB, up to a factor for each row
    """Only sums and products of positive numbers occur, so no digit is lost however strong a link is."""
    _, size = stopping.shape
    # Row A holds the odds of a step to each B, and then of a stop at each B.
    odds = torch.cat([stepping, torch.diag_embed(stopping)], dim=2)
    all_but_one_column = 1 - torch.eye(size, 2 * size, dtype=odds.dtype, device=odds.device)
    for node, elsewhere in enumerate(all_but_one_column):
        leaving = odds[:, node] * elsewhere
        onwards = leaving / leaving.sum(1, keepdim=True)
        arriving = odds[:, :, node, None]
        odds = odds * elsewhere + arriving * onwards[:, None]  # a step to this node goes on from it
    return odds[:, :, size:]


class SparseNetwork:
    """Conjugate gradients on the host, for groups of any size. The arguments are those of `build_network`.

    All the links between two fragments make one branch. The strongest branches are solved exactly in each step.
    """

    def __init__(self, grounding: Tensor, conductance: Tensor, first: Tensor, second: Tensor) -> None:
        refuse_recording("the sparse solver runs in SciPy")
        self.grounding = grounding
        self.low, self.high, self.conductance = _branches(conductance, first, second, fragments=len(grounding))

        mu = grounding.detach().cpu().numpy()
        g = self.conductance.detach().cpu().numpy()
        self.mu = mu[:, None]
        # Laplacian(g) x = outflow @ (drop @ x): the difference of x along each branch, then the currents at each node.
        self.drop = _differences(self.low, self.high, fragments=len(mu))
        self.outflow = (self.drop.T @ diags_array(g)).tocsr()
        self.preconditioner = self._factorise(mu, g)

    def solve(self, sources: Tensor) -> Tensor:
        return _SparseSolve.apply(self, self.grounding, self.conductance, sources)

    def iterate(self, sources: np.ndarray) -> np.ndarray:  # [fragments, columns] both
        """x for the `sources` b, outside autograd. Each column has step lengths of its own."""
        solution = np.zeros_like(sources)
        residual = sources.copy()
        direction = self._precondition(residual)
        error = _column_dots(residual, direction)
        goal = TOLERANCE**2 * error
        for _ in range(MOST_ITERATIONS):
            if not (error > goal).any():
                return solution
            image = self.mu * direction + self.outflow @ (self.drop @ direction)
            step = error / (_column_dots(direction, image) + TINY)
            solution += step * direction
            residual -= step * image

            correction = self._precondition(residual)
            previous_error = error
            error = _column_dots(residual, correction)
            direction = correction + error / (previous_error + TINY) * direction
        raise InputError(f"The masters of {len(sources):,} linked fragments did not settle. Use a shorter reach.")

    def _factorise(self, mu: np.ndarray, g: np.ndarray) -> SuperLU:  # [fragments], [branches]
        """Of the matrix with the strong branches whole, and of the weak ones only the diagonal."""
        weak_count = max(len(g) - int(STRONG_BRANCHES * len(mu)), 0)
        weak, strong = np.split(np.argsort(g), [weak_count])
        diagonal = diags_array(mu + abs(self.outflow[:, weak]).sum(1))
        matrix = (diagonal + self.outflow[:, strong] @ self.drop[strong]).tocsc()
        return splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})

    def _precondition(self, residual: np.ndarray) -> np.ndarray:  # [fragments, columns] both
        return np.ascontiguousarray(self.preconditioner.solve(residual))


def _branches(conductance: Tensor, first: Tensor, second: Tensor, fragments: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each branch's lower fragment, its higher one, and the sum of its links' conductances."""
    link_codes = first.minimum(second) * fragments + first.maximum(second)
    codes, branch_of_link = link_codes.unique(return_inverse=True)
    summed = conductance.new_zeros(len(codes)).index_add(0, branch_of_link, conductance)
    low = codes // fragments
    high = codes % fragments
    carries_current = low < high  # one from a fragment to its own image does not
    return low[carries_current], high[carries_current], summed[carries_current]


def _differences(low: Tensor, high: Tensor, fragments: int) -> csr_array:  # [branches, fragments]
    """The matrix that takes x to x_low - x_high."""
    branches = len(low)
    signs = np.tile([1.0, -1.0], branches)
    columns = torch.stack([low, high], dim=1).flatten().cpu().numpy()
    row_starts = 2 * np.arange(branches + 1)
    return csr_array((signs, columns, row_starts), shape=(branches, fragments))


def _column_dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:  # [fragments, columns] both → [columns]
    return np.einsum("ij,ij->j", left, right)


class _SparseSolve(torch.autograd.Function):
    """x = A⁻¹ b. With λ = A⁻¹ x̄, the gradients are b̄ = λ and Ā = -λ xᵀ, since A is symmetric."""

    @staticmethod
    def forward(ctx: Any, network: SparseNetwork, grounding: Tensor, conductance: Tensor, sources: Tensor) -> Tensor:
        parts = sources.detach().cpu().split(COLUMNS, dim=1)
        solved = [network.iterate(part.contiguous().numpy()) for part in parts]
        solution = torch.from_numpy(np.hstack(solved)).to(sources.device)
        ctx.network = network
        ctx.save_for_backward(solution)
        return solution

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        network = ctx.network
        (solution,) = ctx.saved_tensors
        adjoint = network.solve(gradient)
        adjoint_drop = adjoint[network.low] - adjoint[network.high]
        solution_drop = solution[network.low] - solution[network.high]
        grounding_gradient = -(adjoint * solution).sum(1)
        conductance_gradient = -(adjoint_drop * solution_drop).sum(1)
        return None, grounding_gradient, conductance_gradient, adjoint
