"""Find the held-out structures that are in the training set too."""

import hashlib
import logging
from dataclasses import dataclass, field

import numpy as np

from data_lmdb import InputError, Structure
from range_e3.training.config import DataConfig
from range_e3.training.data.passes import Passes
from range_e3.training.data.splits import HELD_OUT, Splits
from range_e3.training.data.views import Joined

logger = logging.getLogger(__name__)


def refuse_training_data_as_test(config: DataConfig, splits: Splits, passes: Passes) -> None:
    """Content counts, so a copy or the shards of the training file are found too. A few shared structures only warn."""
    trained_on = Joined(splits.train, splits.replay) if splits.replay else splits.train
    held_out = {}
    for name in HELD_OUT:
        if getattr(config, name) or splits.replay:
            subset = getattr(splits, name)
            held_out[name] = passes.run(f"geometries of {name}", subset, _Geometries(), _Geometries.add).digests
    if not held_out:
        return
    wanted = set().union(*held_out.values())

    def add_if_wanted(found: _Geometries, _: int, structure: Structure) -> None:
        digest = _digest(structure)
        if digest in wanted:
            found.digests.append(digest)

    trained = set(passes.run("overlap", trained_on, _Geometries(), add_if_wanted).digests)
    for name, digests in held_out.items():
        shared = len([digest for digest in digests if digest in trained])
        finding = f"{shared} of the {len(digests)} structures of data.{name} are in the training set"
        if splits.replay:
            finding += " or are replayed"
        if name == "test" and shared > min(len(digests), len(splits.train)) / 2:
            raise InputError(
                f"{finding}, so their errors would be no test. Give other structures, or take them out of the "
                "training data with data.test_where."
            )
        if shared:
            logger.warning("%s, so its errors are not those of held-out structures.", finding)


@dataclass
class _Geometries:
    digests: list[str] = field(default_factory=list)

    def add(self, _: int, structure: Structure) -> None:
        self.digests.append(_digest(structure))

    def merge(self, other: "_Geometries") -> None:
        self.digests += other.digests


def _digest(structure: Structure) -> str:
    """Unlike `hash`, it is the same in every process."""
    state = np.array([structure.charge, structure.spin]) + 0.0  # a charge of 0, 0.0 or -0.0 has the same bytes
    parts = (structure.numbers, structure.positions, structure.cell, state)
    return hashlib.blake2b(b"".join(part.tobytes() for part in parts), digest_size=8).hexdigest()
