"""One LMDB file of records: its keys, and writing it within a bound."""

import hashlib
from array import array
from pathlib import Path

import lmdb
import numpy as np

from data_lmdb.store.manifest import ShardEntry

IDENTITY_KEY, SIZES_KEY = b"identity", b"sizes"  # both sort after every record
_TRANSACTION_BYTES = 16 * 2**20
_SPARE_PAGES = 16  # for the tree's inner pages and the copies that a transaction makes


def record_key(index: int) -> bytes:
    """Big-endian, so that LMDB's order of keys is that of the records."""
    return index.to_bytes(8, "big")


def file_sha256(path: Path) -> str:
    """As hexadecimal text."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ShardWriter:
    """Fills a new file at `path` with records, up to `max_bytes`."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path, self._max_bytes = path, max_bytes
        self._environment = lmdb.open(str(path), subdir=False, lock=False, sync=False, mode=0o666)
        self._page_bytes = self._environment.stat()["psize"]
        self._sizes = array("I")
        self._identity = hashlib.sha256()
        self._pending: list[tuple[bytes, bytes]] = []
        self._pending_bytes = self._written_bytes = 0

    def add(self, record: bytes, atoms: int) -> bool:
        """Store a record, unless the file could outgrow its bound. The first record is always stored."""
        cost = 2 * len(record) + 128  # LMDB may leave a page half empty
        if self._pending_bytes > _TRANSACTION_BYTES or self._worst_size() + cost > self._max_bytes:
            self._flush()
            if self._sizes and self._worst_size() + cost > self._max_bytes:
                return False
        self._pending.append((record_key(len(self._sizes)), record))
        self._pending_bytes += cost
        self._sizes.append(atoms)
        self._identity.update(record[:4])  # its checksum
        return True

    def finish(self) -> ShardEntry:
        """Put everything on the disk, close the file, and describe it for the manifest."""
        identity, sizes = self._identity.hexdigest(), np.array(self._sizes, dtype="<u4")
        self._pending += [(IDENTITY_KEY, identity.encode()), (SIZES_KEY, sizes.tobytes())]
        self._flush()
        self._environment.sync(True)
        self.close()
        return ShardEntry(
            file=self._path.name,
            structures=len(sizes),
            atoms=int(sizes.sum(dtype=np.int64)),
            size=self._path.stat().st_size,
            sha256=file_sha256(self._path),
            identity=identity,
        )

    def close(self) -> None:
        """Let go of the file, finished or not."""
        self._environment.close()

    def _worst_size(self) -> int:
        return self._written_bytes + self._pending_bytes + 4 * len(self._sizes) + _SPARE_PAGES * self._page_bytes

    def _flush(self) -> None:
        mebibytes = 2 * self._worst_size() // 2**20 + 1
        self._environment.set_mapsize(mebibytes * 2**20)
        with self._environment.begin(write=True) as transaction:
            transaction.cursor().putmulti(self._pending, append=True)
        self._pending, self._pending_bytes = [], 0
        self._written_bytes = (self._environment.info()["last_pgno"] + 1) * self._page_bytes
