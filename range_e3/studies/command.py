"""The flags that every study script has."""

from pathlib import Path

from jsonargparse import Namespace

from data_lmdb import InputError
from range_e3.parsing import Parser, add_run_options, run_config
from range_e3.studies.grid import Variants, plan
from range_e3.studies.results import collect, write_results
from range_e3.studies.running import run_cells
from range_e3.tables import printable


def study_parser(description: str | None) -> Parser:
    """The options of `range-e3 train` are the recipe; `--out` is the folder of the whole study."""
    parser = Parser(description=description)
    parser.add_argument("--seeds", type=list[int], default=[0, 1, 2], help="the data split is the same for all")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, which share the cores")
    parser.add_argument("--cell", type=int | None, help="run only the cell with this index, for a job array")
    parser.add_argument("--list", action="store_true", help="print each cell's index, state and name, and run nothing")
    parser.add_argument("--report", action="store_true", help="write the tables from what is finished, and run nothing")
    add_run_options(parser)
    return parser


def run_study(arguments: Namespace, variants: Variants) -> None:
    """Ends with status 1 if a run that it made has failed."""
    if arguments.jobs < 1:
        raise InputError(f"jobs is {arguments.jobs}, but must be at least 1.")
    if arguments.seed:
        raise InputError(f"A study has several seeds, so seed would be ignored. Give --seeds [{arguments.seed}].")
    cells = plan(run_config(arguments), variants, arguments.seeds)
    if arguments["list"]:
        for index, cell in enumerate(cells):
            state = "finished" if cell.finished else "failed" if cell.failure.exists() else "pending"
            print(f"{index}\t{state}\t{printable(cell.variant)}, seed {cell.config.seed}")
        return
    if arguments.cell is not None and not 0 <= arguments.cell < len(cells):
        raise InputError(f"cell is {arguments.cell}, but this study has the cells 0 to {len(cells) - 1}.")
    chosen = [] if arguments.report else cells if arguments.cell is None else [cells[arguments.cell]]
    run_cells(chosen, arguments.jobs)
    if arguments.cell is None:  # the jobs of an array would overwrite one another's tables
        print(write_results(collect(cells), Path(arguments.out)))
    if any(cell.failure.exists() for cell in chosen):
        raise SystemExit(1)
