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
from range_e3.training.data.views import Joined
from range_e3.training.defaults import with_default_batch


class Feed:
    """The batches of `data` for the run with this `config`, as one of its `ranks` sees them.

    Each epoch also gets a new random sample of the structures to `replay`.
    """

    def __init__(
        self, data: Sequence[Structure], config: RunConfig, ranks: Ranks, replay: Sequence[Structure] = ()
    ) -> None:
        self.data = Joined(data, replay) if replay else data
        self.own = len(data)  # structures; the replayed ones follow
        self.replayed = min(math.ceil(config.data.replay_ratio * len(data)), len(replay))  # in an epoch
        self.seed = config.seed
        self.ranks = ranks
        self.sizes = sizes_of(self.data)
        self.settings = with_default_batch(config.train, self.sizes[: self.own])

    def plan(self, epoch: int) -> Sequence[np.ndarray]:
        """The batches of an `epoch`, shuffled across all shards, before they are shared among ranks."""
        generator = np.random.default_rng([self.seed, epoch])
        order = generator.permutation(self.own + self.replayed)
        sample = generator.choice(len(self.data) - self.own, self.replayed, replace=False)
        order[order >= self.own] = self.own + sample
        return plan_batches(self.sizes, order, self.settings.batch_size, self.settings.batch_atoms)

    def steps(self, epoch: int) -> int:
        """In that `epoch`, counted from 1."""
        return math.ceil(len(self.plan(epoch)) / self.settings.accumulate)

    def total_steps(self) -> int:
        """Of the whole run. With a budget of atoms, each epoch's order gives another number."""
        epochs = self.settings.total_epochs
        if self.settings.batch_atoms is None:
            return epochs * self.steps(1)
        return sum(self.steps(epoch) for epoch in range(1, epochs + 1))

    def load(self, epoch: int, first_step: int, model: ForceField) -> Generator[list[Batch], None, None]:
        """This rank's batches, step by step, with the pairs that `model` needs.

        Every rank takes every step of the `epoch` from `first_step` on, even where its share is empty.
        """
        rank, ranks = self.ranks.rank, self.ranks.size
        accumulate = self.settings.accumulate
        plan = self.plan(epoch)[first_step * accumulate :]
        shares = (indices[rank::ranks] for indices in plan if len(indices) > rank)
        workers, grouping = self.settings.workers, model.grouping
        with closing(
            load_batches(self.data, shares, model.config.cutoff, workers, model.device, **grouping)
        ) as batches:
            for start in range(0, len(plan), accumulate):
                with_a_share = [indices for indices in plan[start : start + accumulate] if len(indices) > rank]
                yield list(islice(batches, len(with_a_share)))
