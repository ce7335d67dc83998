"""Write a file whole or not at all, and keep other processes out of a folder."""

import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from data_lmdb import InputError

PARTIAL = ".partial"


def write_whole(path: str | Path, content: bytes) -> None:
    """Written aside and renamed, so that a kill or a full disk leaves the previous file as it was."""
    partial = Path(f"{path}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def claim(log: Path, stack: ExitStack) -> None:
    """Make a run's log and its folder, and lock the log until `stack` closes."""
    log.parent.mkdir(parents=True, exist_ok=True)
    lock = stack.enter_context(log.open("ab"))
    with suppress(OSError):  # some cluster file systems have no locks
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is running in {log.parent}. Choose another --out.") from None
