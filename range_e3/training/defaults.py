"""The batch size and the learning rate of a run that names none. docs/training.md shows what they rest on."""

from dataclasses import replace

import numpy as np

from range_e3.training.config import TrainConfig

RATE = 0.07  # the peak of the schedule in a short run
SHORT_RUN = 1000  # steps
RATE_EXPONENT = -1 / 3  # of a longer run's steps
GENTLEST_RATE, BOLDEST_RATE = 0.003, 0.03  # of a warm start
NEW_BLOCK_RATE = 0.02  # the least for a warm start that has a block to learn from nothing
BATCH_FACTOR = 0.3  # the atoms of a batch, over the root of those that the whole run sees
LARGEST_BATCH = 32
CONSTANTS = (RATE, SHORT_RUN, RATE_EXPONENT, GENTLEST_RATE, BOLDEST_RATE, NEW_BLOCK_RATE, BATCH_FACTOR, LARGEST_BATCH)
"""A study takes no result of other ones for its own."""


def default_rate(steps: int) -> float:
    """A longer run has time for smaller steps. At a high rate its weights would wander far, and may blow up."""
    length = max(steps / SHORT_RUN, 1)
    return _rounded(RATE * length**RATE_EXPONENT)


def warm_start_rate(relative_error: float, has_new_block: bool) -> float:
    """The nearer the start is to the labels, the more a large step can destroy. A new model has an error of about 1."""
    gentlest = NEW_BLOCK_RATE if has_new_block else GENTLEST_RATE
    return _rounded(np.clip(RATE * relative_error, gentlest, BOLDEST_RATE))


def with_default_batch(config: TrainConfig, sizes: np.ndarray) -> TrainConfig:  # [structures] atoms in each
    """It grows as the root of the run's length: a short run needs many steps, and a long one needs quiet steps."""
    if config.batch_size or config.batch_atoms:
        return config
    atoms = BATCH_FACTOR * (config.total_epochs * sizes.sum()) ** 0.5
    return replace(config, batch_size=int(np.clip(round(atoms / sizes.mean()), 1, LARGEST_BATCH)))


def _rounded(rate: float) -> float:
    """To two digits, for the log and for config.yaml."""
    return float(f"{rate:.2g}")
