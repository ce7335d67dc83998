"""Run each model at constant energy in float64, at a timestep and at half of it, from the same velocities."""

from pathlib import Path

import numpy as np

from data_lmdb import InputError
from range_e3.cli import command_line
from range_e3.cli.parser import Parser
from range_e3.md import MdConfig, run_md
from range_e3.report.plots import new_figure
from range_e3.report.tables import printable
from range_e3.studies.results import find_models, write_table

LOG_FS = 5.0  # between two samples of the energy
FEWEST_SAMPLES = 4  # in the window


def total_energy(model: Path, structure: str, out: Path, timestep: float, time: float) -> tuple[np.ndarray, np.ndarray]:
    """Times in ps, and the total energy against the first in meV/atom, over `time` ps in steps of `timestep` fs."""
    folder = out / f"{timestep:g}-fs"
    every = max(round(LOG_FS / timestep), 1)
    config = MdConfig(ensemble="nve", dtype="float64", timestep=timestep, time=time, log_every=every, write_every=1000)
    atoms = run_md(model, structure, folder, config)["atoms"]
    log = np.genfromtxt(folder / "log.csv", delimiter=",", names=True, encoding="utf-8")
    log = log[log["time_ps"] <= time]  # the folder may hold a longer run of an earlier command
    return log["time_ps"], 1000 * (log["total_eV"] - log["total_eV"][0]) / atoms


def require_valid(timestep: float, time: float, window: float) -> None:
    """The two fluctuations can be compared only over one window that both runs span, with several samples in it."""
    if not timestep > 0:
        raise InputError(f"--timestep is {timestep:g}, but must be positive.")
    shortest = FEWEST_SAMPLES * max(LOG_FS, timestep) / 1000
    if not shortest <= window <= time:
        raise InputError(f"--window is {window:g} ps, but must lie between {shortest:g} ps and --time, {time:g} ps.")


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
        step, time, window = arguments.timestep, arguments.time, arguments.window
        require_valid(step, time, window)
        out, models = Path(arguments.out), find_models(arguments.models)
        rows = [["meV/atom", f"fluctuation, {step:g} fs", f"{step / 2:g} fs", "ratio", f"drift in {time:g} ps"]]
        figure, axes = new_figure(len(models))
        for number, (name, paths) in enumerate(models.items()):
            folder = out / f"model-{number}"
            times, coarse = total_energy(paths[0], arguments.structure, folder, step, time)
            fine_times, fine = total_energy(paths[0], arguments.structure, folder, step / 2, window)
            coarse_spread, fine_spread = coarse[times <= window].std(), fine.std()
            ratio = coarse_spread / fine_spread  # 4 if the only error is that of Verlet's steps
            slope, _ = np.polyfit(times, coarse, 1)
            rows.append(
                [name, f"{coarse_spread:.4f}", f"{fine_spread:.4f}", f"{ratio:.2f}", f"{slope * times[-1]:.4f}"]
            )

            axis = axes[number]
            axis.plot(times, coarse, linewidth=0.5, label=f"{step:g} fs")
            axis.plot(fine_times, fine, linewidth=0.5, label=f"{step / 2:g} fs")
            axis.set(xlabel="time (ps)", ylabel="total energy (meV/atom)")
            axis.set_title(printable(name), parse_math=False)
        axes[0].legend()
        figure.savefig(out / "conservation.png")
        print(write_table(rows, out / "conservation"))


if __name__ == "__main__":
    main()
