"""Energy along a coordinate, beside its labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from data_lmdb import InputError, Structure
from range_e3.evaluation.report import predictions
from range_e3.model.force_field import ForceField
from range_e3.report.plots import new_figure
from range_e3.report.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_scans(
    models: Mapping[str, Sequence[ForceField]],  # one colour for each name, one line for each of its models
    scan: Sequence[Structure],
    along: str,
    panels: str | None = None,
    axis_label: str | None = None,
    reference_label: str = "reference",
) -> Figure:
    """`along` and `panels` are metadata keys."""
    groups = scan_groups(scan, along, panels)
    figure, axes = new_figure(len(groups), width=5.0, height=3.8)
    for axis, (title, structures) in zip(axes, groups.items(), strict=True):
        draw_scan(axis, models, structures, along, reference_label if axis is axes[-1] else None)
        axis.set_title(printable(title), parse_math=False)
        axis.set_xlabel(printable(axis_label or along), parse_math=False)
    return figure


def scan_groups(scan: Sequence[Structure], along: str, panels: str | None) -> dict[str, list[Structure]]:
    """The structures of each panel, in the order of the coordinate."""
    groups: dict[str, list[Structure]] = {}
    for index, structure in enumerate(scan):
        if structure.energy is None or not isinstance(structure.metadata.get(along), int | float):
            keys = ", ".join(structure.metadata) or "none"
            raise InputError(f"Structure {index} needs an energy and a number under {along!r}. Its keys: {keys}.")
        if panels and panels not in structure.metadata:
            raise InputError(f"Structure {index} has no key {panels!r}. Its keys: {', '.join(structure.metadata)}.")
        groups.setdefault(str(structure.metadata.get(panels or "", "")), []).append(structure)
    return {title: sorted(group, key=lambda structure: structure.metadata[along]) for title, group in groups.items()}


def draw_scan(
    axis: Axes,
    models: Mapping[str, Sequence[ForceField]],
    structures: Sequence[Structure],
    along: str,
    reference_label: str | None,  # None for no legend
) -> None:
    """Every curve is zero where the labelled energy is lowest. Without any label, in the middle."""
    x = np.array([structure.metadata[along] for structure in structures])
    labels = np.array([structure.energy for structure in structures], dtype=float)
    lowest = len(labels) // 2 if np.isnan(labels).all() else np.nanargmin(labels)
    handles = axis.plot(x, 1000 * (labels - labels[lowest]), "ko", markersize=3.5, zorder=3)
    for colour, members in enumerate(models.values()):
        for value, structure in zip(x, structures, strict=True):
            members[0].check(structure, f"The structure at {along} {value:g}")
        energies = np.array([torch.cat([p.energy for *_, p in predictions(m, structures)]).numpy() for m in members])
        handles += axis.plot(x, 1000 * (energies.T - energies[:, lowest]), color=f"C{colour}", linewidth=1.2)[:1]
    axis.set_ylabel("energy (meV)")
    if reference_label is not None:
        for text in axis.legend(handles, map(printable, [reference_label, *models])).get_texts():
            text.set_parse_math(False)
