"""The summary, tables and plots of a simulation, from its log and its trajectories."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from range_e3.md.config import MdConfig
from range_e3.md.folder import MdFolder, read_frames
from range_e3.md.observables import Observer
from range_e3.report.plots import new_figure
from range_e3.report.tables import printable, text_table, write_csv
from range_e3.runs.files import write_whole

BLOCKS = 5  # of each replica's run, for the standard error of the temperature
DRAWN_REPLICAS = 10


def ns_per_day(femtoseconds: float, seconds: float) -> float:
    return femtoseconds / 1e6 / (seconds / 86_400)


def write_report(folder: MdFolder, config: MdConfig, observer: Observer, steps: int, seconds: float) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "atoms": len(folder.start.masses),
        "replicas": config.replicas,
        "steps": steps,
        "time_ps": steps * config.timestep / 1000,
        "ns_per_day": ns_per_day(steps * config.timestep, seconds),
    }
    summary |= _log_report(folder, config) | _frames_report(folder, config, observer)
    write_whole(folder.path / "summary.json", json.dumps(summary, indent=2).encode() + b"\n")
    return summary


def describe_run(summary: Mapping[str, Any]) -> str:
    rows = [
        ["replicas × ps", f"{summary['replicas']} × {summary['time_ps']:g}"],
        ["ns/day, each replica", f"{summary['ns_per_day']:.3g}"],
        ["temperature (K)", f"{summary['temperature']:.1f}"],
        ["broken bonds", f"{summary['broken_bonds']} of {summary['bonds']}"],
    ]
    if "temperature_error" in summary:
        rows[2][1] += f" ± {summary['temperature_error']:.1f}"
    for name in ("drift", "fluctuation"):
        if f"energy_{name}" in summary:
            rows.append([f"energy {name} (meV/atom)", f"{1000 * summary[f'energy_{name}']:.3g}"])
    rows += [[f"mean {name}", f"{value:.3f}"] for name, value in summary["means"].items()]
    return text_table(rows + [[f"highest peak of {name} (Å)", f"{at:.2f}"] for name, at in summary["peaks"].items()])


def _kept(times: np.ndarray, config: MdConfig) -> np.ndarray:
    """At least the last."""
    return times >= min(config.observe.skip, times[-1])


def _log_report(folder: MdFolder, config: MdConfig) -> dict[str, float]:
    log = folder.read_log()
    times, kelvin = log["time_ps"][:, 0], log["temperature_K"]
    kind = "total" if config.ensemble == "nve" else "potential"
    energy = (log[f"{kind}_eV"] - log[f"{kind}_eV"][0]) / len(folder.start.masses)
    figure, axes = new_figure(2, width=5.0)
    for axis, (label, values) in zip(
        axes, (("temperature (K)", kelvin), (f"{kind} energy (meV/atom)", 1000 * energy)), strict=True
    ):
        axis.plot(times, values[:, :DRAWN_REPLICAS], linewidth=0.5)
        axis.set(xlabel="time (ps)", ylabel=label)
    figure.savefig(folder.path / "log.png")

    kept = _kept(times, config)
    found = {"temperature": float(kelvin[kept].mean())}
    if kept.sum() >= BLOCKS:
        means = np.array([block.mean(0) for block in np.array_split(kelvin[kept], BLOCKS)])
        found["temperature_error"] = float(means.std(ddof=1) / means.size**0.5)
    if config.ensemble == "nve" and kept.sum() > 2:
        slope, intercept = np.polyfit(times[kept], energy[kept], 1)
        found["energy_drift"] = float(np.abs(slope).max() * np.ptp(times[kept]))
        found["energy_fluctuation"] = float((energy[kept] - np.outer(times[kept], slope) - intercept).std())
    return found


def _frames_report(folder: MdFolder, config: MdConfig, observer: Observer) -> dict[str, Any]:
    rows, broken, bonds = [], 0, 0
    finals = list(read_frames(folder.final))
    last_written = finals[0].info["step"] // config.write_every * config.write_every * config.timestep / 1000
    curves, counted = np.zeros((len(observer.rdfs), len(observer.shells) - 1)), 0
    for replica in tqdm(range(config.replicas), desc="Measuring", unit=" replicas", leave=False, disable=None, delay=2):
        observer.follow(replica)
        ever_broken = observer.bonding.broken(finals[replica].positions)
        for atoms in read_frames(folder.trajectories[replica]):
            ever_broken |= observer.bonding.broken(atoms.positions)
            rows.append({"replica": replica, "time_ps": atoms.info["time_ps"]} | observer.measure(atoms.positions))
            if observer.rdfs and atoms.info["time_ps"] >= min(config.observe.skip, last_written):
                curves, counted = curves + observer.radial_distributions(atoms.positions), counted + 1
        broken, bonds = broken + int(ever_broken.sum()), bonds + len(ever_broken)

    series = {name: np.array([row[name] for row in rows]).reshape(config.replicas, -1).T for name in rows[0]}
    times, names = series["time_ps"][:, 0], list(series)[2:]
    kept = _kept(times, config)
    for stale in ("observables.csv", "observables.png", "rdf.csv", "rdf.png"):
        (folder.path / stale).unlink(missing_ok=True)
    if names:
        write_csv(folder.path / "observables.csv", list(series), (list(row.values()) for row in rows))
        figure, axes = new_figure(2, 5.0, 3.0, rows=len(names))
        for name, course, spread in zip(names, axes[::2], axes[1::2], strict=True):
            course.plot(
                times, series[name][:, :DRAWN_REPLICAS], "." if "°" in name else "-", linewidth=0.8, markersize=1
            )
            course.set(xlabel="time (ps)", ylabel=name)
            spread.hist(series[name][kept].ravel(), bins=50, density=True)
            spread.set(xlabel=name, ylabel="density")
        figure.savefig(folder.path / "observables.png")
    peaks = _rdf_report(folder, observer, curves / counted) if counted else {}
    means = {name: float(series[name][kept].mean()) for name in names if "°" not in name}
    return {"bonds": bonds, "broken_bonds": broken, "means": means, "peaks": peaks}


def _rdf_report(folder: MdFolder, observer: Observer, curves: np.ndarray) -> dict[str, float]:  # [rdfs, shells]
    radii = (observer.shells[1:] + observer.shells[:-1]) / 2
    write_csv(
        folder.path / "rdf.csv",
        ["r_angstrom", *(f"g {name}" for name in observer.rdfs)],
        np.c_[radii, curves.T].round(6),
    )
    figure, axes = new_figure(len(curves))
    for axis, name, curve in zip(axes, observer.rdfs, curves, strict=True):
        axis.plot(radii, curve)
        axis.set(title=printable(name), xlabel="r (Å)", ylabel="g(r)")
    figure.savefig(folder.path / "rdf.png")
    return {name: float(radii[curve.argmax()]) for name, curve in zip(observer.rdfs, curves, strict=True)}
