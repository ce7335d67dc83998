"""AQM: error, time and memory against the number of masters, with and without the size gate."""

from itertools import product
from typing import Any

from jsonargparse import Namespace

from range_e3.cli import command_line
from range_e3.cli.flags import run_config
from range_e3.cli.study import run_study, study_parser
from range_e3.report.plots import new_figure
from range_e3.studies.comparison import COSTS, ERRORS, comparison_rows, quantity, training_costs
from range_e3.studies.figures import draw_lines
from range_e3.studies.results import VariantResult

GATES = {"gate": True, "no gate": False}


def name(masters: int, gate: str) -> str:
    """The first master is never gated, so one run serves both lines."""
    return "1 master" if masters == 1 else f"{masters} masters, {gate}"


def report(results: dict[str, VariantResult], arguments: Namespace) -> tuple[list[list[str]], Any]:
    costs = training_costs(results.values(), run_config(arguments))
    figure, axes = new_figure(4, 3.3, 3.2)
    for axis, (key, title) in zip(axes, (ERRORS | COSTS).items(), strict=True):
        lines = {gate: {n: quantity(results[name(n, gate)], key, costs) for n in arguments.counts} for gate in GATES}
        draw_lines(axis, lines, "masters", title)
    axes[-1].legend()
    return comparison_rows(results.values(), costs), figure


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 2, 4, 8], help="numbers of masters")
    with command_line():
        arguments = parser.parse_args()
        variants = {
            name(count, gate): {"model.long_range": "range", "model.masters": count, "model.size_gate": GATES[gate]}
            for count, gate in product(arguments.counts, GATES)
        }
        run_study(arguments, variants, report)


if __name__ == "__main__":
    main()
