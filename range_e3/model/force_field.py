"""A backbone and a long-range block, joined into energies, forces and stress."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backbones import Backbone, Edges, Features
from backbones.layers.geometry import envelope
from data_lmdb import Batch, InputError, Pairs, Structure, check_neighbours, collate, find_pairs
from data_lmdb.errors import located
from data_lmdb.neighbours.fragments import joining_length
from data_lmdb.species import symbol_of
from range_e3.constants import constant
from range_e3.lattice import determinant
from range_e3.long_range import LongRange
from range_e3.model.calibration import Calibration
from range_e3.model.config import ModelConfig
from range_e3.physics.priors import prior_energy
from range_e3.physics.zbl import zbl_energy

Watcher = Callable[[int, Features, Features], None]
"""Gets a layer's number, and its features before and after the long-range block."""


class Prediction(NamedTuple):
    """Always float64."""

    energy: Tensor  # [structures] eV
    forces: Tensor  # [atoms, 3] eV/Å
    stress: Tensor | None  # [structures, 3, 3] eV/Å³, ASE's sign; zero where the cell has no volume


class ForceField(nn.Module):
    def __init__(
        self, config: ModelConfig, calibration: Calibration, backbone: Backbone, long_range: LongRange
    ) -> None:
        super().__init__()
        self.config, self.calibration = config, calibration
        self.backbone, self.long_range = backbone, long_range
        self.tabulated = False  # by `freeze`

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, batch: Batch, stress: bool = False) -> Prediction:
        """In training mode, the results can be differentiated with respect to the weights."""
        batch = self.with_pairs(batch)
        with torch.enable_grad():
            positions = batch.positions.detach().requires_grad_()
            variables, moved = [positions], replace(batch, positions=positions)
            if stress:
                strain = torch.zeros_like(batch.cell, requires_grad=True)
                variables.append(strain)
                symmetric = (strain + strain.mT) / 2
                shifts = (positions[:, None] @ symmetric[batch.structure])[:, 0]
                moved = replace(batch, positions=positions + shifts, cell=batch.cell + batch.cell @ symmetric)
            energy = self.energy(moved)
            gradients = torch.autograd.grad(energy.sum(), variables, create_graph=self.training, materialize_grads=True)
        volume = determinant(batch.cell).abs()[:, None, None] if stress else None
        return Prediction(
            energy if self.training else energy.detach(),
            -gradients[0],
            None if volume is None else gradients[1] / torch.where(volume > 0, volume, torch.inf),
        )

    def with_pairs(self, batch: Batch) -> Batch:
        """The batch with the pairs and fragments that this model needs. If it has to search, it also checks."""
        if batch.pairs is not None and self._suffice(batch.pairs):
            return batch
        batch = replace(batch, pairs=find_pairs(batch, self.config.cutoff, **self.long_range.grouping))
        self.check_geometry(batch, "The structure" if len(batch) == 1 else "A structure of the batch")
        return batch

    def energy(self, batch: Batch, watch: Watcher | None = None) -> Tensor:  # [structures] eV, float64
        batch = self.with_pairs(batch)
        species, edges = self._species(batch.numbers), self._edges(batch)
        used = slice(0 if self.config.charge_input else 1, 2 if self.config.spin_input else 1)
        conditions = torch.stack([batch.charge, batch.spin - 1], dim=1)[:, used].to(edges.vectors.dtype)

        features, context = self.backbone.embed(species, edges, conditions[batch.structure])
        state = self.long_range.start(batch, edges, features)
        learned = edges.vectors.new_zeros(len(species))
        for layer in range(self.backbone.num_layers):
            local = self.backbone.interact(layer, features, context)
            features, state = self.long_range.exchange(layer, features, local, state)
            if watch is not None:
                watch(layer, local.features, features)
            learned = learned + self.backbone.readout(layer, features)  # after the exchange, so the last block counts
        if (own := self.long_range.energy(state)) is not None:
            learned = learned + (own / batch.sizes)[batch.structure]
        return self._total(batch, species, edges, learned)

    def check(self, structure: Structure, source: str) -> None:
        """Refuse a structure that this model would get wrong without noticing. `source` names it in the message."""
        self.check_composition(structure, source)
        self.check_geometry(collate([structure]), source)

    def check_geometry(self, batch: Batch, source: str) -> None:
        with located(source):
            self.long_range.check(batch, self.calibration.domain)

    def check_composition(self, structure: Structure, source: str) -> None:
        self._check_elements(structure.numbers.tolist(), source)
        with located(source):
            check_neighbours(structure, self.config.cutoff)
            if self.calibration.priors is not None:
                self.calibration.priors.match(structure.numbers.tolist())
        if len(structure.numbers) == 1 and not structure.pbc.any() and self.calibration.binding_energies is not None:
            return  # an isolated atom, whose energy is given
        for name, value, default, used, trained in (
            ("charge", structure.charge, 0, self.config.charge_input, self.calibration.charge_range),
            ("spin", structure.spin, 1, self.config.spin_input, self.calibration.spin_range),
        ):
            if not trained or trained[0] - 1e-3 <= value <= trained[1] + 1e-3:
                continue
            seen = f"was trained on {name} {' to '.join(f'{end:g}' for end in sorted(set(trained)))}"
            if not used and value != default:  # the default also stands for "not given"
                raise InputError(
                    f"{source} has {name} {value:g}, but this model has no {name} input and {seen}. Train on data "
                    f"that includes it, or set the structure's `{name}` key."
                )
            warnings.warn(f"A structure has {name} {value:g}, but this model {seen}.", stacklevel=1)

    def _suffice(self, pairs: Pairs) -> bool:
        block, cutoff, fragments = self.long_range, self.config.cutoff, pairs.fragments
        if (pairs.cutoff or inf) < cutoff or (block.molecules and pairs.molecules is None):
            return False
        if block.reach == inf:
            return True
        wanted = joining_length(cutoff, block.reach), block.reach
        return fragments is not None and (fragments.joining, fragments.reach) == wanted

    def _check_elements(self, numbers: Iterable[int], source: str) -> None:
        if unknown := sorted(set(numbers) - set(self.calibration.elements)):
            found, known = (", ".join(map(symbol_of, zs)) for zs in (unknown, self.calibration.elements))
            raise InputError(
                f"{source} contains {found}, but this model knows {known} only. Train on data that includes {found}."
            )

    def _species(self, numbers: Tensor) -> Tensor:  # [atoms]
        known, species = (numbers[:, None] == constant(self.calibration.elements, numbers)).max(dim=1)
        if numbers.is_cpu and not known.all():
            self._check_elements(numbers.tolist(), "The batch")
        return species

    def _edges(self, batch: Batch) -> Edges:
        pairs = batch.pairs
        assert pairs is not None
        # Differences are taken in float64, so a float32 model loses nothing far from the origin.
        return Edges(pairs.first, pairs.second, pairs.vectors(batch).to(self.dtype))

    def _total(self, batch: Batch, species: Tensor, edges: Edges, learned: Tensor) -> Tensor:
        """Add the fitted and the fixed terms to the network's energies [atoms], in float64."""
        calibration = self.calibration
        linear, quadratic, per_spin = calibration.state_energies
        of_state = batch.charge * (linear + quadratic * batch.charge) + per_spin * (batch.spin - 1)
        atomic = learned.double() * calibration.energy_scale + (of_state / batch.sizes)[batch.structure]
        if calibration.binding_energies is not None:
            atomic = (atomic + constant(calibration.binding_energies, atomic)[species]) * self._bound(edges, species)
        if self.config.zbl:
            atomic = atomic + zbl_energy(batch.numbers, edges, self.config.cutoff)
        if calibration.priors is not None:
            atomic = atomic + prior_energy(calibration.priors, batch, species, edges, self.config.cutoff)
        if not species.is_cpu:  # where asking for an unknown element would make the host wait
            atomic = atomic * torch.where(
                constant(calibration.elements, species)[species] == batch.numbers, 1, torch.nan
            )
        atomic = atomic + constant(calibration.reference_energies, atomic)[species]
        return atomic.new_zeros(len(batch)).index_add(0, batch.structure, atomic)

    def _bound(self, edges: Edges, species: Tensor) -> Tensor:  # [atoms]
        """0 for an atom alone, rising smoothly to exactly 1 once one neighbour is within 2/3 of the cutoff."""
        nearness = envelope(torch.relu(1 - edges.vectors.norm(dim=-1) / self.config.cutoff), 6)
        count = (
            nearness.new_zeros(len(species)).index_add(0, edges.first, nearness).index_add(0, edges.second, nearness)
        )
        return 1 - envelope(torch.relu(1 - 2 * count), 3)
