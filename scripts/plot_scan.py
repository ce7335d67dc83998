"""Plot models' energies along a scan, beside its labels."""

from range_e3 import load
from range_e3.analysis.scans import plot_scans
from range_e3.cli import command_line
from range_e3.cli.flags import add_read_options, given_read_options
from range_e3.cli.parser import Parser
from range_e3.model.reading import read_for
from range_e3.studies.results import find_models


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("scan", help="labelled structures")
    parser.add_argument("models", nargs="+", help="model files, run folders, or the folders of a study's variants")
    parser.add_argument("--along", required=True, help="the metadata key of the coordinate")
    parser.add_argument("--label", help="of that axis")
    parser.add_argument("--out", required=True, help="the picture to write")
    add_read_options(parser)
    with command_line():
        arguments = parser.parse_args()
        reading = given_read_options(arguments)
        models = {}
        for name, paths in find_models(arguments.models).items():
            models[name] = [load(path, ignore_cell=reading.get("ignore_cell")) for path in paths]
        first_model = next(iter(models.values()))[0]
        scan = read_for(first_model, arguments.scan, **reading).structures
        plot_scans(models, scan, arguments.along, axis_label=arguments.label).savefig(arguments.out)


if __name__ == "__main__":
    main()
