"""The flags that every study script has."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from data_lmdb import InputError
from range_e3.cli.parser import Parser, add_run_options, run_config
from range_e3.report.tables import printable
from range_e3.studies.grid import Variants, plan
from range_e3.studies.results import VariantResult, collect, write_results, write_table
from range_e3.studies.running import run_cells

Report = Callable[[dict[str, VariantResult], Namespace], tuple[list[list[str]], Any]]
"""From the results by variant and the flags, to a table's rows and a figure."""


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


def run_study(arguments: Namespace, variants: Variants, report: Report | None = None) -> None:
    """Ends with status 1 if a run that it made has failed. `report` makes the study's own table and figure."""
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
        results, folder = collect(cells), Path(arguments.out)
        print(write_results(results, folder))
        if report is not None and any(result.runs for result in results):
            rows, figure = report({result.name: result for result in results}, arguments)
            figure.savefig(folder / "study.png")
            print(f"\n{write_table(rows, folder / 'study')}")
    if any(cell.failure.exists() for cell in chosen):
        raise SystemExit(1)
