"""A model under test, and its results as NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms

from data_lmdb import Batch, Structure, collate
from range_e3 import ForceField, build_model
from range_e3.testing.structures import CUTOFF, ELEMENTS, STRUCTURES


class Results(NamedTuple):
    """A prediction in eV and Å."""

    energy: np.ndarray  # [structures]
    forces: np.ndarray  # [atoms, 3]
    stress: np.ndarray  # [structures, 3, 3]


def perturb(model: ForceField) -> None:
    """Add seeded noise to every weight, so that no layer is idle because it starts at zero."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            width = 0.05 if "gate.p" in name else 0.5  # more would close the masters' size gate
            noise = torch.randn(weight.shape, generator=generator, dtype=torch.float64)
            weight.add_(width * noise.to(weight.dtype))


class Subject:
    """One set of weights, in each of the ways that it can run.

    `options` are keywords of `build_model`, with a cutoff of 3 Å unless they give one. `prepare` changes each newly
    built model in place, and must do the same each time.
    """

    def __init__(self, options: Mapping[str, Any], prepare: Callable[[ForceField], None] = perturb) -> None:
        self.options = {"cutoff": CUTOFF, **options}
        self.prepare = prepare
        self._results: dict[str, Results] = {}

    @cached_property
    def single(self) -> ForceField:
        """In float32, with fused kernels: what a user gets by default."""
        return self._build(dtype="float32", fused=True)

    @cached_property
    def model(self) -> ForceField:
        """In float64, with fused kernels. The laws are checked on this one."""
        return self._in_float64(fused=True)

    @cached_property
    def plain(self) -> ForceField:
        """In float64 and plain torch: the reference for every faster way."""
        return self._in_float64(fused=False)

    @property
    def reach(self) -> float:
        """The widest gap in Å across which the model claims that atoms feel each other."""
        if self.options.get("long_range") == "none":
            return self.options["cutoff"]
        return max(self.options["cutoff"], self.model.long_range.reach)

    @property
    def has_charges(self) -> bool:
        """Whether it has electrostatics."""
        return bool(self.options.get("electrostatics"))

    def results(self, structure: str) -> Results:
        """What `model` predicts for the one of `STRUCTURES` with this name. Most checks start from it."""
        if structure not in self._results:
            self._results[structure] = predict(self.model, STRUCTURES[structure])
        return self._results[structure]

    def _build(self, dtype: str, fused: bool) -> ForceField:
        model = build_model(ELEMENTS, dtype=dtype, fused=fused, **self.options)
        self.prepare(model)
        return model

    def _in_float64(self, fused: bool) -> ForceField:
        model = self._build("float64", fused)
        model.load_state_dict(self.single.state_dict())
        return model


def batch_of(*structures: Atoms) -> Batch:
    """One batch, without pairs."""
    return collate([Structure.from_atoms(atoms) for atoms in structures])


def predict(model: ForceField, *structures: Atoms) -> Results:
    """The results for these structures, which pass through the model as one batch."""
    energy, forces, stress = model(batch_of(*structures), stress=True)
    return Results(energy.numpy(), forces.numpy(), stress.numpy())


def energies(model: ForceField, structures: Sequence[Atoms]) -> np.ndarray:  # [structures]
    """As `predict`, but without any derivative."""
    with torch.no_grad():
        return model.energy(batch_of(*structures)).numpy()


def weight_gradients(model: ForceField, *structures: Atoms) -> dict[str, np.ndarray]:
    """∂/∂w (Σ E² + Σ F² + Σ σ² + ...) for each weight w by name, as training on these structures would need it."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    model.train()
    try:
        outputs = model.predict(batch_of(*structures), stress=True)
        loss = torch.stack([output.square().sum() for output in outputs.values()]).sum()
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    finally:
        model.eval()
    return {name: gradient.numpy() for name, gradient in zip(weights, gradients, strict=True)}
