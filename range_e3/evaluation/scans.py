"""Energy along a coordinate, beside its labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from data_lmdb import InputError, Structure
from range_e3.evaluation.report import predictions
from range_e3.force_field import ForceField
from range_e3.plots import new_figure
from range_e3.tables import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_scans(
    models: Mapping[str, Sequence[ForceField]],  # one colour for each name, one line for each of its models
    scan: Sequence[Structure],
    along: str,
    panels: str | None = None,
    axis_label: str | None = None,
    reference_label: str = "reference",
) -> Figure:
    """`along` and `panels` are metadata keys. Every curve is zero where the labelled energy is lowest."""
    groups: dict[str, list[Structure]] = {}
    for index, structure in enumerate(scan):
        if structure.energy is None or not isinstance(structure.metadata.get(along), int | float):
            keys = ", ".join(structure.metadata) or "none"
            raise InputError(f"Structure {index} needs an energy and a number under {along!r}. Its keys: {keys}.")
        for members in models.values():
            members[0].check(structure, f"Structure {index}")
        groups.setdefault(str(structure.metadata.get(panels or "", "")), []).append(structure)

    figure, axes = new_figure(len(groups), width=5.0, height=3.8)
    for axis, (title, structures) in zip(axes, groups.items(), strict=True):
        structures.sort(key=lambda structure: structure.metadata[along])
        x = np.array([structure.metadata[along] for structure in structures])
        labels = np.array([structure.energy for structure in structures])
        handles = axis.plot(x, 1000 * (labels - labels.min()), "ko", markersize=3.5, zorder=3)
        for colour, members in enumerate(models.values()):
            energies = np.array(
                [torch.cat([p.energy for *_, p in predictions(m, structures)]).numpy() for m in members]
            )
            handles += axis.plot(x, 1000 * (energies.T - energies[:, labels.argmin()]), color=f"C{colour}")[:1]
        axis.set_title(printable(title), parse_math=False)
        axis.set_xlabel(printable(axis_label or along), parse_math=False)
        axis.set_ylabel("energy (meV)")
    for text in axes[-1].legend(handles, map(printable, [reference_label, *models])).get_texts():
        text.set_parse_math(False)
    return figure
