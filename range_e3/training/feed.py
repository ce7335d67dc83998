"""Which structures each step trains on. It follows from the seed alone, so a run can go on from any step."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice

import numpy as np

from data_lmdb import Batch, Structure, load_batches, plan_batches, sizes_of
from range_e3.model.force_field import ForceField
from range_e3.runs.ranks import Ranks
from range_e3.training.config import RunConfig

DEFAULT_BATCH_SIZE = 8


class Feed:
    def __init__(self, data: Sequence[Structure], config: RunConfig, ranks: Ranks) -> None:
        self.data, self.seed, self.settings, self.ranks = data, config.seed, config.train, ranks
        self.sizes = sizes_of(data)

    def plan(self, epoch: int) -> Sequence[np.ndarray]:
        """The batches of an epoch, shuffled across all shards, before they are shared among ranks."""
        size, atoms = self.settings.batch_size, self.settings.batch_atoms
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.sizes))
        return plan_batches(self.sizes, order, size or (None if atoms else DEFAULT_BATCH_SIZE), atoms)

    def steps(self, epoch: int) -> int:
        return math.ceil(len(self.plan(epoch)) / self.settings.accumulate)

    def total_steps(self) -> int:
        epochs = self.settings.epochs
        return sum(map(self.steps, range(1, epochs + 1))) if self.settings.batch_atoms else epochs * self.steps(1)

    def load(self, epoch: int, first_step: int, model: ForceField) -> Generator[list[Batch], None, None]:
        """This rank's batches, step by step. Every rank takes every step, even where its share is empty."""
        (rank, size), accumulate = self.ranks, self.settings.accumulate
        plan = self.plan(epoch)[first_step * accumulate :]
        shares = (indices[rank::size] for indices in plan if len(indices) > rank)
        cutoff, workers, grouping = model.config.cutoff, self.settings.workers, model.long_range.grouping
        with closing(load_batches(self.data, shares, cutoff, workers, model.device, **grouping)) as batches:
            for start in range(0, len(plan), accumulate):
                yield list(islice(batches, sum(len(indices) > rank for indices in plan[start : start + accumulate])))
