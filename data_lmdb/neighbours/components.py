"""The connected parts of a periodic graph."""

from typing import NamedTuple

import numpy as np


class Components(NamedTuple):
    """The parts of a graph."""

    of_node: np.ndarray  # [nodes] each node's part, numbered in the order of their first nodes
    image: np.ndarray  # [nodes, axes] whole cells that bring each node beside those that it is joined to
    endless: np.ndarray  # [parts] whether some loop leads to another image, so that no such cells exist


def connected_components(
    nodes: int,
    first: np.ndarray,  # [edges]
    second: np.ndarray,  # [edges]
    shift: np.ndarray,  # [edges, axes] the image of `second` that an edge ends at; 3 axes, or none without a cell
) -> Components:
    """In each round every part joins its lowest neighbour, so the rounds are logarithmic in the number of nodes.

    SciPy's version knows no images, and its fixed cost is a tenth of a small molecule's forces.
    """
    root = np.arange(nodes)
    image = np.zeros((nodes, shift.shape[1]), dtype=np.int64)
    winds = np.zeros(nodes, dtype=bool)  # true at some node of each endless part
    periodic = shift.shape[1] > 0
    while len(first):
        low, high = np.minimum(first, second), np.maximum(first, second)
        parent = np.arange(nodes)
        np.minimum.at(parent, high, low)
        if periodic:
            step = np.zeros_like(image)  # the cells from each node's parent to it
            used = np.flatnonzero((parent[high] == low) & (low < high))
            step[high[used]] = shift[used] * np.sign(second[used] - first[used])[:, None]
        grandparent = parent[parent]
        while (grandparent != parent).any():  # each pass halves every path to a root
            if periodic:
                step += step.take(parent, axis=0)
            parent = grandparent
            grandparent = parent[parent]

        # From here on the edges join parts, each of which stands at its root.
        first_part, second_part = parent[first], parent[second]
        closed = first_part == second_part
        if periodic:
            image += step.take(root, axis=0)
            shift = shift + step.take(first, axis=0) - step.take(second, axis=0)
            crosses_a_face = (shift[:, 0] | shift[:, 1] | shift[:, 2]) != 0  # faster than `any` along short rows
            winds[first_part[closed & crosses_a_face]] = True
        (remaining,) = (~closed).nonzero()
        root = parent[root]
        first, second, shift = first_part[remaining], second_part[remaining], shift[remaining]

    is_root = root == np.arange(nodes)
    part_of_root = np.cumsum(is_root) - 1
    of_node = part_of_root[root]
    endless = np.zeros(np.count_nonzero(is_root), dtype=bool)
    endless[of_node[winds]] = True
    return Components(of_node, image, endless)
