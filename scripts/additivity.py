"""Measure how much models change two molecules' energy and forces when they share a structure but are far apart."""

from range_e3 import load
from range_e3.analysis.additivity import additivity_errors
from range_e3.cli import command_line
from range_e3.cli.flags import add_read_options, given_read_options
from range_e3.cli.parser import Parser
from range_e3.model.reading import read_for
from range_e3.report.tables import text_table
from range_e3.studies.results import VariantResult, find_models, mean_and_spread, plus_minus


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
                errors = [additivity_errors(model, data, gap).metrics() for model in models]
                result = VariantResult(name, [{"errors": {"pairs": metrics}} for metrics in errors])
                columns = [
                    mean_and_spread(result.values("pairs", key)) for key in ("energy_rmse_per_atom", "forces_rmse")
                ]
                rows.append([name, f"{gap:g}", *(plus_minus(*column) for column in columns), str(len(paths))])
        print(text_table(rows))


if __name__ == "__main__":
    main()
