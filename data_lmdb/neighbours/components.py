"""The connected parts of a periodic graph."""

from typing import NamedTuple

import numpy as np


class Components(NamedTuple):
    label: np.ndarray  # [nodes] each node's part, numbered in the order of their first nodes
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
    winds = np.zeros(nodes, dtype=bool)
    periodic = shift.shape[1] > 0
    while len(first):
        low, high = np.minimum(first, second), np.maximum(first, second)
        parent = np.arange(nodes)
        np.minimum.at(parent, high, low)
        if periodic:
            step = np.zeros_like(image)  # the cells from each node's parent to it
            used = np.flatnonzero((parent[high] == low) & (low < high))
            step[high[used]] = shift[used] * np.sign(second[used] - first[used])[:, None]
        while ((grandparent := parent[parent]) != parent).any():
            if periodic:
                step += step.take(parent, axis=0)
            parent = grandparent

        # From here on the edges join parts, each of which stands at its root.
        first_part, second_part = parent[first], parent[second]
        closed = first_part == second_part
        if periodic:
            image += step.take(root, axis=0)
            shift = shift + step.take(first, axis=0) - step.take(second, axis=0)
            winds[first_part[closed & ((shift[:, 0] | shift[:, 1] | shift[:, 2]) != 0)]] = True
        (remaining,) = (~closed).nonzero()
        root, first, second, shift = parent[root], first_part[remaining], second_part[remaining], shift[remaining]

    is_root = root == np.arange(nodes)
    label = (is_root.cumsum() - 1)[root]
    endless = np.zeros(np.count_nonzero(is_root), dtype=bool)
    endless[label[winds]] = True
    return Components(label, image, endless)
