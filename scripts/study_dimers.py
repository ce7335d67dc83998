"""Bio-dimers: train near equilibrium, and give the error at larger separations for each class of dimer."""

from typing import Any

from jsonargparse import Namespace

from data_lmdb import InputError, Subset
from range_e3 import load
from range_e3.cli import command_line
from range_e3.cli.flags import run_config
from range_e3.cli.study import add_methods, run_study, study_parser
from range_e3.evaluation import evaluate
from range_e3.report.plots import new_figure
from range_e3.studies.comparison import ERRORS
from range_e3.studies.figures import draw_bars
from range_e3.studies.methods import method_options
from range_e3.studies.results import VariantResult, mean_and_spread, plus_minus
from range_e3.training.splits import load_splits


def far_dimers(arguments: Namespace) -> Subset:
    test = load_splits(run_config(arguments).data).test
    if not test or arguments.by not in test[0].properties():
        raise InputError(f"This study needs a test set with the key {arguments.by!r}. See --data.test_where and --by.")
    return test


def report(results: dict[str, VariantResult], arguments: Namespace) -> tuple[list[list[str]], Any]:
    test, device = far_dimers(arguments), arguments.train.device
    seeds = {
        name: [evaluate(load(run, device=device), test, arguments.by)["groups"] for run in result.runs]
        for name, result in results.items()
        if result.runs
    }
    classes = list(next(iter(seeds.values()))[0])
    figure, axes = new_figure(len(ERRORS), 5.0)
    rows = [["", "variant", *classes]]
    for axis, (key, title) in zip(axes, ERRORS.items(), strict=True):
        errors = {
            name: {kind: [1000 * run[kind][key] for run in runs if run[kind][key] is not None] for kind in classes}
            for name, runs in seeds.items()
        }
        draw_bars(axis, errors, title)
        axis.set_yscale("log")
        rows += [[title, name, *(plus_minus(*mean_and_spread(v)) for v in by.values())] for name, by in errors.items()]
    axes[0].legend()
    return rows, figure


def main() -> None:
    parser = study_parser(__doc__)
    add_methods(parser, ["local", "range", "degree-2"])
    parser.add_argument("--by", default="label", help="the metadata key of the class")
    with command_line():
        arguments = parser.parse_args()
        far_dimers(arguments)  # a mistake shows before the training
        run_study(arguments, {method: method_options(method) for method in arguments.methods}, report)


if __name__ == "__main__":
    main()
