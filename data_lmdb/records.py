"""One structure as bytes. Released shards depend on this layout, which docs/data.md spells out."""

import json
import struct
import zlib

import numpy as np
import torch

from data_lmdb.batch import Batch
from data_lmdb.errors import InputError
from data_lmdb.structure import Structure

_CHECKSUM = struct.Struct("<I")
_HEADER = struct.Struct("<IIIddd")  # flags, atoms, metadata bytes, energy, charge, spin
_HEADERS = np.dtype([("integers", "<u4", 4), ("reals", "<f8", 3)])  # the checksum and the header of many records
_BODY = _CHECKSUM.size + _HEADER.size  # 40, so the float64 arrays are aligned
_ENERGY, _FORCES, _STRESS, _CELL = 8, 16, 32, 64  # flags; the three lowest bits are pbc
_PBC = (np.arange(8)[:, None] & [1, 2, 4]) > 0


def encode(structure: Structure) -> bytes:
    cell = structure.cell if structure.cell.any() else None
    optional = {_ENERGY: structure.energy, _FORCES: structure.forces, _STRESS: structure.stress, _CELL: cell}
    flags = int(structure.pbc @ [1, 2, 4]) + sum(flag for flag, value in optional.items() if value is not None)
    metadata = _encode_metadata(structure)
    scalars = (0.0 if structure.energy is None else structure.energy, structure.charge, structure.spin)
    reals = [array for array in (structure.positions, structure.forces, structure.stress, cell) if array is not None]
    content = b"".join(
        [
            _HEADER.pack(flags, len(structure.numbers), len(metadata), *scalars),
            np.concatenate(reals, dtype="<f8").tobytes(),
            structure.numbers.astype("<u2").tobytes(),
            metadata,
        ]
    )
    return _CHECKSUM.pack(zlib.crc32(content)) + content


def decode(record: bytes) -> Structure:
    """A structure that owns writable arrays."""
    _check(record)
    flags, atoms, metadata_bytes, energy, charge, spin = _HEADER.unpack_from(record, _CHECKSUM.size)
    stress_start = 2 * atoms if flags & _FORCES else atoms
    cell_start = stress_start + 3 if flags & _STRESS else stress_start
    rows = cell_start + 3 if flags & _CELL else cell_start
    reals = np.frombuffer(record, "<f8", 3 * rows, _BODY).reshape(rows, 3).copy()
    return Structure(
        numbers=np.frombuffer(record, "<u2", atoms, _BODY + reals.nbytes).astype(np.int64),
        positions=reals[:atoms],
        cell=reals[cell_start:] if flags & _CELL else np.zeros((3, 3)),
        pbc=_PBC[flags & 7].copy(),
        energy=energy if flags & _ENERGY else None,
        forces=reals[atoms:stress_start] if flags & _FORCES else None,
        stress=reals[stress_start:cell_start] if flags & _STRESS else None,
        charge=charge,
        spin=spin,
        metadata=json.loads(record[-metadata_bytes:].decode()) if metadata_bytes else {},
    )


def decode_batch(records: list[bytes]) -> Batch:
    """The same as collating the decoded records, but with one copy per field and no work per field and record."""
    positions, forces, stresses, cells, numbers = [], [], [], [], []
    no_matrix = bytes(72)
    for record in records:
        _check(record)
        flags, atoms = _HEADER.unpack_from(record, _CHECKSUM.size)[:2]
        vectors = 24 * atoms  # bytes
        positions.append(record[_BODY : (at := _BODY + vectors)])
        forces.append(record[at : (at := at + vectors)] if flags & _FORCES else bytes(vectors))
        stresses.append(record[at : (at := at + 72)] if flags & _STRESS else no_matrix)
        cells.append(record[at : (at := at + 72)] if flags & _CELL else no_matrix)
        numbers.append(record[at : at + 2 * atoms])
    headers = _joined([record[:_BODY] for record in records], _HEADERS)
    _, all_flags, sizes, _ = headers["integers"].T.astype(np.int64, order="C")
    energy, charge, spin = headers["reals"].T
    arrays = {
        "numbers": _joined(numbers, "<u2").astype(np.int64),
        "positions": _joined(positions).reshape(-1, 3),
        "structure": np.arange(len(records)).repeat(sizes),
        "sizes": sizes,
        "cell": _joined(cells).reshape(-1, 3, 3),
        "pbc": _PBC[all_flags & 7],
        "charge": charge.copy(),
        "spin": spin.copy(),
        "energy": energy.copy(),
        "forces": _joined(forces).reshape(-1, 3),
        "stress": _joined(stresses).reshape(-1, 3, 3),
        "has_energy": all_flags & _ENERGY > 0,
        "has_forces": all_flags & _FORCES > 0,
        "has_stress": all_flags & _STRESS > 0,
    }
    return Batch(pairs=None, **{name: torch.from_numpy(array) for name, array in arrays.items()})


def _joined(parts: list[bytes], dtype: np.dtype | str = "<f8") -> np.ndarray:
    return np.frombuffer(bytearray().join(parts), dtype)  # a bytearray, so that the result is writable


def _check(record: bytes) -> None:
    if len(record) < _BODY or zlib.crc32(record[_CHECKSUM.size :]) != _CHECKSUM.unpack_from(record)[0]:
        raise InputError("a record is missing or fails its checksum")


def _encode_metadata(structure: Structure) -> bytes:
    plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in structure.metadata.items()}
    for key, value in plain.items():
        is_scalar = isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value))
        if not (isinstance(key, str) and is_scalar):
            raise InputError(f"its metadata {key!r} is {value!r:.60}. Keep text, finite numbers and booleans only.")
    return json.dumps(plain, separators=(",", ":")).encode() if plain else b""
