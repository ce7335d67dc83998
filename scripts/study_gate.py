"""AQM: error, time and memory against the number of masters, with and without the size gate."""

from itertools import product
from typing import Any

from jsonargparse import Namespace

from range_e3.cli import command_line
from range_e3.cli.flags import run_config
from range_e3.cli.study import run_study, study_parser
from range_e3.studies.comparison import comparison_rows, training_costs
from range_e3.studies.figures import plot_sweep
from range_e3.studies.results import VariantResult

GATES = {"gate": True, "no gate": False}


def name(masters: int, gate: str) -> str:
    """The first master is never gated, so one run serves both lines."""
    return "1 master" if masters == 1 else f"{masters} masters, {gate}"


def report(results: dict[str, VariantResult], arguments: Namespace) -> tuple[list[list[str]], Any]:
    costs = training_costs(results.values(), run_config(arguments))
    lines = {}
    for gate in GATES:
        lines[gate] = {count: results[name(count, gate)] for count in arguments.counts}
    return comparison_rows(results.values(), costs), plot_sweep(lines, costs, "masters")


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
