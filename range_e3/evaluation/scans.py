"""Energy along a coordinate, beside its labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from ase.symbols import Symbols

from data_lmdb import InputError, Structure
from range_e3.evaluation.report import predictions
from range_e3.force_field import ForceField
from range_e3.plots import new_figure
from range_e3.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_PANELS = 8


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
        groups.setdefault(str(structure.metadata.get(panels or "", "")), []).append(structure)
    return {title: sorted(group, key=lambda structure: structure.metadata[along]) for title, group in groups.items()}


def draw_scan(
    axis: Axes,
    models: Mapping[str, Sequence[ForceField]],
    structures: Sequence[Structure],
    along: str,
    reference_label: str | None,  # None for no legend
) -> None:
    """Every curve is zero where the labelled energy is lowest. Only some of the structures need a label."""
    x = np.array([structure.metadata[along] for structure in structures])
    labels = np.array([structure.energy for structure in structures], dtype=float)
    lowest = np.nanargmin(labels)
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


def rigid_scans(data: Sequence[Structure], symbol: str, span: float, points: int = 21) -> dict[str, list[Structure]]:
    """For each composition, its lowest structure with one end pulled outwards, under the metadata key `shift` (Å).

    In a molecule, the atom of that element farthest from the centroid moves away from it. In a cell, all atoms of
    the element move along the normal of the first two cell vectors, away from the others.
    """
    lowest: dict[str, Structure] = {}
    for structure in data:
        formula = Symbols(structure.numbers).get_chemical_formula()
        if structure.energy is not None and (formula not in lowest or structure.energy < lowest[formula].energy):  # type: ignore[operator]
            lowest[formula] = structure
    if not 0 < len(lowest) <= MOST_PANELS:
        raise InputError(
            f"The data has energies for {len(lowest)} compositions, but a figure takes 1 to {MOST_PANELS}."
        )
    scans = {}
    for formula, structure in sorted(lowest.items()):
        chosen = np.array(list(Symbols(structure.numbers))) == symbol
        if not chosen.any():
            raise InputError(f"{formula} has no {symbol} to move. Name an element that every structure has.")
        offsets = structure.positions - structure.positions.mean(0)
        if structure.pbc.any():
            normal = np.cross(*structure.cell[:2])
            direction = normal * np.sign(offsets[chosen].mean(0) @ normal)
        else:
            chosen = np.arange(len(offsets)) == (np.linalg.norm(offsets, axis=1) * chosen).argmax()
            direction = offsets[chosen][0]
        step = chosen[:, None] * direction / np.linalg.norm(direction)
        scans[formula] = [
            replace(
                structure,
                positions=structure.positions + shift * step,
                metadata={"shift": shift},
                energy=None if shift else structure.energy,
            )
            for shift in (np.arange(-(points // 2), points // 2 + 1) * span / (points // 2)).tolist()
        ]
    return scans
