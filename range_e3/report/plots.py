"""Figures that need no display and change no global setting."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def new_figure(panels: int, width: float = 4.2, height: float = 3.6, rows: int = 1) -> tuple[Figure, list[Axes]]:
    """Rows of panels side by side, each of this size in inches. They are listed row by row."""
    from matplotlib.figure import Figure  # half a second that most commands need not wait for

    figure = Figure(figsize=(width * panels, height * rows), dpi=120, layout="constrained")
    return figure, list(figure.subplots(rows, panels, squeeze=False).flat)
