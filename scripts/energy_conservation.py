"""Run each model at constant energy in float64, at a timestep and at half of it, from the same velocities."""

from pathlib import Path

import numpy as np

from range_e3.cli import command_line
from range_e3.cli.parser import Parser
from range_e3.md import MdConfig, run_md
from range_e3.report.plots import new_figure
from range_e3.report.tables import printable
from range_e3.studies.results import find_models, write_table

LOG_FS = 5.0


def total_energy(model: Path, structure: str, out: Path, timestep: float, time: float) -> tuple[np.ndarray, np.ndarray]:
    """Times in ps, and the total energy against the first in meV/atom."""
    every = max(round(LOG_FS / timestep), 1)
    config = MdConfig(ensemble="nve", dtype="float64", timestep=timestep, time=time, log_every=every, write_every=1000)
    atoms = run_md(model, structure, out / f"{timestep:g}-fs", config)["atoms"]
    log = np.genfromtxt(out / f"{timestep:g}-fs" / "log.csv", delimiter=",", names=True, encoding="utf-8")
    return log["time_ps"], 1000 * (log["total_eV"] - log["total_eV"][0]) / atoms


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("structure", help="a file to start from")
    parser.add_argument("models", nargs="+", help="model files, run folders, or the folders of a study's variants")
    parser.add_argument("--out", required=True, help="a folder; the same command again continues")
    parser.add_argument("--timestep", type=float, default=0.5, help="in fs")
    parser.add_argument("--time", type=float, default=10.0, help="in ps, for the drift")
    parser.add_argument("--window", type=float, default=1.0, help="in ps, for the fluctuation")
    with command_line():
        arguments = parser.parse_args()
        out, step, models = Path(arguments.out), arguments.timestep, find_models(arguments.models)
        rows = [
            ["meV/atom", f"fluctuation, {step:g} fs", f"{step / 2:g} fs", "ratio", f"drift in {arguments.time:g} ps"]
        ]
        figure, axes = new_figure(len(models))
        for number, (axis, (name, paths)) in enumerate(zip(axes, models.items(), strict=True)):
            times, coarse = total_energy(paths[0], arguments.structure, out / f"model-{number}", step, arguments.time)
            early, fine = total_energy(
                paths[0], arguments.structure, out / f"model-{number}", step / 2, arguments.window
            )
            spreads, drift = (
                (coarse[times <= arguments.window].std(), fine.std()),
                np.polyfit(times, coarse, 1)[0] * times[-1],
            )
            rows.append([name, *(f"{x:.4f}" for x in spreads), f"{spreads[0] / spreads[1]:.2f}", f"{drift:.4f}"])
            axis.plot(times, coarse, linewidth=0.5, label=f"{step:g} fs")
            axis.plot(early, fine, linewidth=0.5, label=f"{step / 2:g} fs")
            axis.set(xlabel="time (ps)", ylabel="total energy (meV/atom)")
            axis.set_title(printable(name), parse_math=False)
        axes[0].legend()
        figure.savefig(out / "conservation.png")
        print(write_table(rows, out / "conservation"))


if __name__ == "__main__":
    main()
