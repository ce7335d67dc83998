"""Choose structures at random or by a condition."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from data_lmdb.conditions import Condition
from data_lmdb.errors import InputError, located
from data_lmdb.structure import Structure


def random_split(count: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted indices (rest, chosen). With a fraction above zero, neither is empty."""
    if not 0 <= fraction < 1:
        raise InputError(f"The fraction to split off is {fraction}. Give at least 0 and less than 1, such as 0.1.")
    if fraction and count < 2:
        raise InputError(f"A split needs at least 2 structures, but there are {count}. Give more data.")
    if not 0 <= seed < 2**32:
        raise InputError(f"The seed of the split is {seed}. Give a whole number from 0 to {2**32 - 1}.")
    chosen = min(max(round(fraction * count), 1), count - 1) if fraction else 0
    # NumPy keeps this generator's stream the same across releases, so a published split stays the same.
    order = np.random.RandomState(seed).permutation(count)
    return np.sort(order[chosen:]), np.sort(order[:chosen])


def select(data: Sequence[Structure], condition: str) -> np.ndarray:
    """Sorted indices of the structures that meet a condition such as "label == 'CC' and index % 13 < 8"."""
    with located(f"The condition {condition!r}"):
        test = Condition(condition)
        known, chosen, failure = {"index", "atoms", "charge", "spin"}, [], None
        for index in range(len(data)):
            # A condition on the index alone loads no structure.
            values = {**(_values(data[index]) if test.names - {"index"} else {}), "index": index}
            known.update(values)
            try:
                if test.holds(values):
                    chosen.append(index)
            except InputError as error:
                failure = failure or InputError(f"at structure {index}, {error}")
        # An unknown name is the likelier cause of a failure, but shows only after the last structure.
        if len(data) and (unknown := test.names - known):
            raise InputError(
                f"no structure has {', '.join(sorted(unknown))}. Use one of {', '.join(sorted(known))}, "
                "and put text in quotes."
            )
        if failure:
            raise failure
    return np.array(chosen, dtype=np.int64)


def _values(structure: Structure) -> dict[str, Any]:
    return {**structure.metadata, "atoms": len(structure.numbers), "charge": structure.charge, "spin": structure.spin}
