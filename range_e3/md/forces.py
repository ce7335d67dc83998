"""A model's forces on moving atoms, with a neighbour list that outlives a step."""

from dataclasses import replace

from torch import Tensor

from data_lmdb import Batch
from data_lmdb.neighbours.skin import SkinList
from range_e3.inference.predictor import Predictor
from range_e3.model.force_field import ForceField


class ModelForces:
    """The energies and forces of `model` for the replicas in `batch`, as a function of their positions.

    The neighbour list reaches `skin` (Å) past the cutoff, and is built again once an atom has moved half of that.
    The host fetches the positions once in a step, to see whether the list still holds and to find the fragments.
    `tape` is that of `Predictor`. `latest` is the batch of the last call, with its pairs.
    """

    def __init__(self, model: ForceField, batch: Batch, skin: float, tape: bool = True) -> None:
        self.model = model
        self.batch = batch
        self.latest = batch
        self.host_batch = batch.to("cpu")
        self.skin = skin
        self.predictor = Predictor(model, patience=0, tape=tape)
        self.searches = 0

    def __call__(
        self,
        positions: Tensor,  # [replicas, atoms, 3] Å
    ) -> tuple[Tensor, Tensor]:  # [replicas] eV, [replicas, atoms, 3] eV/Å
        host, batch = self._batches_at(positions)
        holds = self.searches > 0 and self.skin_list.holds(host)
        ready = self.skin_list.with_pairs(host, batch) if holds else self.search(positions)
        self.latest = ready
        energy, forces, _ = self.predictor(ready)
        return energy, forces.view_as(positions)

    def search(self, positions: Tensor) -> Batch:  # [replicas, atoms, 3] Å
        """Build the neighbour list at `positions`, which are kept as `listed_at`. Returns the batch there."""
        host, batch = self._batches_at(positions)
        model = self.model
        self.listed_at = host.positions.view(positions.shape)
        self.skin_list = SkinList(host, positions.device, model.config.cutoff, self.skin, **model.grouping)
        self.searches += 1
        ready = self.skin_list.with_pairs(host, batch)
        model.check_geometry(ready, "The simulated structure")
        return ready

    def _batches_at(self, positions: Tensor) -> tuple[Batch, Batch]:
        """On the host, and on the model's device."""
        host = replace(self.host_batch, positions=positions.cpu().flatten(0, 1))
        return host, host if positions.is_cpu else replace(self.batch, positions=positions.flatten(0, 1))
