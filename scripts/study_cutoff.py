"""AQM: error, time and memory against the cutoff, with and without masters."""

from itertools import product
from typing import Any

from jsonargparse import Namespace

from range_e3.cli import command_line
from range_e3.cli.flags import run_config
from range_e3.cli.study import add_methods, run_study, study_parser
from range_e3.report.plots import new_figure
from range_e3.studies.comparison import COSTS, ERRORS, comparison_rows, quantity, training_costs
from range_e3.studies.figures import draw_lines
from range_e3.studies.methods import method_options
from range_e3.studies.results import VariantResult


def name(method: str, cutoff: float) -> str:
    return f"{method}, {cutoff:g} Å"


def report(results: dict[str, VariantResult], arguments: Namespace) -> tuple[list[list[str]], Any]:
    costs = training_costs(results.values(), run_config(arguments))
    figure, axes = new_figure(4, 3.3, 3.2)
    for axis, (key, title) in zip(axes, (ERRORS | COSTS).items(), strict=True):
        lines = {
            method: {cutoff: quantity(results[name(method, cutoff)], key, costs) for cutoff in arguments.cutoffs}
            for method in arguments.methods
        }
        draw_lines(axis, lines, "cutoff (Å)", title)
    axes[-1].legend()
    return comparison_rows(results.values(), costs), figure


def main() -> None:
    parser = study_parser(__doc__)
    add_methods(parser, ["local", "range", "degree-2"])
    parser.add_argument("--cutoffs", nargs="+", type=float, default=[5.0, 7.0, 9.0, 12.0], help="in Å")
    with command_line():
        arguments = parser.parse_args()
        pairs = product(arguments.methods, arguments.cutoffs)
        run_study(arguments, {name(m, cutoff): method_options(m, cutoff=cutoff) for m, cutoff in pairs}, report)


if __name__ == "__main__":
    main()
