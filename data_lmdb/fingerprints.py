"""A short text that changes when the structures of a data set, or their order, change."""

import hashlib
from collections.abc import Iterator, Sequence

from data_lmdb.dataset import Dataset
from data_lmdb.opening import AdjustedDataset
from data_lmdb.records import encode
from data_lmdb.structure import Structure
from data_lmdb.views import Subset


def fingerprint(data: Sequence[Structure]) -> str:
    """Reads no shard, and survives moving or copying a folder. A file and the shards made from it differ."""
    digest = hashlib.sha256()
    for part in _parts(data):
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.hexdigest()


def _parts(data: Sequence[Structure]) -> Iterator[bytes]:
    if isinstance(data, Subset):
        yield from (b"subset", (data.indices % max(len(data.data), 1)).astype("<i8").tobytes())
        yield from _parts(data.data)
    elif isinstance(data, AdjustedDataset):
        yield from (b"adjusted", repr((data.options.ignore_cell, sorted(data.options.relative_to))).encode())
        yield from _parts(data.dataset)
    elif isinstance(data, Dataset):
        # The identity covers the records; a file's SHA-256 also depends on the page size of the machine that wrote it.
        yield from (b"shards", *(shard.identity.encode() for shard in data.manifest.shards))
    else:
        yield from map(encode, data)
