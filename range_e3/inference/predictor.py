"""Energy and forces of one system, again and again."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from backbones.kernels.tape import Tape, Unrepeatable
from backbones.kernels.torch_private import write_count
from data_lmdb import Batch, Fragments, Pairs
from range_e3.long_range.masters.network import is_dense
from range_e3.model.force_field import ForceField, Prediction

MOST_PAIRS = 12_000  # beyond, the kernels take so long that Python's share no longer matters
PATIENCE = 8  # calls before a recording, which costs about as much as that many
MOST_TAPES = 12


@dataclass(frozen=True, eq=False)
class _PaddedPairs(Pairs):
    """Filled up with pairs that are too long to add anything, so that few lengths occur."""

    beyond: Tensor  # [pairs, 1] Å; zero for a real pair

    @classmethod
    def of(cls, pairs: Pairs, length: int, atom: int, radius: float) -> "_PaddedPairs":
        """Each new pair joins `atom` to itself, and is longer than `radius`."""
        first, second, shift = np.full(length, atom), np.full(length, atom), np.zeros((length, 3), dtype=np.int64)
        beyond = np.full((length, 1), 0.6 * radius)  # on each of three axes, so 0.6 √3 = 1.04 radii in all
        real = slice(len(pairs))
        first[real], second[real], shift[real] = pairs.first.numpy(), pairs.second.numpy(), pairs.shift.numpy()
        beyond[real] = 0
        return cls(*map(torch.from_numpy, (first, second, shift, beyond)))

    def vectors(self, batch: Batch) -> Tensor:
        return super().vectors(batch) + self.beyond


class Predictor:
    """Calls a frozen model. A small system that keeps coming back on the CPU is replayed from a tape.

    A tape may round its last bit differently. With `patience` 0, results do not depend on the calls before.
    """

    def __init__(self, model: ForceField, patience: int = PATIENCE) -> None:
        self.model, self.patience, self.repeatable = model, patience, True
        self.weights = list(model.parameters())
        self.system: Any = None
        self.tapes: dict[tuple, Tape | int] = {}  # by the layout of the pairs; until it is recorded, the calls so far

    def __getstate__(self) -> dict[str, Any]:
        return vars(Predictor(self.model, self.patience))

    def __call__(self, batch: Batch, stress: bool = False) -> Prediction:
        batch = self.model.with_pairs(batch)
        if not _suits_a_tape(batch):
            return self.model(batch, stress)
        fixed = (batch.numbers, batch.sizes, batch.pbc, batch.charge, batch.spin)
        versions = [(weight.data_ptr(), write_count(weight)) for weight in self.weights]
        if (system := (stress, versions, torch.get_num_threads(), *(part.tolist() for part in fixed))) != self.system:
            self.system, self.tapes = system, {}

        pairs = self._padded_pairs(batch)
        layout = pairs.layout()
        tape = self.tapes.pop(layout, 0)
        if tape == self.patience and self.repeatable:
            tape = self._record(replace(batch, pairs=pairs), stress) or tape
        self.tapes[layout] = tape if isinstance(tape, Tape) else tape + 1
        if len(self.tapes) > MOST_TAPES:
            del self.tapes[next(iter(self.tapes))]
        if isinstance(tape, Tape):
            return tape([batch.positions, batch.cell, *pairs.tensors()])
        return self.model(replace(batch, pairs=pairs), stress)

    def _record(self, batch: Batch, stress: bool) -> Tape | None:
        own = batch.map(Tensor.clone)  # a tape keeps its inputs, and writes to them
        assert own.pairs is not None
        if not self.tapes:  # a first call fills caches through NumPy, which a recording would take for a way out
            self.model(own, stress)
        try:
            return Tape(lambda: self.model(own, stress), [own.positions, own.cell, *own.pairs.tensors()])
        except Unrepeatable:
            self.repeatable = False
            return None

    def _padded_pairs(self, batch: Batch) -> Pairs:
        pairs, last_atom = batch.pairs, len(batch.numbers) - 1
        assert pairs is not None
        step = max(16, 2 ** len(pairs).bit_length() // 32)  # 3 to 6% of the length
        padded = _PaddedPairs.of(pairs, len(pairs) + -len(pairs) % step, last_atom, self.model.config.cutoff)
        fragments, molecules = (_padded_links(parts, last_atom) for parts in (pairs.fragments, pairs.molecules))
        return replace(padded, fragments=fragments, molecules=molecules)


def _padded_links(fragments: Fragments | None, atom: int) -> Fragments | None:
    if fragments is None or (links := fragments.links) is None:
        return fragments
    length = max(64, 2 ** len(links.pairs).bit_length())  # links are cheap, and their number changes quickly
    unit = pad(links.unit, (0, length - len(links.pairs)), value=1.0)
    pairs = _PaddedPairs.of(links.pairs, length, atom, fragments.reach)
    return replace(fragments, links=replace(links, pairs=pairs, unit=unit))


def _suits_a_tape(batch: Batch) -> bool:
    pairs = batch.pairs
    if pairs is None or not batch.positions.is_cpu or not 0 < len(pairs) <= MOST_PAIRS:
        return False
    groupings = [parts for parts in (pairs.fragments, pairs.molecules) if parts is not None]
    return all(parts.links is None or is_dense(parts.links) for parts in groupings)
