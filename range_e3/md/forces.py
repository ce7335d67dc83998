"""A model's forces on moving atoms, with a neighbour list that outlives a step."""

from dataclasses import replace
from math import inf

from torch import Tensor

from data_lmdb import Batch, Fragments, Pairs, find_pairs
from data_lmdb.neighbours.fragments import find_fragments, find_molecules
from range_e3.inference.predictor import Predictor
from range_e3.model.force_field import ForceField


class ModelForces:
    """The energies and forces of `model` for the replicas in `batch`, as a function of their positions.

    The neighbour list reaches `skin` (Å) past the cutoff, and is built again once an atom has moved half of that.
    The host waits for the positions once in a step, to see whether the list still holds and to find the fragments.
    `tape` is that of `Predictor`.
    """

    def __init__(self, model: ForceField, batch: Batch, skin: float, tape: bool = True) -> None:
        self.model = model
        self.batch = batch
        self.host_batch = batch.to("cpu")
        self.skin = skin
        self.cutoff = model.config.cutoff
        self.reach = model.long_range.reach
        self.predictor = Predictor(model, patience=0, tape=tape)
        self.searches = 0

    def __call__(
        self,
        positions: Tensor,  # [replicas, atoms, 3] Å
    ) -> tuple[Tensor, Tensor]:  # [replicas] eV, [replicas, atoms, 3] eV/Å
        host_positions = positions.cpu()
        if self._needs_search(host_positions):
            self.search(positions)
        pairs = self._current_pairs(self._on_host(host_positions))
        batch = replace(self.batch, positions=positions.flatten(0, 1), pairs=pairs)
        energy, forces, _ = self.predictor(batch)
        return energy, forces.view_as(positions)

    def search(self, positions: Tensor) -> None:  # [replicas, atoms, 3] Å
        """Build the neighbour list at `positions`, which are kept as `listed_at`."""
        self.listed_at = positions.cpu()
        host = self._on_host(self.listed_at)
        self.model.check_geometry(host, "The simulated structure")
        self.host_pairs = find_pairs(host, self.cutoff + self.skin, reach=inf)
        self.pairs = self.host_pairs.to(positions.device)
        self.lasting_fragments = self._find_lasting_fragments(host)
        self.searches += 1

    def _on_host(self, host_positions: Tensor) -> Batch:
        return replace(self.host_batch, positions=host_positions.flatten(0, 1))

    def _needs_search(self, host_positions: Tensor) -> bool:
        if self.searches == 0:
            return True
        squared_moves = (host_positions - self.listed_at).square().sum(2)
        return bool(squared_moves.max() > (self.skin / 2) ** 2)

    def _current_pairs(self, host: Batch) -> Pairs:
        """The listed pairs on the model's device, with the fragments and molecules of this step."""
        device = self.batch.positions.device
        on_cpu = device.type == "cpu"
        needs_fragments = self.reach < inf and self.lasting_fragments is None
        needs_molecules = self.model.long_range.molecules

        fragments = self.lasting_fragments
        molecules = None
        if on_cpu or needs_fragments or needs_molecules:
            within_cutoff = self.host_pairs.shorter_than(self.cutoff, host)
            if needs_fragments:
                fragments = find_fragments(host, within_cutoff, self.cutoff, self.reach)
            if needs_molecules:
                _, molecules = find_molecules(host, within_cutoff)
        if on_cpu:
            return replace(within_cutoff, fragments=fragments, molecules=molecules)
        # Pairs past the cutoff add nothing, so a GPU keeps the list that it has.
        return replace(self.pairs, fragments=fragments, molecules=molecules).to(device)

    def _find_lasting_fragments(self, host: Batch) -> Fragments | None:
        """Those that hold as long as the list does: joined with a skin to spare, and with a skin between them."""
        if self.reach == inf:
            return None
        firm_pairs = self.host_pairs.shorter_than(self.cutoff - self.skin, host)
        fragments = find_fragments(host, firm_pairs, self.cutoff, self.reach, margin=self.skin)
        if fragments.links is not None:
            return None
        return fragments.to(self.batch.positions.device)
