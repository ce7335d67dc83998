"""A model's forces on moving atoms, with a neighbour list that outlives a step."""

from dataclasses import replace

from torch import Tensor

from data_lmdb import Batch, Pairs, find_pairs
from range_e3.force_field import ForceField
from range_e3.predictor import Predictor


class ModelForces:
    """The list reaches `skin` past the cutoff, and is built again once an atom has moved half of that."""

    def __init__(self, model: ForceField, batch: Batch, skin: float) -> None:
        self.model, self.batch, self.skin = model, batch, skin
        self.predictor, self.searches = Predictor(model, patience=0), 0

    def search(self, positions: Tensor) -> None:  # [replicas, atoms, 3]
        moved = replace(self.batch, positions=positions.flatten(0, 1))
        self.listed_at, self.pairs = positions, find_pairs(moved, self.model.config.cutoff + self.skin)
        self.searches += 1

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:  # [replicas], [replicas, atoms, 3]
        if not self.searches or (positions - self.listed_at).square().sum(2).max() > (self.skin / 2) ** 2:
            self.search(positions)
        batch, pairs = replace(self.batch, positions=positions.flatten(0, 1)), self.pairs
        if positions.is_cpu:  # pairs past the cutoff add nothing, but a GPU would have to wait for their count
            (near,) = (pairs.vectors(batch).square().sum(1) < self.model.config.cutoff**2).nonzero(as_tuple=True)
            pairs = Pairs(*(column.index_select(0, near) for column in (pairs.first, pairs.second, pairs.shift)))
        energy, forces, _ = self.predictor(replace(batch, pairs=pairs))
        return energy, forces.view_as(positions)
