"""Replay a function of a batch from CUDA graphs. A small batch takes a GPU less time than Python needs to launch it."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backbones.kernels.tape import Graph, Unrepeatable
from backbones.kernels.torch_private import tensors_in
from data_lmdb import Batch
from range_e3.inference.recordings import Recordings

logger = logging.getLogger(__name__)

TOLERANCE = 1e-3  # of a graph against the plain result; atomic sums round differently in each run


class Graphs:
    """A graph for each layout that keeps coming back, after `patience` plain calls. One thread may use it at a time.

    A new graph must give the plain result. If one does not, or cannot be captured, there is no graph from then on.
    """

    def __init__(self, patience: int) -> None:
        self.recordings = Recordings[Graph](patience)
        self.repeatable = True

    def __call__(self, function: Callable[..., Any], batch: Batch, *further: Tensor) -> Any:
        """`function(batch, *further)`. If it becomes another function, or its weights move, forget the recordings."""
        layout = batch.layout()
        graph = self.recordings.find(layout)
        if graph is not None:
            return graph([*batch.tensors(), *further])
        plain = function(batch, *further)
        if self.repeatable and self.recordings.is_due(layout) and is_finite(plain):
            try:
                self.recordings.keep(layout, self._checked_graph(function, batch, further, plain))
            except (Unrepeatable, RuntimeError) as reason:  # the second is a fault, or a lack of memory
                level = logging.DEBUG if isinstance(reason, Unrepeatable) else logging.WARNING
                logger.log(level, "This model runs without CUDA graphs: rightly, but more slowly. (%s)", reason)
                self.repeatable = False
                self.recordings.forget()
        return plain

    def _checked_graph(self, function: Callable[..., Any], batch: Batch, further: tuple, plain: Any) -> Graph:
        own_batch, own_further = batch.map(Tensor.clone), [tensor.clone() for tensor in further]
        sibling = next(iter(self.recordings.kept.values()), None)
        graph = Graph(lambda: function(own_batch, *own_further), [*own_batch.tensors(), *own_further], sibling)
        replayed = graph([*batch.tensors(), *further])
        for found, expected in zip(tensors_in(replayed), tensors_in(plain), strict=True):
            if not torch.dist(found, expected) <= TOLERANCE * (expected.norm() + 1):
                raise RuntimeError("a graph gave other results than the model")
        return graph


def is_finite(results: Any) -> bool:
    """Whether all tensors among the nested `results` are, so that a recording can be checked against them."""
    return all(part.isfinite().all() for part in tensors_in(results))
