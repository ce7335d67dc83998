"""A study's results over its seeds, as tables and a plot."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_lmdb import InputError
from range_e3.report.plots import new_figure
from range_e3.report.tables import latex_table, markdown_table, printable, spreadsheet_text, text_table, write_csv
from range_e3.studies.grid import Cell

SHOWN = {"energy_rmse_per_atom": "energy RMSE (meV/atom)", "forces_rmse": "force RMSE (meV/Å)"}
SHOWN |= {"stress_rmse": "stress RMSE (meV/Å³)"}
Metric = tuple[str, str]  # a split and a key of its errors


@dataclass
class VariantResult:
    name: str
    summaries: list[dict[str, Any]] = field(default_factory=list)
    runs: list[Path] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)
    pending: list[int] = field(default_factory=list)

    def values(self, metric: Metric) -> list[float]:
        """One for each finished seed, in meV."""
        found = (summary["errors"].get(metric[0], {}).get(metric[1]) for summary in self.summaries)
        return [1000 * value for value in found if value is not None]

    def facts(self) -> dict[str, str]:
        steps = [summary["seconds_per_step"] for summary in self.summaries]
        return {
            "n": str(len(self.summaries)),
            "parameters": str(self.summaries[0]["parameters"]) if steps else "",
            "ms per step": f"{1000 * statistics.median(steps):.1f}" if steps else "",
            "failed seeds": " ".join(map(str, self.failed)),
            "pending seeds": " ".join(map(str, self.pending)),
        }


def mean_and_spread(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The spread is the sample standard deviation, which one seed does not have."""
    return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None


def collect(cells: Sequence[Cell]) -> list[VariantResult]:
    results = {cell.variant: VariantResult(cell.variant) for cell in cells}
    for cell in cells:
        result = results[cell.variant]
        if cell.finished:
            result.runs.append(cell.folder)
            result.summaries.append(json.loads((cell.folder / "summary.json").read_text(encoding="utf-8")))
        else:
            (result.failed if cell.failure.exists() else result.pending).append(cell.config.seed)
    return list(results.values())


def find_models(paths: Sequence[str]) -> dict[str, list[Path]]:
    """The finished seeds in each variant's folder, under its name; any other path stands for itself."""
    found = {}
    for path in map(Path, paths):
        seeds = sorted(summary.parent for summary in path.glob("seed-*/summary.json"))
        name = path.name.rpartition("-")[0] if seeds else str(path)
        if name in found:
            raise InputError(f"Two paths stand for {name}, perhaps from two recipes. Leave out {path} or the other.")
        found[name] = seeds or [path]
    return found


def write_results(results: Sequence[VariantResult], folder: Path) -> str:
    """Writes results.md, .tex, .csv and .png, and returns the table as text."""

    def available(splits: Sequence[str], keys: Sequence[str]) -> list[Metric]:
        return [(split, key) for split in splits for key in keys if any(r.values((split, key)) for r in results)]

    shown = available(["valid", "test"], list(SHOWN))
    facts = [name for name in results[0].facts() if any(result.facts()[name] for result in results)]
    rows = [["variant", *(f"{split} {SHOWN[key]}" for split, key in shown), *facts]]
    for result in results:
        errors = [plus_minus(*mean_and_spread(result.values(metric))) for metric in shown]
        rows.append([result.name, *errors, *(result.facts()[name] for name in facts)])

    table = write_table(rows, folder / "results")
    kinds = ["energy_{}", "energy_{}_per_atom", "forces_{}", "stress_{}"]
    every = available(["train", "valid", "test"], [kind.format(norm) for kind in kinds for norm in ("mae", "rmse")])
    _write_csv(results, every, folder / "results.csv")
    if shown:
        _plot(results, [metric for metric in shown if metric[0] == shown[-1][0]], folder / "results.png")
    return table


def write_table(rows: Sequence[Sequence[str]], stem: Path) -> str:
    """Writes it as .md and .tex, and returns it as text."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text(markdown_table(rows), encoding="utf-8")
    stem.with_suffix(".tex").write_text(latex_table(rows), encoding="utf-8")
    return text_table(rows)


def plus_minus(mean: float | None, spread: float | None) -> str:
    if mean is None:
        return "-"
    decimals = 1 if mean >= 10 else 2 if mean >= 1 else 3
    return f"{mean:.{decimals}f}" + ("" if spread is None else f" ± {spread:.{decimals}f}")


def _write_csv(results: Sequence[VariantResult], metrics: Sequence[Metric], path: Path) -> None:
    names, rows = [f"{split}_{key}_{part}_meV" for split, key in metrics for part in ("mean", "spread")], []
    for result in results:
        numbers = [number for metric in metrics for number in mean_and_spread(result.values(metric))]
        rows.append([spreadsheet_text(result.name), *result.facts().values(), *numbers])
    write_csv(path, ["variant", *(name.replace(" ", "_") for name in results[0].facts()), *names], rows)


def _plot(results: Sequence[VariantResult], metrics: Sequence[Metric], path: Path) -> None:
    """A bar for the mean and a dot for each seed."""
    names = [printable(result.name)[:70] + (" (failed seeds)" if result.failed else "") for result in results]
    width = 3.4 + 0.08 * max(map(len, names)) / len(metrics)
    figure, axes = new_figure(len(metrics), width, height=min(1.0 + 0.35 * len(results), 100))
    for axis, metric in zip(axes, metrics, strict=True):
        for row, result in enumerate(results):
            if values := result.values(metric):
                axis.barh(row, statistics.fmean(values), color="#9ecae1")
                axis.plot(values, [row] * len(values), "k.")
        axis.set_yticks(range(len(results)), names if axis is axes[0] else [""] * len(names), parse_math=False)
        axis.set(xlabel=f"{metric[0]} {SHOWN[metric[1]]}", ylim=(len(results) - 0.5, -0.5))
    figure.savefig(path)
