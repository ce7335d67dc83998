"""A folder of shards as a sequence of structures."""

import os
from bisect import bisect_right
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import lmdb
import numpy as np

from data_lmdb.batch import Batch
from data_lmdb.errors import InputError
from data_lmdb.labels import weight_keys_among
from data_lmdb.options import SOURCE_UNIT, SUBTRACTED, ReadOptions, subtracted_keys
from data_lmdb.store.handles import ShardFile, fetch, fetch_many, release
from data_lmdb.store.manifest import Manifest, ShardEntry
from data_lmdb.store.records import decode, decode_batch
from data_lmdb.store.sets import LazyStructures
from data_lmdb.store.shard import SIZES_KEY, file_sha256, record_key
from data_lmdb.store.summary import Summary
from data_lmdb.structure import Structure

_READ_ERRORS = (InputError, lmdb.Error, OSError)


class Dataset(LazyStructures):
    """The structures in a `folder` that `prepare` or `write_shards` wrote.

    It opens without reading a record. It holds no handle itself, so it can be pickled or inherited by a fork.
    """

    def __init__(self, folder: str | Path) -> None:
        self.manifest = Manifest.read(Path(folder))
        self.folder = Path(folder).resolve()
        # Reading ahead fills a cold page cache several times sooner, but is wasted where the cache cannot keep it.
        read_ahead = sum(entry.size for entry in self.manifest.shards) < memory_bytes() / 2
        self._shards = [_find_shard(self.folder, entry, read_ahead) for entry in self.manifest.shards]
        self._starts = [0, *accumulate(entry.structures for entry in self.manifest.shards)]
        self._weighted = bool(weight_keys_among(tuple(self.metadata_keys())))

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
        wanted = indices.tolist()
        try:
            return decode_batch(self._records(wanted), self._weighted)
        except _READ_ERRORS as error:
            for index in wanted:  # one by one, for an error that names the structure
                self[index]
            raise InputError(f"Reading {self.folder} failed ({error}). Check its file system.") from None

    def _records(self, indices: list[int]) -> list[bytes]:
        """With one transaction for each shard."""
        count = len(self)
        by_shard: dict[int, list[int]] = {}
        for index in indices:
            if not -count <= index < count:
                raise IndexError(f"Index {index} is outside these {count} structures.")
            number = bisect_right(self._starts, index % count) - 1
            by_shard.setdefault(number, []).append(index)
        records: dict[int, bytes] = {}
        for number, group in by_shard.items():
            start = self._starts[number]
            keys = [record_key(index % count - start) for index in group]
            records.update(zip(group, fetch_many(self._shards[number], keys), strict=True))
        return [records[index] for index in indices]

    def fingerprint_parts(self, labels: Collection[str]) -> list[bytes]:
        """The shards' identities. A file's SHA-256 would also depend on the page size of the machine that wrote it."""
        return [b"shards", *(entry.identity.encode() for entry in self.manifest.shards)]

    def metadata_keys(self) -> Collection[str]:
        """From the manifest."""
        return self.manifest.summary.metadata_keys.keys()

    def reading(self) -> ReadOptions:
        """The manifest's options, with what the structures' metadata tells of those that it lacks."""
        reading = self.manifest.reading
        summary = self.manifest.summary
        relative_energies = summary.metadata_keys.get(SUBTRACTED, 0)
        if not reading.relative_to and relative_energies >= max(summary.labelled["energy"], 1):
            reading = replace(reading, relative_to=next(filter(None, map(subtracted_keys, self))))
        if self.manifest.version == 1 and SOURCE_UNIT in summary.metadata_keys:
            unit = next(each.metadata[SOURCE_UNIT] for each in self if SOURCE_UNIT in each.metadata)
            reading = replace(reading, energy_unit=str(unit))
        return reading

    def dropped(self) -> Mapping[str, int]:
        """From the manifest."""
        return self.manifest.summary.dropped

    def summary(self) -> Summary:
        """The manifest's, unless that is of version 1 and so may have counted placeholders as labels."""
        if self.manifest.version == 1 and self._weighted:
            return super().summary()
        return deepcopy(self.manifest.summary)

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
    """The physical memory of this machine."""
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
