"""Train any grid of options × seeds, and tabulate the errors. Run it again to finish what is missing."""

from typing import Any

from range_e3.cli import command_line
from range_e3.studies import grid_variants, run_study, study_parser


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--grid", type=dict[str, list[Any]], default={}, help="such as {model.masters: [1, 2, 4]}")
    parser.add_argument(
        "--variants", type=dict[str, dict[str, Any]], default={}, help="such as {local: {model.long_range: none}}"
    )
    with command_line():
        arguments = parser.parse_args()
        run_study(arguments, grid_variants(arguments.variants, arguments.grid))


if __name__ == "__main__":
    main()
