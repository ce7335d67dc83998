"""Build batches in the worker processes of a torch DataLoader."""

import os
from collections.abc import Callable, Generator, Iterable
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from data_lmdb.batch import Batch
from data_lmdb.errors import InputError
from data_lmdb.processes import CONTEXT, follow_parent, stop_signals_held


def build_in_workers(
    build: Callable[[np.ndarray], Batch], batches: Iterable[np.ndarray], workers: int
) -> Generator[Batch, None, None]:
    """`build` of each array of indices, in order, by so many processes. Closing the generator ends them."""
    task = _Task(build)
    loader = DataLoader(
        task,
        sampler=iter(batches),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        worker_init_fn=task.start,
        multiprocessing_context=CONTEXT,
        generator=torch.Generator(),  # or it draws the workers' seed from the global one
    )
    with stop_signals_held():
        results = iter(loader)
        # Also runs at exit, where multiprocessing would send SIGTERM in vain and then wait for ever.
        stop = Finalize(None, _stop, [results], exitpriority=100)
    try:
        for result in results:
            if isinstance(result, InputError):
                raise result
            yield result.map(torch.from_numpy)
    finally:
        stop()


class _Task(Dataset):
    def __init__(self, build: Callable[[np.ndarray], Batch]) -> None:
        self._build, self._parent = build, os.getpid()

    def start(self, worker: int) -> None:
        follow_parent(self._parent)

    def __getitem__(self, indices: np.ndarray) -> Batch | InputError:
        try:
            # Arrays go through a pipe. Each tensor would take a file in /dev/shm, which containers keep small.
            return self._build(indices).map(torch.Tensor.numpy)
        except InputError as error:
            return error  # torch puts a traceback into the message of one that is raised


def _unchanged(result: Any) -> Any:
    return result


def _stop(results: Any) -> None:
    results._shutdown_workers()
    for worker in results._workers:  # torch's last resort is SIGTERM, which they ignore
        worker.kill()
        worker.join()
