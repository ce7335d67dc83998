"""One structure as bytes. Released shards depend on this layout, which docs/data.md spells out."""

import json
import struct
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from data_lmdb.batch import Batch, BatchArrays, batch_from_arrays
from data_lmdb.errors import InputError
from data_lmdb.labels import LABELS
from data_lmdb.structure import Metadata, Structure

_CHECKSUM = struct.Struct("<I")
_HEADER = struct.Struct("<IIIddd")  # flags, atoms, metadata bytes, energy, charge, spin
_COUNTS = struct.Struct("<IIII")  # the checksum, and the header as far as the metadata bytes
_HEADERS = np.dtype([("integers", "<u4", 4), ("reals", "<f8", 3)])  # the checksum and the header of many records
_BODY = _CHECKSUM.size + _HEADER.size  # 40, so the float64 arrays are aligned
_BLOCK_HEADER = struct.Struct("<II")  # the bytes of a label's name, and of its numbers

# The flags. The three lowest bits are pbc.
_ENERGY, _FORCES, _STRESS, _CELL, _BLOCKS = 8, 16, 32, 64, 128
_PBC_BITS = np.array([1, 2, 4])
_PBC_MASK = 0b111
_PBC = (np.arange(8)[:, None] & _PBC_BITS) > 0  # [the three bits, 3]
# These labels have a flag and a place of their own. Any other goes into a block that carries its name.
_FLAG_OF = {"energy": _ENERGY, "forces": _FORCES, "stress": _STRESS}
_HAS_FLAG = (np.array([*_FLAG_OF.values()])[:, None] & np.arange(256)) > 0  # [those labels, a record's flags]

_REAL_BYTES, _VECTOR_BYTES, _MATRIX_BYTES, _NUMBER_BYTES = 8, 24, 72, 2
_ZERO_MATRIX = bytes(_MATRIX_BYTES)
_JSON = json.JSONDecoder()  # `json.loads` would look for white space around every record's metadata


def encode(structure: Structure, other_labels: Collection[str] = LABELS) -> bytes:
    """The record of a structure. Beside energy, forces and stress it holds those of `other_labels` that are present."""
    flags = int(_PBC_BITS[structure.pbc].sum())
    blocks = b""
    for name, value in structure.labels.items():
        if name in _FLAG_OF:
            flags |= _FLAG_OF[name]
        elif name in other_labels:
            flags |= _BLOCKS
            blocks += _encode_block(name, value)
    rows = [array for array in (structure.positions, structure.forces, structure.stress) if array is not None]
    if structure.cell.any():
        flags |= _CELL
        rows.append(structure.cell)
    metadata = _encode_metadata(structure.metadata)
    energy = 0.0 if structure.energy is None else structure.energy
    content = b"".join(
        [
            _HEADER.pack(flags, len(structure.numbers), len(metadata), energy, structure.charge, structure.spin),
            np.concatenate(rows, dtype="<f8").tobytes(),
            structure.numbers.astype("<u2").tobytes(),
            blocks,
            metadata,
        ]
    )
    return _CHECKSUM.pack(zlib.crc32(content)) + content


def decode(record: bytes) -> Structure:
    """A structure that owns writable arrays."""
    flags, atoms, metadata_bytes = _checked_counts(record)
    energy, charge, spin = _HEADER.unpack_from(record, _CHECKSUM.size)[3:]
    # Positions, forces, stress and cell are consecutive rows of three numbers.
    stress_row = 2 * atoms if flags & _FORCES else atoms
    cell_row = stress_row + 3 if flags & _STRESS else stress_row
    row_count = cell_row + 3 if flags & _CELL else cell_row
    rows = np.frombuffer(record, "<f8", 3 * row_count, _BODY).reshape(row_count, 3).copy()
    numbers_start = _BODY + rows.nbytes
    metadata_start = len(record) - metadata_bytes

    other_labels: dict[str, Any] = {}
    if flags & _BLOCKS:
        for name, numbers in _blocks(record, numbers_start + _NUMBER_BYTES * atoms, metadata_start):
            value = np.frombuffer(numbers, "<f8").reshape(LABELS[name].full_shape(atoms))
            other_labels[name] = value.copy() if value.shape else value.item()
    return Structure(
        numbers=np.frombuffer(record, "<u2", atoms, numbers_start).astype(np.int64),
        positions=rows[:atoms],
        cell=rows[cell_row:] if flags & _CELL else np.zeros((3, 3)),
        pbc=_PBC[flags & _PBC_MASK].copy(),
        energy=energy if flags & _ENERGY else None,
        forces=rows[atoms:stress_row] if flags & _FORCES else None,
        stress=rows[stress_row:cell_row] if flags & _STRESS else None,
        charge=charge,
        spin=spin,
        metadata=_JSON.raw_decode(record[metadata_start:].decode())[0] if metadata_bytes else {},
        **other_labels,
    )


