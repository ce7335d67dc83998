"""A model's forces on moving atoms, with a neighbour list that outlives a step."""

from dataclasses import replace
from math import inf

from torch import Tensor

from data_lmdb import Batch, Fragments, Pairs, find_pairs
from data_lmdb.neighbours.fragments import find_fragments, find_molecules
from range_e3.inference.predictor import Predictor
from range_e3.model.force_field import ForceField


class ModelForces:
    """The list reaches `skin` past the cutoff, and is built again once an atom has moved half of that.

    The host waits for the positions once in a step, to see whether the list still holds and to find the fragments.
    """

    def __init__(self, model: ForceField, batch: Batch, skin: float) -> None:
        self.model, self.batch, self.host_batch, self.skin = model, batch, batch.to("cpu"), skin
        self.cutoff, self.reach = model.config.cutoff, model.long_range.reach
        self.predictor, self.searches = Predictor(model, patience=0), 0

    def search(self, positions: Tensor) -> None:  # [replicas, atoms, 3]
        self.listed_at = positions.cpu()
        host = replace(self.host_batch, positions=self.listed_at.flatten(0, 1))
        self.model.check_geometry(host, "The simulated structure")
        self.host_pairs = find_pairs(host, self.cutoff + self.skin, reach=inf)
        self.pairs = self.host_pairs.to(positions.device)
        self.lasting_fragments = self._lasting_fragments(host)
        self.searches += 1

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:  # [replicas], [replicas, atoms, 3]
        on_host = positions.cpu()
        if not self.searches or (on_host - self.listed_at).square().sum(2).max() > (self.skin / 2) ** 2:
            self.search(positions)
        pairs = self._pairs(replace(self.host_batch, positions=on_host.flatten(0, 1)))
        energy, forces, _ = self.predictor(replace(self.batch, positions=positions.flatten(0, 1), pairs=pairs))
        return energy, forces.view_as(positions)

    def _pairs(self, host: Batch) -> Pairs:
        device, wants_molecules = self.batch.positions.device, self.model.long_range.molecules
        fragments, molecules = self.lasting_fragments, None
        wants_fragments = self.reach < inf and fragments is None
        if device.type == "cpu" or wants_fragments or wants_molecules:
            near = self.host_pairs.shorter_than(self.cutoff, host)
            if wants_fragments:
                fragments = find_fragments(host, near, self.cutoff, self.reach)
            if wants_molecules:
                _, molecules = find_molecules(host, near)
        if device.type == "cpu":
            return replace(near, fragments=fragments, molecules=molecules)
        # Pairs past the cutoff add nothing, so a GPU keeps the list that it has.
        return replace(self.pairs, fragments=fragments, molecules=molecules).to(device)

    def _lasting_fragments(self, host: Batch) -> Fragments | None:
        """Those that hold as long as the list does: joined with a skin to spare, and with a skin between them."""
        if self.reach == inf:
            return None
        firm = self.host_pairs.shorter_than(self.cutoff - self.skin, host)
        fragments = find_fragments(host, firm, self.cutoff, self.reach, margin=self.skin)
        return fragments.to(self.batch.positions.device) if fragments.links is None else None
