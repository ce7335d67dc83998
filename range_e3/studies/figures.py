"""Means and spreads over seeds, drawn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING

from range_e3.report.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GROUP_WIDTH = 0.8  # of a group's bars together; the groups stand 1 apart


def draw_lines(
    panel: Axes,
    lines: Mapping[str, Mapping[float, Sequence[float]]],  # for each name and each x, the seeds' values
    x_label: str,
    y_label: str,
) -> None:
    """For each name, a line through the means, and a dot for each seed."""
    for number, (name, by_x) in enumerate(lines.items()):
        colour = f"C{number}"
        measured = {x: values for x, values in sorted(by_x.items()) if values}
        means = [fmean(values) for values in measured.values()]
        panel.plot(list(measured), means, "o-", color=colour, label=name)
        for x, values in measured.items():
            panel.plot([x] * len(values), values, ".", color=colour, alpha=0.5)
    every_x = set(chain.from_iterable(lines.values()))
    panel.set(xlabel=x_label, ylabel=y_label, xticks=sorted(every_x))


def draw_bars(
    panel: Axes,
    bars: Mapping[str, Mapping[str, Sequence[float]]],  # for each name and each group, the seeds' values
    y_label: str,
) -> None:
    """In each group, a bar for each name's mean, and a dot for each seed."""
    groups = list(dict.fromkeys(chain.from_iterable(bars.values())))
    bar_width = GROUP_WIDTH / len(bars)
    for number, (name, by_group) in enumerate(bars.items()):
        offset = (number + 0.5) * bar_width - GROUP_WIDTH / 2  # of this name's bar from the middle of its group
        measured = {groups.index(group) + offset: values for group, values in by_group.items() if values}
        means = [fmean(values) for values in measured.values()]
        panel.bar(list(measured), means, bar_width, color=f"C{number}", label=name)
        for x, values in measured.items():
            panel.plot([x] * len(values), values, "k.", markersize=3)
    panel.set_xticks(range(len(groups)), map(printable, groups), parse_math=False)
    panel.set_ylabel(y_label)
