"""Compare a local model, the paper's masters, invariant masters and masters of degree 1 and 2, with one recipe."""

from range_e3.cli import command_line
from range_e3.cli.parser import run_config
from range_e3.studies import master_variants, run_study, study_parser
from range_e3.studies.masters import KINDS


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=list(KINDS), default=list(KINDS), help="which to train")
    with command_line():
        arguments = parser.parse_args()
        run_study(arguments, master_variants(run_config(arguments).model, arguments.models))


if __name__ == "__main__":
    main()
