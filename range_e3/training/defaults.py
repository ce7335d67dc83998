"""The batch size and the learning rate of a run that names none. docs/training.md shows what they rest on."""

from dataclasses import replace

import numpy as np

from range_e3.training.config import TrainConfig

RATE = 0.07  # the peak of the schedule
GENTLEST_RATE, BOLDEST_RATE = 0.003, 0.03  # of a warm start
NEW_BLOCK_RATE = 0.02  # the least for a warm start that has a block to learn from nothing
BATCH_FACTOR = 0.3  # the atoms of a batch, over the root of those that the whole run sees
LARGEST_BATCH = 32
CONSTANTS = (RATE, GENTLEST_RATE, BOLDEST_RATE, NEW_BLOCK_RATE, BATCH_FACTOR, LARGEST_BATCH)
"""A study takes no result of other ones for its own."""


def warm_start_rate(relative_error: float, has_new_block: bool) -> float:
    """The nearer the start is to the labels, the more a large step can destroy. A new model has an error of about 1."""
    gentlest = NEW_BLOCK_RATE if has_new_block else GENTLEST_RATE
    return round(float(np.clip(RATE * relative_error, gentlest, BOLDEST_RATE)), 3)


def with_default_batch(config: TrainConfig, sizes: np.ndarray) -> TrainConfig:  # [structures] atoms in each
    """It grows as the root of the run's length: a short run needs many steps, and a long one needs quiet steps."""
    if config.batch_size or config.batch_atoms:
        return config
    atoms = BATCH_FACTOR * (config.total_epochs * sizes.sum()) ** 0.5
    return replace(config, batch_size=int(np.clip(round(atoms / sizes.mean()), 1, LARGEST_BATCH)))
