"""A structure may carry a mark that names its set, such as `split=test` or RuNNer's `set=test`."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from data_lmdb.errors import InputError
from data_lmdb.store.sets import as_set
from data_lmdb.structure import Metadata, Structure

SETS = ("train", "valid", "test")
_SET_SPELLED = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Keys match in any case. Where a structure has several, the earliest of these counts.
_SURE_KEYS = ("split", "set")  # if one value names a set, so must all
_KEYS = (*_SURE_KEYS, "data_split", "subset", "partition", "dataset", "data_set")


def set_named(value: Any) -> str | None:
    """The set that a text such as `Test` or `validation` names: train, valid or test. None for any other value."""
    return _SET_SPELLED.get(value.strip().lower()) if isinstance(value, str) else None


@lru_cache(maxsize=256)  # the structures of a data set have few different sets of keys
def mark_keys_among(keys: tuple[str, ...]) -> tuple[str, ...]:
    """Those of these metadata keys that may hold a mark, starting with the one that overrules the others."""
    return tuple(_in_order(key for key in keys if key.lower() in _KEYS))


def mark_of(metadata: Metadata) -> str | None:
    """The set that one structure names, if any: train, valid or test."""
    for key in mark_keys_among(tuple(metadata)):
        name = set_named(metadata[key])
        if name:
            return name
    return None


class FoundMarks(NamedTuple):
    """What may be marks in some consecutive structures, by metadata key."""

    structures: int
    codes: dict[str, np.ndarray]  # [structures] the place of each one's set in SETS, or -1
    strays: dict[str, str]  # the first value that names no set


def marked_sets(data: Sequence[Structure], source: str) -> dict[str, np.ndarray]:
    """The indices marked train, valid and test. Messages call the data `source`.

    A key holds marks if all its values name sets. So `split=3` for a fold, or `dataset=QM9`, marks nothing.
    """
    return sets_of_marks([find_marks(data, range(len(data)))], source)


def find_marks(data: Sequence[Structure], indices: range) -> FoundMarks:
    """In the structures at these `indices`."""
    data = as_set(data)
    found = FoundMarks(len(indices), codes={}, strays={})
    known_keys = data.metadata_keys()
    if known_keys is not None and not mark_keys_among(tuple(known_keys)):
        return found
    for index in indices:
        metadata = data[index].metadata
        for key in mark_keys_among(tuple(metadata)):
            name = set_named(metadata[key])
            if name is None:
                found.strays.setdefault(key, f"structure {index} has {key}={metadata[key]}")
                continue
            if key not in found.codes:
                found.codes[key] = _unmarked(len(indices))
            found.codes[key][index - indices.start] = SETS.index(name)
    return found


def sets_of_marks(parts: Sequence[FoundMarks], source: str) -> dict[str, np.ndarray]:
    """As `marked_sets`, from what was found in the consecutive `parts` of the data."""
    marks = _unmarked(sum(part.structures for part in parts))
    for key in _in_order(dict.fromkeys(key for part in parts for key in part.codes)):
        strays = [part.strays[key] for part in parts if key in part.strays]
        if not strays:
            codes = np.concatenate([part.codes.get(key, _unmarked(part.structures)) for part in parts])
            marks = np.where(marks < 0, codes, marks)
        elif key.lower() in _SURE_KEYS:
            raise InputError(f"{source}, {strays[0]}, where others name their set. Write train, valid or test.")
    return {name: np.flatnonzero(marks == code) for code, name in enumerate(SETS)}


def _unmarked(structures: int) -> np.ndarray:  # [structures]
    return np.full(structures, -1, dtype=np.int8)


def _in_order(keys: Iterable[str]) -> list[str]:
    """As in `_KEYS`. Lower case comes first, since that is what `prepare` writes for a named set."""
    return sorted(keys, key=lambda key: (_KEYS.index(key.lower()), not key.islower()))
