"""The matrices of all weights, sorted into stacks so that one batched product serves each stack."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from backbones.kernels.torch_private import copy_each

LONGEST_SIDE = 384  # a longer side keeps its own axes: its eigenvectors would cost more than they gain
LAUNCH_COST = 500_000_000  # the `Stack.cost` that takes a GPU about as long as the launches for one more stack
ALIGNMENT = 64  # elements; the rounding of a matrix product can depend on its operands' alignment


@dataclass(frozen=True, eq=False)
class Group:
    """The weights whose last two axes agree. A vector or a scalar counts as a matrix of one row.

    Args:
        number: Its name in a checkpoint, which is the number of weights in the groups before it.
        is_matrix: False for vectors and scalars.
        sources: The index of each element in the vector of all weights.
    """

    number: int
    is_matrix: bool
    sources: Tensor  # [matrices, rows, columns]

    def rotates(self, axis: int) -> bool:
        """Whether the rows (`axis` 1) or the columns (2) have a basis of their own."""
        return self.is_matrix and 1 < self.sources.shape[axis] <= LONGEST_SIDE

    @property
    def kind(self) -> tuple[bool, bool, bool]:
        """Only groups of one kind share a stack. A side of length 1 can join either way, as no basis changes it."""
        _, rows, columns = self.sources.shape
        return self.is_matrix, rows > LONGEST_SIDE, columns > LONGEST_SIDE


@dataclass(frozen=True, eq=False)
class Stack:
    """The matrices of `groups`, one group after another, padded with zeros below and to the right."""

    groups: list[Group]

    @property
    def shape(self) -> torch.Size:
        """[matrices, rows, columns]."""
        matrices, rows, columns = zip(*(group.sources.shape for group in self.groups), strict=True)
        return torch.Size([sum(matrices), max(rows), max(columns)])

    def rotates(self, axis: int) -> bool:
        """As `Group.rotates`, for any of the groups."""
        return any(group.rotates(axis) for group in self.groups)

    @property
    def cost(self) -> int:
        """The multiplications that take the stack into its bases, and that square each basis."""
        shape = self.shape
        sizes = [shape[axis] for axis in (1, 2) if self.rotates(axis)]
        return sum(shape.numel() * size + shape[0] * size**3 for size in sizes)

    def part(self, group: Group, values: Tensor, axes: tuple[int, int] = (1, 2)) -> Tensor:
        """A view of what belongs to `group`. With `axes` (1, 1), `values` has the shape [matrices, rows, rows]."""
        earlier = self.groups[: self.groups.index(group)]
        first = sum(len(other.sources) for other in earlier)
        shape = group.sources.shape
        return values[first : first + shape[0], : shape[axes[0]], : shape[axes[1]]]


class Stacking:
    """The stacks for `weights`, laid end to end in one packed vector.

    Without `pad`, each stack holds one shape. With it, shapes share a stack wherever that saves a GPU time.
    """

    def __init__(self, weights: Sequence[Tensor], pad: bool) -> None:
        self.pad = pad
        self.sizes = [weight.numel() for weight in weights]
        self.stacks = [Stack([group]) for group in _groups(weights)]
        if pad:
            self.stacks = _merged(self.stacks)
        self.lengths = [stack.shape.numel() + -stack.shape.numel() % ALIGNMENT for stack in self.stacks]

        places = torch.empty(sum(self.sizes), dtype=torch.int64)
        for stack, indices in zip(self.stacks, self.views(torch.arange(sum(self.lengths))), strict=True):
            for group in stack.groups:
                places[group.sources] = stack.part(group, indices)
        self.places = places.to(weights[0].device)  # [weights], in the packed vector
        self.starts = [int(of_weight[0]) for of_weight in places.split(self.sizes)]

    def views(self, packed: Tensor) -> list[Tensor]:  # [packed] → [matrices, rows, columns] for each stack
        """They share their memory with `packed`."""
        pieces = zip(self.stacks, packed.split(self.lengths), strict=True)
        return [piece[: stack.shape.numel()].view(stack.shape) for stack, piece in pieces]

    def pack(self, vector: Tensor, out: Tensor) -> None:  # [weights], [packed]
        """Write `vector` into `out`, whose padding stays as it is."""
        if self.pad:
            out.scatter_(0, self.places, vector)
        else:
            copy_each(self._slices(out), vector.split(self.sizes))

    def unpack(self, packed: Tensor, out: Tensor) -> None:  # [packed], [weights]
        """The inverse of `pack`."""
        if self.pad:
            torch.index_select(packed, 0, self.places, out=out)
        else:
            copy_each(out.split(self.sizes), self._slices(packed))

    def _slices(self, packed: Tensor) -> list[Tensor]:
        """Without padding, each weight is one slice, and the CPU copies those faster than it follows an index."""
        return [packed.narrow(0, start, size) for start, size in zip(self.starts, self.sizes, strict=True)]


def shaped_like(weights: Sequence[Tensor], vector: Tensor) -> list[Tensor]:
    """Views of `vector`, which has one element for each element of `weights`."""
    pieces = vector.split([weight.numel() for weight in weights])
    return [piece.view(weight.shape) for piece, weight in zip(pieces, weights, strict=True)]


def _groups(weights: Sequence[Tensor]) -> list[Group]:
    by_shape = defaultdict(list)
    for indices in shaped_like(weights, torch.arange(sum(weight.numel() for weight in weights))):
        by_shape[indices.shape[-2:]].append(indices)

    groups, number = [], 0
    for shape, members in by_shape.items():
        is_matrix = len(shape) == 2
        rows, columns = shape if is_matrix else (1, shape.numel())
        groups.append(Group(number, is_matrix, torch.cat([member.view(-1, rows, columns) for member in members])))
        number += len(members)
    return groups


def _merged(stacks: list[Stack]) -> list[Stack]:
    """Merge the two stacks that need the least padding, until the padding costs more than the launches it saves."""
    while True:
        pairs = [(one, other) for one, other in combinations(stacks, 2) if one.groups[0].kind == other.groups[0].kind]
        cheapest = min(pairs, key=_padding_cost, default=None)
        if cheapest is None or _padding_cost(cheapest) > LAUNCH_COST:
            return stacks
        one, other = cheapest
        stacks = [stack for stack in stacks if stack not in cheapest] + [Stack(one.groups + other.groups)]


def _padding_cost(pair: tuple[Stack, Stack]) -> int:
    one, other = pair
    return Stack(one.groups + other.groups).cost - one.cost - other.cost
