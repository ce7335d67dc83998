"""Measure how much models change two molecules' energy and forces when they share a structure but are far apart."""

from collections.abc import Sequence

from data_lmdb import Structure
from range_e3 import load
from range_e3.analysis.additivity import additivity_errors
from range_e3.cli import command_line
from range_e3.cli.flags import add_read_options, given_read_options
from range_e3.cli.parser import Parser
from range_e3.model.force_field import ForceField
from range_e3.model.reading import read_for
from range_e3.report.tables import text_table
from range_e3.studies.results import find_models, mean_and_spread, plus_minus

MEV_PER_EV = 1000


def error_cells(models: Sequence[ForceField], data: Sequence[Structure], gap: float) -> list[str]:
    """The error of the energy and that of the forces, each as a mean and a spread over `models`."""
    errors = [additivity_errors(model, data, gap).metrics() for model in models]
    cells = []
    for key in ("energy_rmse_per_atom", "forces_rmse"):
        values = [MEV_PER_EV * metrics[key] for metrics in errors]
        cells.append(plus_minus(*mean_and_spread(values)))
    return cells


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("data", help="molecules to pair up")
    parser.add_argument("models", nargs="+", help="model files, run folders, or the folders of a study's variants")
    parser.add_list("--gaps", float, default=[10.0, 100.0], help="between the molecules, in Å")
    add_read_options(parser)
    with command_line():
        arguments = parser.parse_args()
        rows = [["model", "gap (Å)", "energy RMSE (meV/atom)", "force RMSE (meV/Å)", "n"]]
        for name, paths in find_models(arguments.models).items():
            models = [load(path) for path in paths]
            data = read_for(models[0], arguments.data, require_labels=False, **given_read_options(arguments)).structures
            for gap in arguments.gaps:
                rows.append([name, f"{gap:g}", *error_cells(models, data, gap), str(len(models))])
        print(text_table(rows))


if __name__ == "__main__":
    main()
