"""What a command asks of its run folder: to begin, to go on, to add epochs, or nothing. No file is written here."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

from data_lmdb import DataSource, sizes_of
from range_e3.options import UnusedOptionWarning
from range_e3.runs.ranks import Ranks
from range_e3.training.config import RunConfig
from range_e3.training.data.splits import Splits, load_splits, saved_splits
from range_e3.training.defaults import with_default_batch
from range_e3.training.run_folder import RunFolder, RunStatus
from range_e3.training.start.inheritance import with_inherited_settings
from range_e3.training.start.rate import with_rate_for_more_epochs


@dataclass(frozen=True)
class Plan:
    """Every rank has the same."""

    config: RunConfig
    """With all that it inherits, and its batch size. The rate of a new run may still be open."""
    splits: Splits
    status: RunStatus
    """Of the folder, when the plan was made."""
    has_more_epochs: bool
    """Whether the run that is in the folder has fewer."""

    @property
    def is_done(self) -> bool:
        """Whether nothing is left to train."""
        return self.status.is_finished and not self.has_more_epochs


def plan_run(command: RunConfig, folder: RunFolder, in_memory: Mapping[str, DataSource] | None, ranks: Ranks) -> Plan:
    """A `folder` that holds another run is refused. `in_memory` is that of `run_training`."""
    stored = ranks.on_leader(folder.stored_options)
    config = with_inherited_settings(command, stored, in_memory)
    _check_options(config, speak=ranks.leads)
    status = ranks.on_leader(folder.status)
    ranks.on_leader(lambda: folder.check(config))

    saved_sets = ranks.on_leader(folder.sets_of_version_1)
    splits = saved_splits(config.data, saved_sets) if saved_sets else load_splits(config.data, in_memory, ranks)
    config = replace(config, train=with_default_batch(config.train, sizes_of(splits.train)))

    has_more_epochs = False
    if stored and status.has_checkpoint:
        has_more_epochs = config.train.total_epochs > stored["train"]["epochs"]
    if has_more_epochs and command.train.learning_rate is None:
        config = with_rate_for_more_epochs(config, splits)
    return Plan(config, splits, status, has_more_epochs)


def _check_options(config: RunConfig, speak: bool) -> None:
    """A mistake shows before any data is read."""
    model_config, loss_config = config.model_config(), config.loss_config()
    if speak:
        model_config.warn_of_unused()
        for name in loss_config.unused():
            message = f"train.{name} has no effect, since train.losses does not name its term."
            warnings.warn(message, UnusedOptionWarning, stacklevel=1)
