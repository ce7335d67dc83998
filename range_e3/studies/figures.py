"""Means and spreads over seeds, drawn."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from range_e3.report.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_lines(axis: Axes, lines: Mapping[str, Mapping[float, Sequence[float]]], x: str, y: str) -> None:
    """For each name, the seeds' values at each x: a line through their means, and a dot for each."""
    for colour, (name, points) in enumerate(lines.items()):
        measured = {at: values for at, values in sorted(points.items()) if values}
        axis.plot(list(measured), list(map(statistics.fmean, measured.values())), "o-", color=f"C{colour}", label=name)
        for at, values in measured.items():
            axis.plot([at] * len(values), values, ".", color=f"C{colour}", alpha=0.5)
    axis.set(xlabel=x, ylabel=y, xticks=sorted({at for points in lines.values() for at in points}))


def draw_bars(axis: Axes, bars: Mapping[str, Mapping[str, Sequence[float]]], y: str) -> None:
    """For each name, the seeds' values in each group: a bar for their mean, and a dot for each."""
    groups, width = list(dict.fromkeys(group for values in bars.values() for group in values)), 0.8 / len(bars)
    for number, (name, by_group) in enumerate(bars.items()):
        placed = {groups.index(group) - 0.4 + (number + 0.5) * width: v for group, v in by_group.items() if v}
        axis.bar(list(placed), list(map(statistics.fmean, placed.values())), width, color=f"C{number}", label=name)
        for at, values in placed.items():
            axis.plot([at] * len(values), values, "k.", markersize=3)
    axis.set_xticks(range(len(groups)), map(printable, groups), parse_math=False)
    axis.set_ylabel(y)
