"""NaCl and AuMgO: for each backbone with and without masters, the energy along a displacement."""

from itertools import product
from typing import Any

from jsonargparse import Namespace

from data_lmdb import InputError, summarize
from range_e3 import load
from range_e3.analysis.scans import draw_scan, scan_groups
from range_e3.cli import command_line
from range_e3.cli.flags import run_config
from range_e3.cli.study import add_methods, run_study, study_parser
from range_e3.report.plots import new_figure
from range_e3.report.tables import printable
from range_e3.studies.comparison import held_out
from range_e3.studies.displacement import rigid_scans
from range_e3.studies.methods import method_options
from range_e3.studies.results import VariantResult, mean_and_spread, plus_minus
from range_e3.training.run_data import RunData

BACKBONES = ["schnet", "painn", "so3krates", "nequip", "mace"]


def read_scans(arguments: Namespace) -> dict[str, Any]:
    if bool(arguments.scan) == bool(arguments.move):
        raise InputError("Give either --scan, a file of labelled structures, or --move, an element to displace.")
    data = run_config(arguments).data
    files = RunData(data)
    training = files.train
    if arguments.move:
        return rigid_scans(training, arguments.move, arguments.span)
    scan = files.open(arguments.scan)
    if unknown := summarize(scan).elements.keys() - summarize(training).elements.keys():
        raise InputError(f"{arguments.scan} holds {', '.join(sorted(unknown))}, which {data.train} lacks.")
    return scan_groups(scan, arguments.along, arguments.panels)


def report(results: dict[str, VariantResult], arguments: Namespace) -> tuple[list[list[str]], Any]:
    scans, along = read_scans(arguments), arguments.along if arguments.scan else "shift"
    figure, axes = new_figure(len(arguments.backbones), 3.0, 2.8, rows=len(scans))
    for axis, (title, backbone) in zip(axes, product(scans, arguments.backbones), strict=True):
        runs = {method: results[f"{backbone} {method}"].runs for method in arguments.methods}
        models = {method: [load(run) for run in folders] for method, folders in runs.items() if folders}
        draw_scan(axis, models, scans[title], along, "label" if axis is axes[0] else None)
        axis.set_title(printable(f"{backbone}, {title}"), parse_math=False)
        axis.set_xlabel(printable(along), parse_math=False)

    first, *others = arguments.methods
    rows = [["force RMSE (meV/Å)", *arguments.methods, *(f"{method} / {first}" for method in others)]]
    for backbone in arguments.backbones:
        errors = [mean_and_spread(held_out(results[f"{backbone} {m}"], "forces_rmse")) for m in arguments.methods]
        ratios = [f"{mean / errors[0][0]:.2f}" if mean and errors[0][0] else "-" for mean, _ in errors[1:]]
        rows.append([backbone, *(plus_minus(*error) for error in errors), *ratios])
    return rows, figure


def main() -> None:
    parser = study_parser(__doc__)
    add_methods(parser, ["local", "range", "degree-2"])
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--scan", help="labelled structures along a coordinate")
    parser.add_argument("--along", default="displacement", help="the scan's metadata key of that coordinate")
    parser.add_argument("--panels", help="the scan's metadata key that tells its curves apart")
    parser.add_argument("--move", help="without a scan: the element to pull outwards")
    parser.add_argument("--span", type=float, default=0.4, help="how far it moves each way, in Å")
    with command_line():
        arguments = parser.parse_args()
        read_scans(arguments)  # a mistake shows before the training
        pairs = product(arguments.backbones, arguments.methods)
        run_study(arguments, {f"{b} {method}": method_options(method, backbone=b) for b, method in pairs}, report)


if __name__ == "__main__":
    main()
