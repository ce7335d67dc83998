"""A calculator's structures on their way to the model."""

from dataclasses import replace
from typing import Any

import torch

from data_lmdb import Batch, ReadOptions, Structure, adjust, collate
from data_lmdb.neighbours.search import is_searched_on
from data_lmdb.neighbours.skin import SkinList, largest_change
from data_lmdb.upload import upload
from range_e3.model.force_field import ForceField

SKIN = 1.0  # Å
FEWEST_CALLS = 3  # that a list with a skin must promise to serve, since it costs about as much as that many without
SOURCE = "The structure"


class Staging:
    """Checks each structure for `model`, and brings it to the model's device with its pairs. A copy starts afresh.

    On a GPU, one `SkinList` serves many calls while the atoms move in small steps. Any other structure gets a plain
    search, and so does each on the CPU, where no bit of a result may depend on the calls before.
    """

    def __init__(self, model: ForceField) -> None:
        self.model = model
        self.skin_list: SkinList | None = None
        self._last_host: Batch | None = None
        self._listed: Batch | None = None  # the list's structure on the device

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)

    def __call__(self, structure: Structure) -> Batch:
        """A batch for the model."""
        device = self.model.device
        if device.type == "cpu":
            self.model.check_composition(structure, SOURCE)  # the search for pairs checks the rest
            return collate([structure])
        if self.model.calibration.reading.ignore_cell:
            structure = adjust(structure, ReadOptions(ignore_cell=True))
        host = collate([structure])
        batch = self._on_device(structure, host, device)
        self._last_host = host
        return batch

    def _on_device(self, structure: Structure, host: Batch, device: torch.device) -> Batch:
        model = self.model
        if self.skin_list is None or self.skin_list.device != device or not self.skin_list.holds(host):
            self.skin_list = None
            model.check_composition(structure, SOURCE)
            if not self._is_a_small_step(host):
                searched = upload(host, device) if is_searched_on(device, host) else host
                return upload(model.ready(searched), device)
            self._listed = upload(host, device)
            self.skin_list = SkinList(host, device, model.config.cutoff, SKIN, **model.grouping)
        assert self._listed is not None
        batch = self.skin_list.with_pairs(host, replace(self._listed, positions=host.positions, cell=host.cell))
        model.check_geometry(batch, SOURCE)
        return batch

    def _is_a_small_step(self, host: Batch) -> bool:
        if self._last_host is None:
            return False
        return FEWEST_CALLS * largest_change(self._last_host, host, self.model.config.cutoff + SKIN) < SKIN
