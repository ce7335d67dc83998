"""A folder of shards as a sequence of structures."""

import os
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import lmdb
import numpy as np

from data_lmdb.batch import Batch
from data_lmdb.errors import InputError
from data_lmdb.handles import ShardFile, fetch, fetch_many, release
from data_lmdb.manifest import Manifest, ShardEntry
from data_lmdb.records import decode, decode_batch
from data_lmdb.shard import SIZES_KEY, file_sha256, record_key
from data_lmdb.structure import Structure
from data_lmdb.views import LazyStructures

_READ_ERRORS = (InputError, lmdb.Error, OSError)


class Dataset(LazyStructures):
    """Opens without reading a record. It holds no handle itself, so it can be pickled or inherited by a fork."""

    def __init__(self, folder: str | Path) -> None:
        self.manifest = Manifest.read(Path(folder))
        self.folder = Path(folder).resolve()
        # Reading ahead fills a cold page cache several times sooner, but is wasted where the cache cannot keep it.
        fits = sum(entry.size for entry in self.manifest.shards) < memory_bytes() / 2
        self._shards = [_find_shard(self.folder, entry, fits) for entry in self.manifest.shards]
        self._starts = [0, *accumulate(entry.structures for entry in self.manifest.shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def _load(self, index: int) -> Structure:
        number = bisect_right(self._starts, index) - 1
        try:
            return decode(fetch(self._shards[number], record_key(index - self._starts[number])))
        except _READ_ERRORS as error:
            raise _damaged(self._shards[number].path, f"structure {index}: {error}") from None

    def batch(self, indices: np.ndarray) -> Batch:
        """The collated structures at these indices, decoded straight from their records."""
        count, wanted = len(self), indices.tolist()
        by_shard: dict[int, list[int]] = {}
        for index in wanted:
            if not -count <= index < count:
                raise IndexError(f"Index {index} is outside these {count} structures.")
            by_shard.setdefault(bisect_right(self._starts, index % count) - 1, []).append(index)
        records: dict[int, bytes] = {}
        try:
            for number, group in by_shard.items():
                keys = [record_key(index % count - self._starts[number]) for index in group]
                records.update(zip(group, fetch_many(self._shards[number], keys), strict=True))
            return decode_batch([records[index] for index in wanted])
        except _READ_ERRORS as error:
            for index in wanted:  # one by one, for an error that names the shard and the structure
                self._load(index % count)
            raise InputError(f"Reading {self.folder} failed ({error}). Check its file system.") from None

    def sizes(self) -> np.ndarray:  # [structures]
        """The atom count of every structure, without decoding any."""
        parts = []
        for shard, entry in zip(self._shards, self.manifest.shards, strict=True):
            try:
                stored = fetch(shard, SIZES_KEY)
                if len(stored) != 4 * entry.structures or np.frombuffer(stored, "<u4").sum() != entry.atoms:
                    raise InputError("its atom counts differ from the manifest")
            except _READ_ERRORS as error:
                raise _damaged(shard.path, str(error)) from None
            parts.append(np.frombuffer(stored, "<u4"))
        return np.concatenate(parts, dtype=np.int64)

    def verify(self) -> None:
        """Read every shard in full and compare it with its checksum."""
        for shard, entry in zip(self._shards, self.manifest.shards, strict=True):
            try:
                if file_sha256(Path(shard.path)) != entry.sha256:
                    raise InputError("its SHA-256 differs from the manifest")
            except _READ_ERRORS as error:
                raise _damaged(shard.path, str(error)) from None

    def close(self) -> None:
        """Let go of the files; the next read opens them again."""
        for shard in self._shards:
            release(shard)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _find_shard(folder: Path, entry: ShardEntry, read_ahead: bool) -> ShardFile:
    path = folder / entry.file
    if not path.is_file():
        raise InputError(f"The shard {path} is missing. Copy the whole folder, or prepare it again.")
    status = path.stat()
    if status.st_size != entry.size:
        raise _damaged(str(path), f"it has {status.st_size:,} bytes, not {entry.size:,}")
    return ShardFile(str(path), entry.size, entry.identity, status.st_mtime_ns, read_ahead)


def _damaged(path: str, cause: str) -> InputError:
    return InputError(f"The shard {path} is damaged or unreadable ({cause}). Copy or prepare the folder again.")
