"""Solve (diag(μ) + Laplacian(g)) x = b over fragments: a network of conductances g, with each node grounded by μ.

Conductances span twenty orders of magnitude, so neither solver lets its result rest on the difference of two of them.
"""

from typing import Any, Protocol

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from scipy.sparse.linalg import splu
from torch import Tensor

from backbones.kernels.tape import refuse_recording
from data_lmdb import InputError, Links

LARGEST_DENSE_GROUP = 32  # fragments
MOST_DENSE_WORK = 2_000_000  # groups × largest_group³; beyond, a CPU is faster with the sparse solver
TOLERANCE = 1e-13  # of the sparse solver's error, in the network's energy norm
MOST_ITERATIONS = 5_000
COLUMNS = 8  # solved at a time, so that the vectors of a large group stay in the cache
STRONG_EDGES = 1.0  # for each fragment; with more, their loops fill the factors faster than linearly


class Network(Protocol):
    def solve(self, sources: Tensor) -> Tensor:  # [fragments, columns] both, float64
        """Differentiable to any order, in the grounding and the conductances too."""


def is_dense(links: Links) -> bool:
    """Whether the network is solved by torch alone, which a tape can record and a GPU's host need not wait for."""
    too_slow = links.seat.is_cpu and links.groups * links.largest_group**3 > MOST_DENSE_WORK
    return links.largest_group <= LARGEST_DENSE_GROUP and not too_slow


def build_network(
    grounding: Tensor,  # [fragments], positive
    conductance: Tensor,  # [links]
    first: Tensor,  # [links] the fragment at each end
    second: Tensor,  # [links]
    links: Links,
) -> Network:
    if is_dense(links):
        return DenseNetwork(grounding, conductance, first, second, links)
    return SparseNetwork(grounding, conductance, first, second)


class DenseNetwork:
    """The inverse matrix of each group, Γ_AB = P_AB / μ_B.

    P_AB is the chance that a random walk from A ends at B, if it steps along links with the odds g and stops with the
    odds μ. Nodes are eliminated in turn (Grassmann, Taksar and Heyman, Oper. Res. 33, 1107, 1985).
    """

    def __init__(self, grounding: Tensor, conductance: Tensor, first: Tensor, second: Tensor, links: Links) -> None:
        groups, size, self.seat = links.groups, links.largest_group, links.seat
        entry = self.seat[first] * size + self.seat[second] % size
        one_way = conductance.new_zeros(groups * size * size).index_add(0, entry, conductance).view(groups, size, size)
        stopping = grounding.new_ones(groups * size).index_copy(0, self.seat, grounding).view(groups, size)
        # Row A holds the odds of a step to each B, and then of a stop at each B.
        odds = torch.cat([one_way + one_way.mT, torch.diag_embed(stopping)], dim=2)

        for node, elsewhere in enumerate(1 - torch.eye(size, 2 * size, dtype=odds.dtype, device=odds.device)):
            leaving = odds[:, node] * elsewhere
            onwards = leaving / leaving.sum(1, keepdim=True)
            odds = odds * elsewhere + odds[:, :, node, None] * onwards[:, None]  # a step to this node goes on from it

        ending = odds[:, :, size:]
        self.inverse = ending / (ending.sum(2, keepdim=True) * stopping[:, None])

    def solve(self, sources: Tensor) -> Tensor:
        groups, size, _ = self.inverse.shape
        seated = sources.new_zeros(groups * size, sources.shape[1]).index_copy(0, self.seat, sources)
        return (self.inverse @ seated.view(groups, size, -1)).flatten(0, 1).index_select(0, self.seat)


class SparseNetwork:
    """Conjugate gradients on the host, for groups of any size. The strongest edges are solved exactly in each step."""

    def __init__(self, grounding: Tensor, conductance: Tensor, first: Tensor, second: Tensor) -> None:
        refuse_recording("the sparse solver runs in SciPy")
        count = len(grounding)
        # All the links between two fragments make one edge.
        edges, edge_of_link = (first.minimum(second) * count + first.maximum(second)).unique(return_inverse=True)
        summed = conductance.new_zeros(len(edges)).index_add(0, edge_of_link, conductance)
        low, high = edges // count, edges % count
        self.low, self.high, self.conductance = low[low < high], high[low < high], summed[low < high]
        self.grounding = grounding

        mu, g = grounding.detach().cpu().numpy(), self.conductance.detach().cpu().numpy()
        ends = torch.stack([self.low, self.high], dim=1).flatten().cpu().numpy()
        # Laplacian(g) x = outflow @ (drop @ x): the difference of x along each edge, then the currents at each node.
        self.drop = csr_array((np.tile([1.0, -1.0], len(g)), ends, 2 * np.arange(len(g) + 1)), (len(g), count))
        self.outflow = (self.drop.T @ diags_array(g)).tocsr()
        self.mu = mu[:, None]

        # The preconditioner keeps the strong edges whole, and of the weak ones only the diagonal.
        weak, strong = np.split(np.argsort(g), [max(len(g) - int(STRONG_EDGES * count), 0)])
        diagonal = diags_array(mu + abs(self.outflow[:, weak]).sum(1))
        nearly = (diagonal + self.outflow[:, strong] @ self.drop[strong]).tocsc()
        self.factors = splu(nearly, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})

    def solve(self, sources: Tensor) -> Tensor:
        return _SparseSolve.apply(self, self.grounding, self.conductance, sources)

    def iterate(self, sources: np.ndarray) -> np.ndarray:  # [fragments, columns] both
        def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return np.einsum("ij,ij->j", left, right)

        tiny = np.finfo(np.float64).tiny  # a column of zeros has 0 / 0
        solution, residual = np.zeros_like(sources), sources.copy()
        direction = np.ascontiguousarray(self.factors.solve(residual))
        error = dot(residual, direction)
        goal = TOLERANCE**2 * error
        for _ in range(MOST_ITERATIONS):
            if not (error > goal).any():
                return solution
            image = self.mu * direction + self.outflow @ (self.drop @ direction)
            step = error / (dot(direction, image) + tiny)
            solution += step * direction
            residual -= step * image
            correction = np.ascontiguousarray(self.factors.solve(residual))
            previous, error = error, dot(residual, correction)
            direction = correction + error / (previous + tiny) * direction
        raise InputError(f"The masters of {len(sources):,} linked fragments did not settle. Use a shorter reach.")


class _SparseSolve(torch.autograd.Function):
    """x = A⁻¹ b. With λ = A⁻¹ x̄, the gradients are b̄ = λ and Ā = -λ xᵀ, since A is symmetric."""

    @staticmethod
    def forward(ctx: Any, network: SparseNetwork, grounding: Tensor, conductance: Tensor, sources: Tensor) -> Tensor:
        parts = [network.iterate(part.contiguous().numpy()) for part in sources.detach().cpu().split(COLUMNS, dim=1)]
        solution = torch.from_numpy(np.hstack(parts)).to(sources.device)
        ctx.network = network
        ctx.save_for_backward(solution)
        return solution

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        network, (x,) = ctx.network, ctx.saved_tensors
        adjoint = network.solve(gradient)
        drops = (adjoint[network.low] - adjoint[network.high]) * (x[network.low] - x[network.high])
        return None, -(adjoint * x).sum(1), -drops.sum(1), adjoint
