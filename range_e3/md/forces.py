"""A model's forces on moving atoms, with a neighbour list that outlives a step."""

from dataclasses import replace
from math import inf

from torch import Tensor

from data_lmdb import Batch, Fragments, Pairs, find_pairs
from data_lmdb.fragments import find_fragments, grouped
from range_e3.force_field import ForceField
from range_e3.predictor import Predictor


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
        device, molecules = self.batch.positions.device, self.model.long_range.molecules
        lasting = self.lasting_fragments
        reach = self.reach if lasting is None else inf  # of the fragments that are still to be found
        if device.type != "cpu" and reach == inf and not molecules:
            return replace(self.pairs, fragments=lasting)
        near = grouped(host, self.host_pairs.shorter_than(self.cutoff, host), self.cutoff, reach, molecules)
        if lasting is not None:
            near = replace(near, fragments=lasting)
        if device.type == "cpu":
            return near
        # Pairs past the cutoff add nothing, so a GPU keeps the list that it has.
        return replace(self.pairs, fragments=near.fragments, molecules=near.molecules).to(device)

    def _lasting_fragments(self, host: Batch) -> Fragments | None:
        """Those that hold as long as the list does: joined with a skin to spare, and with a skin between them."""
        if self.reach == inf:
            return None
        inner, outer = max(self.cutoff - self.skin, 0), self.reach + self.skin
        fragments = find_fragments(host, self.host_pairs.shorter_than(inner, host), inner, outer)
        if fragments.links is not None:
            return None
        return replace(fragments, cutoff=self.cutoff, reach=self.reach).to(self.batch.positions.device)
