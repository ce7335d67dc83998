"""Errors laid out for people, in thousandths of the labels' units."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from data_lmdb import LABELS
from range_e3.evaluation.errors import metric_key, metric_kinds
from range_e3.report.tables import text_table


class Metric(NamedTuple):
    """One key of `Errors.metrics`."""

    label: str
    norm: str  # mae or rmse
    per_atom: bool

    @property
    def key(self) -> str:
        """Such as energy_rmse_per_atom."""
        return metric_key(self.label, self.norm, self.per_atom)

    @property
    def title(self) -> str:
        """Such as "force RMSE"."""
        quantity = "force" if self.label == "forces" else self.label.replace("_", " ")
        return f"{quantity} {self.norm.upper()}"

    @property
    def unit(self) -> str:
        """Of 1000 times the value, such as meV/atom."""
        return f"m{LABELS[self.label].unit}" + ("/atom" if self.per_atom else "")


def all_metrics() -> list[Metric]:
    """In the order of a table's columns."""
    return [Metric(name, norm, per_atom) for name, per_atom in metric_kinds() for norm in ("mae", "rmse")]


def headline_metrics() -> list[Metric]:
    """One for each label: its RMSE, per atom where there is such."""
    by_label = {metric.label: metric for metric in all_metrics()}  # the last of each stays
    return list(by_label.values())


def error_table(rows: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    """One line for each name and its metrics. A label that only some structures have gets a count of its own."""
    rows = list(rows)
    results = [metrics for _, metrics in rows]
    shown = [metric for metric in all_metrics() if any(each.get(metric.key) is not None for each in results)]
    counts = ["structures"]
    for key in dict.fromkeys(f"with_{metric.label}" for metric in shown):
        if any(each.get(key, 0) != each["structures"] for each in results):
            counts.append(key)

    titles = ["", *(key.replace("_", " ") for key in counts), *(metric.title for metric in shown)]
    units = ["", *("" for _ in counts), *(metric.unit for metric in shown)]
    lines = [
        [name, *(str(metrics.get(key, 0)) for key in counts), *(_cell(metric, metrics) for metric in shown)]
        for name, metrics in rows
    ]
    return text_table([titles, units, *lines])


def _cell(metric: Metric, metrics: Mapping[str, Any]) -> str:
    value = metrics.get(metric.key)
    decimals = 3 if metric.per_atom else 2
    return "-" if value is None else f"{1000 * value:.{decimals}f}"
