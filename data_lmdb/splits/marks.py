"""Structures may name their own set under the metadata key `split`, as those of the named data sets do."""

from collections.abc import Sequence

import numpy as np

from data_lmdb.errors import InputError
from data_lmdb.store.sets import as_set
from data_lmdb.structure import Structure

_SPELLINGS = {"train": ("train", "training"), "valid": ("valid", "val", "validation"), "test": ("test", "testing")}


def marked_sets(data: Sequence[Structure], source: str) -> dict[str, np.ndarray]:
    """The indices marked train, valid and test. All are empty if the key is absent or means something else."""
    data = as_set(data)
    keys = data.metadata_keys()
    codes = {spelling: code for code, spellings in enumerate(_SPELLINGS.values()) for spelling in spellings}
    marks, unknown = np.full(len(data), -1, dtype=np.int8), None
    if keys is None or "split" in keys:
        for index, structure in enumerate(data):
            if (mark := structure.metadata.get("split")) is not None:
                marks[index] = codes.get(str(mark).lower(), -1)
                unknown = unknown or (f"structure {index} has split={mark}" if marks[index] < 0 else None)
    if unknown and (marks >= 0).any():
        raise InputError(f"{source}, {unknown}, where others name their set. Write train, valid or test.")
    return {name: np.flatnonzero(marks == code) for code, name in enumerate(_SPELLINGS)}
