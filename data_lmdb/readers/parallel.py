"""A map over processes that keeps the order and holds one item per process."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from data_lmdb.errors import InputError
from data_lmdb.processes import CONTEXT, follow_parent, stop_signals_held

Item = TypeVar("Item")
Result = TypeVar("Result")


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """`function` of each item, by so many processes; 1 means this one.

    Each worker has a pipe of its own, since a pool's shared one hangs if a writer is killed.
    """
    if workers == 1:
        yield from map(function, items)
        return
    with ExitStack() as stack:
        idle = [stack.enter_context(_worker(function)) for _ in range(workers)]
        busy: deque[Connection] = deque()
        for item in items:
            if idle:
                pipe, ready = idle.pop(), []
            else:
                pipe = busy.popleft()
                ready = [_receive(pipe)]
            with _worker_alive():
                pipe.send(item)
            busy.append(pipe)
            yield from ready  # after sending, so that the worker is busy while its result is used
        yield from map(_receive, busy)


@contextmanager
def _worker(function: Callable[[Any], Any]) -> Iterator[Connection]:
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=_serve, args=(function, theirs, os.getpid()))
    with ours, ExitStack() as stack:
        with theirs, stop_signals_held():
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield ours


def _serve(function: Callable[[Any], Any], pipe: Connection, parent: int) -> None:
    follow_parent(parent)
    while True:
        try:
            result = function(pipe.recv())
        except InputError as error:
            result = error
        pipe.send(result)


def _receive(pipe: Connection) -> Any:
    with _worker_alive():
        result = pipe.recv()
    if isinstance(result, InputError):
        raise result
    return result


@contextmanager
def _worker_alive() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise InputError("A worker process ended early, perhaps for lack of memory. Try fewer workers.") from None
