"""Means and spreads over seeds, drawn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING

from range_e3.costs import Cost
from range_e3.report.plots import new_figure
from range_e3.report.tables import printable
from range_e3.studies.comparison import COSTS, ERRORS, quantity
from range_e3.studies.results import VariantResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

GROUP_WIDTH = 0.8  # of a group's bars together; the groups stand 1 apart


def plot_sweep(
    lines: Mapping[str, Mapping[float, VariantResult]],  # for each name and each x, the variant that was trained
    costs: Mapping[str, Cost | None],  # by the name of the variant
    x_label: str,
) -> Figure:
    """A panel for each error and each cost, against the option that the study varies."""
    quantities = ERRORS | COSTS
    figure, panels = new_figure(len(quantities), width=3.3, height=3.2)
    for panel, (key, title) in zip(panels, quantities.items(), strict=True):
        values = {}
        for name, by_x in lines.items():
            values[name] = {x: quantity(result, key, costs) for x, result in by_x.items()}
        draw_lines(panel, values, x_label, title)
    panels[-1].legend()
    return figure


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
