"""A folder in which a run can stop and go on. Training, MD and the cells of a study all use it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data_lmdb import InputError, require_new_folder
from range_e3.runs.files import PARTIAL

LOCK = ".lock"


class InUse(InputError):
    """Another process holds the lock."""


class Content(str):
    """In a run's identity, the digest of an input. It means nothing to a reader, so no message shows it."""


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock file at `path`, or raise `InUse`. The system releases it when the process ends, however it ends."""
    # Without `flock`, a marker file would outlive a killed process and keep the run from continuing.
    lock = FileLock(path, timeout=0, fallback_to_soft=False)
    with suppress(OSError):  # some cluster file systems have no locks
        try:
            lock.acquire()
        except Timeout:
            raise InUse(f"Another process is running in {path.parent}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


class ResumableFolder:
    """It has a checkpoint, which is replaced whole, and a `log` of this name, which only grows."""

    starting_files: Sequence[str] = ()
    """Patterns of the files that a run writes before its first checkpoint."""

    def __init__(self, path: str | Path, log: str) -> None:
        self.path = Path(path)
        self.log = self.path / log
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.summary = self.path / "summary.json"

    def require_unused(self) -> None:
        """Refuse a folder that is not new or empty, unless it holds the traces of a run that ended before it saved."""
        log_is_empty = self.log.is_file() and self.log.stat().st_size == 0
        if not (log_is_empty and all(map(self._is_starting_file, self.path.iterdir()))):
            require_new_folder(self.path)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Make the folder and its log, and keep other processes out."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.log.open("ab").close()
        with locked(self.path / LOCK):
            yield

    def is_in_use(self) -> bool:
        """Whether a process has claimed it."""
        if not (self.path / LOCK).exists():
            return False
        with suppress(InUse), locked(self.path / LOCK):
            return False
        return True

    def require_same(self, stored: Mapping[str, Any], given: Mapping[str, Any], advice: str = "") -> None:
        """Refuse to continue unless all that decides the results is as it was.

        `stored` and `given` are the run's identity, then and now. A name that only `given` has is an option of a later
        release, and passes.
        """
        changes = []
        for name, before in stored.items():
            now = given.get(name)
            if now != before:
                changes.append(
                    f"it has another {name}" if isinstance(now, Content) else f"{name} was {before}, not {now}"
                )
        if changes:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(changes)}. Give the same to continue it, or choose another "
                f"--out. {advice}".strip()
            )

    def _is_starting_file(self, file: Path) -> bool:
        return any(map(file.match, (self.log.name, LOCK, f"*{PARTIAL}", *self.starting_files)))


def flushed_sizes(files: Sequence[Path]) -> list[int]:
    """The lengths of files that only grow, once they are on the disk. A checkpoint can then count on them."""
    sizes = []
    for path in files:
        size = path.stat().st_size if path.exists() else 0
        if size:
            with path.open("ab") as file:
                os.fsync(file.fileno())
        sizes.append(size)
    return sizes


def cut_back(files: Sequence[Path], sizes: Sequence[int]) -> None:
    """Drop what was written after a checkpoint, since it will be written again."""
    for path, size in zip(files, sizes, strict=True):
        if size and (not path.is_file() or path.stat().st_size < size):
            raise InputError(f"{path} is missing or has been shortened. Put it back, or choose another --out.")
    for path, size in zip(files, sizes, strict=True):
        with path.open("ab") as file:
            file.truncate(size)
