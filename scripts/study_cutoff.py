"""AQM: error, time and memory against the cutoff, with and without masters."""

from itertools import product
from typing import Any

from jsonargparse import Namespace

from range_e3.cli import command_line
from range_e3.cli.flags import run_config
from range_e3.cli.study import add_methods, run_study, study_parser
from range_e3.studies.comparison import comparison_rows, training_costs
from range_e3.studies.figures import plot_sweep
from range_e3.studies.methods import method_options
from range_e3.studies.results import VariantResult


def name(method: str, cutoff: float) -> str:
    return f"{method}, {cutoff:g} Å"


def report(results: dict[str, VariantResult], arguments: Namespace) -> tuple[list[list[str]], Any]:
    costs = training_costs(results.values(), run_config(arguments))
    lines = {}
    for method in arguments.methods:
        lines[method] = {cutoff: results[name(method, cutoff)] for cutoff in arguments.cutoffs}
    return comparison_rows(results.values(), costs), plot_sweep(lines, costs, "cutoff (Å)")


def main() -> None:
    parser = study_parser(__doc__)
    add_methods(parser, ["local", "range", "degree-2"])
    parser.add_argument("--cutoffs", nargs="+", type=float, default=[5.0, 7.0, 9.0, 12.0], help="in Å")
    with command_line():
        arguments = parser.parse_args()
        variants = {
            name(method, cutoff): method_options(method, cutoff=cutoff)
            for method, cutoff in product(arguments.methods, arguments.cutoffs)
        }
        run_study(arguments, variants, report)


if __name__ == "__main__":
    main()
