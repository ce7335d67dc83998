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
    shift: np.ndarray,  # [edges, axes] the image of `second` that an edge ends at; no axes if nothing is periodic
) -> Components:
    """In each round every part joins its lowest neighbour, so the rounds are logarithmic in the number of nodes.

    SciPy's version knows no images, and its fixed cost is a tenth of a small molecule's forces.
    """
    root = np.arange(nodes)
    image = np.zeros((nodes, shift.shape[1]), dtype=np.int64)
    winds = np.zeros(nodes, dtype=bool)
    while len(first):
        parent, step = _join_lowest_neighbours(nodes, first, second, shift)
        image += step.take(root, axis=0)
        root = parent[root]
        # The edges now join parts, each of which stands at its root.
        shift = shift + step.take(first, axis=0) - step.take(second, axis=0)
        first, second = parent[first], parent[second]
        closed = first == second
        for axis in shift.T:
            winds[first[closed & (axis != 0)]] = True
        remaining = np.flatnonzero(~closed)
        first, second, shift = first[remaining], second[remaining], shift[remaining]

    is_root = root == np.arange(nodes)
    label = (is_root.cumsum() - 1)[root]
    endless = np.zeros(np.count_nonzero(is_root), dtype=bool)
    endless[label[winds]] = True
    return Components(label, image, endless)


def _join_lowest_neighbours(
    nodes: int, first: np.ndarray, second: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:  # [nodes], [nodes, axes]
    """The node that a chain of lowest neighbours ends at, and the cells from there to each node."""
    low, high = np.minimum(first, second), np.maximum(first, second)
    parent = np.arange(nodes)
    np.minimum.at(parent, high, low)
    step = np.zeros((nodes, shift.shape[1]), dtype=np.int64)
    if step.size:
        used = np.flatnonzero((parent[high] == low) & (low < high))
        step[high[used]] = shift[used] * np.sign(second[used] - first[used])[:, None]
    while ((grandparent := parent[parent]) != parent).any():
        step += step.take(parent, axis=0)
        parent = grandparent
    return parent, step
