"""A run's options. Each is a flag of `range-e3 train` and a key of its config file."""

from dataclasses import dataclass, field, fields
from math import inf
from typing import Literal

from data_lmdb import InputError, ReadOptions
from range_e3.model.config import ModelConfig, require_range


@dataclass(frozen=True, kw_only=True)
class DataConfig(ReadOptions):
    """Where the structures are, how to read them and how to split them."""

    train: str
    """A shard folder or a data file."""
    valid: str | None = None
    """Data that picks the best model (default: split off the training data)."""
    test: str | None = None
    """Data that the best model is scored on at the end."""
    train_where: str | None = None
    """Train only on structures that meet this condition, such as "atoms < 20"."""
    valid_where: str | None = None
    """Validate on the structures that meet this condition. Without `valid`, they are taken out of the training data."""
    test_where: str | None = None
    """The same for the test set."""
    train_indices: str | None = None
    """A .npy or text file of the structures to train on, counted from 0. Each run folder holds its own."""
    valid_indices: str | None = None
    """The same for validation: they index `valid` if that is given, and otherwise the training data."""
    test_indices: str | None = None
    """The same for the test set."""
    valid_fraction: float = 0.05
    """Share of the training data to validate on, if nothing else picks a validation set."""
    split_by: str | None = None
    """A metadata key, such as molecule. That split then keeps the structures that share its value on one side."""
    split_seed: int = 0
    """Seed of that split, which the run's seed leaves alone."""
    isolated_atoms: str | None = None
    """A file of single atoms. The model then gives exactly these energies for an atom alone."""

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(**{option.name: getattr(self, option.name) for option in fields(ReadOptions)})


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The optimisation."""

    epochs: int = 100
    """Passes over the training data. The schedule spans them."""
    batch_size: int | None = None
    """Most structures in a batch, over all ranks (default: 8, unless batch_atoms is given)."""
    batch_atoms: int | None = None
    """Most atoms in a batch, over all ranks. A larger structure goes alone."""
    accumulate: int = 1
    """Batches in a step. They pass through the model one by one, and count as one."""
    optimizer: Literal["soap", "adam"] = "soap"
    """SOAP is Adam in the eigenbasis of each weight matrix's gradients."""
    learning_rate: float = 0.02
    """Peak of the schedule."""
    warmup: float = 0.03
    """Share of the steps in which the learning rate rises. It then falls linearly to zero."""
    weight_decay: float = 0.0
    """Decoupled decay of the weight matrices."""
    energy_weight: float = 10.0
    """Of the mean squared error in energy per atom (eV)."""
    forces_weight: float = 1.0
    """Of the mean squared error in a force component (eV/Å)."""
    stress_weight: float = 100.0
    """Of the mean squared error in a stress component (eV/Å³), where the data has stress."""
    gate_penalty: float = 1e-4
    """Weight of the size gate's L1 penalty."""
    clip: float = 1.0
    """Largest norm of a step's gradient."""
    average_decay: float = 0.99
    """Decay of the running average of the weights, which is what gets validated and saved; 0 for no average."""
    patience: int | None = 50
    """Stop after this many epochs without a better validation loss; null never stops early."""
    warm_start: str | None = None
    """Go on from this model file. A local model gets the masters of the model options, which begin as the identity."""
    freeze_backbone: bool = False
    """With warm_start, train the masters only."""
    device: str = "cpu"
    """A torch device, such as cuda."""
    dtype: Literal["float32", "float64"] = "float32"
    """Of the network. Total energies are float64 either way."""
    fused: bool = True
    """Use the generated CPU kernels."""
    workers: int = 0
    """Processes of each rank that read batches and find neighbours ahead of time; worth it with a GPU."""
    checkpoint_minutes: float = 10.0
    """Save the state this often, besides after each epoch and on SIGTERM or Ctrl-C."""
    tensorboard: bool = False
    """Also log to OUT/tensorboard."""

    def __post_init__(self) -> None:
        if self.freeze_backbone and not self.warm_start:
            raise InputError("freeze_backbone would freeze random weights. Give a trained model as train.warm_start.")
        require_range(self, epochs=(1, inf), batch_size=(1, inf), patience=(1, inf), learning_rate=(1e-12, inf))
        require_range(self, batch_atoms=(1, inf), accumulate=(1, inf), workers=(0, 256), checkpoint_minutes=(0, inf))
        require_range(self, warmup=(0, 1), average_decay=(0, 0.999999), clip=(1e-12, inf), weight_decay=(0, inf))
        require_range(
            self, energy_weight=(0, inf), forces_weight=(0, inf), stress_weight=(0, inf), gate_penalty=(0, inf)
        )


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    data: DataConfig
    out: str
    """The run's folder: a new one, or that of the same run, which then continues."""
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    seed: int = 0
    """Of the first weights and the order of the batches."""

    def __post_init__(self) -> None:
        require_range(self, seed=(0, 2**32 - 1))
        if not self.out:
            raise InputError("out is empty. Name a new folder for the run.")
