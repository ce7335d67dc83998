"""Set a bead model against its priors alone: forces on held-out data, and dihedrals in MD beside the data's."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from ase.geometry import find_mic

import range_e3
from data_lmdb import InputError, Subset, open_data, require_new_folder, select
from range_e3.cli import command_line
from range_e3.cli.parser import Parser
from range_e3.evaluation import error_table, evaluate
from range_e3.md import MdConfig, Observables, run_md
from range_e3.md.observables import dihedral
from range_e3.report.plots import new_figure
from range_e3.report.tables import text_table

EDGES = np.linspace(-180, 180, 37)


def jensen_shannon(first: np.ndarray, second: np.ndarray) -> float:
    """Of two histograms, in bits: 0 for the same distribution, 1 for disjoint ones."""
    p, q = first / first.sum(), second / second.sum()
    return sum(float(r[r > 0] @ np.log2(2 * r[r > 0] / (p + q)[r > 0])) for r in (p, q)) / 2


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("model", help="a model file or a run folder")
    parser.add_argument("data", help="shards or a bead file")
    parser.add_argument("--where", required=True, help="the condition that the held-out structures meet")
    parser.add_argument("--out", required=True, help="a new folder")
    parser.add_argument("--dihedrals", nargs="+", default=["0/1/2/3", "1/2/3/4"])
    parser.add_argument("--replicas", type=int, default=100)
    parser.add_argument("--time", type=float, default=100.0, help="of each replica, in ps; the first tenth is left out")
    parser.add_argument("--timestep", type=float, default=4.0, help="in fs")
    with command_line():
        arguments = parser.parse_args()
        out, model, data = require_new_folder(arguments.out), range_e3.load(arguments.model), open_data(arguments.data)
        if model.calibration.priors is None:
            raise InputError(f"{arguments.model} is not a model of beads.")
        priors = range_e3.load(arguments.model)
        priors.calibration = replace(priors.calibration, energy_scale=0.0)  # the network's unit of energy
        models, held_out = {"model": model, "priors": priors}, Subset(data, select(data, arguments.where))
        print(error_table((name, evaluate(each, held_out)) for name, each in models.items()))

        config = MdConfig(
            timestep=arguments.timestep,
            time=arguments.time,
            replicas=arguments.replicas,
            frames=tuple(np.linspace(0, len(data) - 1, arguments.replicas).astype(int).tolist()),
            write_every=250,
            log_every=250,
            observe=Observables(dihedrals=tuple(arguments.dihedrals), skip=arguments.time / 10),
        )
        out.mkdir(parents=True, exist_ok=True)
        angles = {}
        for name, each in models.items():
            range_e3.save(each, out / f"{name}.safetensors")
            run_md(out / f"{name}.safetensors", arguments.data, out / name, config)
            table = np.loadtxt(out / name / "observables.csv", delimiter=",", skiprows=1, encoding="utf-8")
            angles[name] = table[table[:, 1] >= config.observe.skip, 2:]
        quartets = np.array([name.split("/") for name in arguments.dihedrals], dtype=int)
        bonds = np.array([np.diff(structure.positions[quartets], axis=1) for structure in data])
        angles["data"] = dihedral(find_mic(bonds.reshape(-1, 3), data[0].cell, data[0].pbc)[0].reshape(bonds.shape))
        print("\n" + compare(angles, arguments.dihedrals, out))


def compare(angles: dict[str, np.ndarray], names: list[str], out: Path) -> str:  # each [frames, dihedrals]
    figure, axes = new_figure(len(names))
    rows = [["Jensen-Shannon divergence (bits)", "model", "priors"]]
    for column, (axis, title) in enumerate(zip(axes, names, strict=True)):
        density = {name: np.histogram(found[:, column], EDGES, density=True)[0] for name, found in angles.items()}
        axis.stairs(density["data"], EDGES, fill=True, color="0.8", label="data")
        for name in ("model", "priors"):
            axis.stairs(density[name], EDGES, linewidth=1.5, label=name)
        axis.set(xlabel=f"dihedral {title} (°)", ylabel="density", xticks=range(-180, 181, 90))
        rows.append([title, *(f"{jensen_shannon(density[name], density['data']):.3f}" for name in rows[0][1:])])
    axes[0].legend()
    figure.savefig(out / "dihedrals.png")
    return text_table(rows)


if __name__ == "__main__":
    main()
