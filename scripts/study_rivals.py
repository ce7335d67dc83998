"""MD22: a local model, RANGE, Ewald message passing and Neural P3M, by error, relative time and relative memory."""

from typing import Any

from jsonargparse import Namespace

from range_e3.cli import command_line
from range_e3.cli.flags import run_config
from range_e3.cli.study import add_methods, run_study, study_parser
from range_e3.report.plots import new_figure
from range_e3.studies.comparison import COSTS, ERRORS, comparison_rows, quantity, training_costs
from range_e3.studies.figures import draw_bars
from range_e3.studies.methods import method_options
from range_e3.studies.results import VariantResult


def report(results: dict[str, VariantResult], arguments: Namespace) -> tuple[list[list[str]], Any]:
    costs = training_costs(results.values(), run_config(arguments))
    quantities = ERRORS | COSTS
    figure, panels = new_figure(len(quantities), width=3.0, height=3.2)
    for panel, (key, title) in zip(panels, quantities.items(), strict=True):
        bars = {name: {"": quantity(result, key, costs)} for name, result in results.items()}  # one unnamed group
        draw_bars(panel, bars, title)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(results))
    return comparison_rows(results.values(), costs), figure


def main() -> None:
    parser = study_parser(__doc__)
    add_methods(parser, ["local", "range", "degree-2", "ewald", "p3m"])
    with command_line():
        arguments = parser.parse_args()
        run_study(arguments, {method: method_options(method) for method in arguments.methods}, report)


if __name__ == "__main__":
    main()
