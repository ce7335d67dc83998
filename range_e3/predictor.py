"""Energy and forces of one system, again and again."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from backbones.kernels.tape import Tape, Unrepeatable
from data_lmdb import Batch, Pairs, find_pairs
from range_e3.force_field import ForceField, Prediction

MOST_PAIRS = 12_000  # beyond, the kernels take so long that Python's share no longer matters
PATIENCE = 8  # calls before a recording, which costs about as much as that many
MOST_TAPES = 12


@dataclass(frozen=True, eq=False)
class _PaddedPairs(Pairs):
    """Filled up with pairs beyond the cutoff, which add nothing, so that few lengths occur."""

    beyond: Tensor  # [pairs, 1] Å; zero for a real pair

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
        self.tapes: dict[int, Tape | int] = {}  # by the padded number of pairs; until it is recorded, the calls so far

    def __getstate__(self) -> dict[str, Any]:
        return vars(Predictor(self.model, self.patience))

    def __call__(self, batch: Batch, stress: bool = False) -> Prediction:
        pairs = find_pairs(batch, self.model.config.cutoff) if batch.pairs is None else batch.pairs
        if not batch.positions.is_cpu or not 0 < len(pairs) <= MOST_PAIRS:
            return self.model(replace(batch, pairs=pairs), stress)
        fixed = (batch.numbers, batch.sizes, batch.pbc, batch.charge, batch.spin)
        versions = [(weight.data_ptr(), weight._version) for weight in self.weights]
        if (system := (stress, versions, torch.get_num_threads(), *(part.tolist() for part in fixed))) != self.system:
            self.system, self.tapes = system, {}

        extra, last = -len(pairs) % (1 << max(len(pairs).bit_length() - 5, 4)), len(batch.numbers) - 1
        # On each of three axes, so a padding pair is 0.6 √3 = 1.04 cutoffs long.
        beyond = pad(batch.cell.new_zeros(len(pairs), 1), (0, 0, 0, extra), value=0.6 * self.model.config.cutoff)
        ends = (pad(atoms, (0, extra), value=last) for atoms in (pairs.first, pairs.second))
        inputs = [batch.positions.clone(), batch.cell.clone(), *ends, pad(pairs.shift, (0, 0, 0, extra)), beyond]

        def compute() -> Prediction:
            moved = replace(batch, positions=inputs[0], cell=inputs[1], pairs=_PaddedPairs(*inputs[2:]))
            return self.model(moved, stress)

        tape = self.tapes.pop(len(beyond), 0)
        if tape == self.patience and self.repeatable:
            try:
                tape = Tape(compute, inputs)
            except Unrepeatable:
                self.repeatable = False
        self.tapes[len(beyond)] = tape if isinstance(tape, Tape) else tape + 1
        if len(self.tapes) > MOST_TAPES:
            del self.tapes[next(iter(self.tapes))]
        return tape(inputs) if isinstance(tape, Tape) else compute()
