"""One LMDB handle per file and process: lmdb refuses a second, and an inherited one must not be used."""

import os
import threading
from pathlib import Path
from typing import NamedTuple

import lmdb

from data_lmdb.errors import InputError
from data_lmdb.store.shard import IDENTITY_KEY

MAX_OPEN_SHARDS = 256  # per process, well within the usual limit of 1,024 open files


class ShardFile(NamedTuple):
    """A shard as it was when its folder was opened."""

    path: str
    size: int  # bytes
    identity: str
    modified: int  # ns; a file that is restored in place gets a new handle
    read_ahead: bool


class _Handle(NamedTuple):
    environment: lmdb.Environment
    inode: tuple[int, int]


_handles: dict[ShardFile, _Handle] = {}
# Per process, because a child inherits a lock in whatever state a thread of its parent left it.
_locks: dict[int, threading.Lock] = {}


def fetch(shard: ShardFile, key: bytes) -> bytes:
    """The value under a key; empty if there is none."""
    return fetch_many(shard, [key])[0]


def fetch_many(shard: ShardFile, keys: list[bytes]) -> list[bytes]:
    """As `fetch` for each key, in one transaction."""
    with _process_lock():
        handle = _handles.get(shard) or _open(shard)
        with handle.environment.begin() as transaction:
            return [transaction.get(key) or b"" for key in keys]


def release(shard: ShardFile) -> None:
    """Close this process's handle of a shard, if it has one."""
    with _process_lock():
        if shard in _handles:
            _close(shard)


def _process_lock() -> threading.Lock:
    process = os.getpid()
    if process in _locks:
        return _locks[process]
    lock = _locks.setdefault(process, threading.Lock())
    with lock:
        ancestors = set(_locks) - {process}
        if ancestors:  # this is a fork, so every handle is an inherited one
            for shard in list(_handles):
                _close(shard)
        for ancestor in ancestors:
            del _locks[ancestor]
    return lock


def _open(shard: ShardFile) -> _Handle:
    status = Path(shard.path).stat()
    # Reading past the end of a mapped file would kill the process with a bus error.
    if status.st_size != shard.size:
        raise InputError("its size has changed since the folder was opened")
    inode = (status.st_dev, status.st_ino)
    for other, handle in list(_handles.items()):
        if other.path == shard.path or handle.inode == inode:
            _close(other)
    if len(_handles) >= MAX_OPEN_SHARDS:
        _close(next(iter(_handles)))

    environment = lmdb.open(shard.path, subdir=False, readonly=True, lock=False, readahead=shard.read_ahead)
    try:
        with environment.begin() as transaction:
            if transaction.get(IDENTITY_KEY) != shard.identity.encode():
                raise InputError("it is not the shard that the manifest lists")
    except BaseException:
        environment.close()
        raise
    _handles[shard] = _Handle(environment, inode)
    return _handles[shard]


def _close(shard: ShardFile) -> None:
    _handles.pop(shard).environment.close()