def decode_batch(records: list[bytes], weighted: bool) -> Batch:
    """The same as collating the decoded records, but with one array per field and none per record.

    Their metadata is parsed only if they are `weighted`, which means that some may state a weight.
    """
    positions, forces, stresses, cells, numbers = [], [], [], [], []
    blocks: dict[str, dict[int, bytes]] = {}  # by label, and by the index of the record
    metadata = []
    for index, record in enumerate(records):
        flags, atoms, metadata_bytes = _checked_counts(record)
        vector_bytes = _VECTOR_BYTES * atoms
        at = _BODY + vector_bytes
        positions.append(record[_BODY:at])
        if flags & _FORCES:
            forces.append(record[at : at + vector_bytes])
            at += vector_bytes
        else:
            forces.append(bytes(vector_bytes))
        if flags & _STRESS:
            stresses.append(record[at : at + _MATRIX_BYTES])
            at += _MATRIX_BYTES
        else:
            stresses.append(_ZERO_MATRIX)
        if flags & _CELL:
            cells.append(record[at : at + _MATRIX_BYTES])
            at += _MATRIX_BYTES
        else:
            cells.append(_ZERO_MATRIX)
        numbers_end = at + _NUMBER_BYTES * atoms
        numbers.append(record[at:numbers_end])
        if flags & _BLOCKS:
            for name, block in _blocks(record, numbers_end, len(record) - metadata_bytes):
                blocks.setdefault(name, {})[index] = block
        if weighted:
            metadata.append(record[-metadata_bytes:] if metadata_bytes else b"{}")

    headers = _joined([record[:_BODY] for record in records], _HEADERS)
    _, all_flags, sizes, _ = headers["integers"].T.astype(np.int64, order="C")
    energy, charge, spin = headers["reals"].T.copy()
    arrays = BatchArrays(
        numbers=_joined(numbers, "<u2").astype(np.int64),
        positions=_joined(positions).reshape(-1, 3),
        sizes=sizes,
        cell=_joined(cells).reshape(-1, 3, 3),
        pbc=_PBC.take(all_flags & _PBC_MASK, axis=0),
        charge=charge,
        spin=spin,
    )
    labels = {"energy": energy, "forces": _joined(forces).reshape(-1, 3), "stress": _joined(stresses).reshape(-1, 3, 3)}
    present = _HAS_FLAG.take(all_flags, axis=1)
    if blocks:
        names = [name for name in LABELS if name in blocks]
        with_blocks = np.zeros((len(names), len(records)), dtype=bool)
        for row, name in enumerate(names):
            labels[name] = _joined_blocks(name, blocks[name], sizes.tolist())
            with_blocks[row, list(blocks[name])] = True
        present = np.concatenate([present, with_blocks])
    parsed = json.loads(b"[" + b",".join(metadata) + b"]") if weighted else []
    return batch_from_arrays(arrays, labels, present, parsed)


def _checked_counts(record: bytes) -> tuple[int, int, int]:
    """The flags, the number of atoms and the bytes of metadata, once the checksum has been compared."""
    if len(record) >= _BODY:
        checksum, flags, atoms, metadata_bytes = _COUNTS.unpack_from(record)
        if zlib.crc32(record[_CHECKSUM.size :]) == checksum:
            return flags, atoms, metadata_bytes
    raise InputError("a record is missing or fails its checksum")


def _joined(parts: list[bytes], dtype: np.dtype | str = "<f8") -> np.ndarray:
    return np.frombuffer(bytearray().join(parts), dtype)  # a bytearray, so that the result is writable


def _encode_block(name: str, value: Any) -> bytes:
    text = name.encode()
    numbers = np.asarray(value, "<f8").tobytes()
    return _BLOCK_HEADER.pack(len(text), len(numbers)) + text + numbers


def _blocks(record: bytes, start: int, end: int) -> Iterator[tuple[str, bytes]]:
    """The name and the numbers of each block between two offsets. A label that the table lacks is passed over."""
    while start < end:
        name_bytes, number_bytes = _BLOCK_HEADER.unpack_from(record, start)
        name_start = start + _BLOCK_HEADER.size
        numbers_start = name_start + name_bytes
        start = numbers_start + number_bytes
        name = record[name_start:numbers_start].decode()
        if name in LABELS:
            yield name, record[numbers_start:start]


def _joined_blocks(name: str, blocks: dict[int, bytes], sizes: list[int]) -> np.ndarray:  # [atoms or structures, ...]
    """One label of all records, with zeros for those that have no block of it."""
    label = LABELS[name]
    parts = [blocks.get(index) or bytes(_REAL_BYTES * label.size(atoms)) for index, atoms in enumerate(sizes)]
    return _joined(parts).reshape(-1, *label.shape)


def _encode_metadata(metadata: Metadata) -> bytes:
    plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in metadata.items()}
    for key, value in plain.items():
        is_scalar = isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value))
        if not (isinstance(key, str) and is_scalar):
            raise InputError(f"its metadata {key!r} is {value!r:.60}. Keep text, finite numbers and booleans only.")
    return json.dumps(plain, separators=(",", ":")).encode() if plain else b""
