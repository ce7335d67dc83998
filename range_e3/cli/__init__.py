"""The `range-e3` command. Results go to standard output, progress to standard error."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from jsonargparse import ArgumentParser, Namespace

from data_lmdb import Dataset, InputError, Subset, open_data, prepare, require_new_folder, select, summarize
from range_e3.analysis.attention import analyse_attention
from range_e3.cli.parser import Parser, add_read_options, add_run_options, md_config, open_for, read_options, run_config
from range_e3.demo import run_demo
from range_e3.evaluation import error_table, evaluate
from range_e3.md import BlownUp, MdConfig, run_md
from range_e3.md.report import describe_run
from range_e3.model.config import require_range
from range_e3.model.force_field import ForceField
from range_e3.model.mace_import import import_mace
from range_e3.model.model_file import load, save
from range_e3.report.descriptions import describe_data, describe_model, model_facts
from range_e3.runs.signals import Interrupted
from range_e3.training import TrainingDiverged, train

logger = logging.getLogger("range_e3")


def _speaks() -> bool:
    """Under torchrun, only the first rank reports."""
    return os.environ.get("RANK", "0") == "0"


def _demo(parser: ArgumentParser) -> Callable[[Namespace], None]:
    """Train a local model and RANGE on a small built-in set, and compare them."""
    parser.add_argument("--out", help="a new folder for the models and the plot (default: demo, demo-2, ...)")
    parser.add_argument("--epochs", type=int, help="fewer than the recipe's, for a quick look")
    return lambda arguments: print(run_demo(arguments.out, arguments.epochs))


def _prepare(parser: ArgumentParser) -> Callable[[Namespace], None]:
    """Convert data files to LMDB shards."""
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="files, globs, or a named set such as md22/DHA")
    parser.add_argument("--out", required=True, help="a new folder for the shards")
    parser.add_argument("--workers", type=int, default=1, help="processes that convert")
    parser.add_argument("--shard-mb", type=float, default=1024, help="largest size of a shard, in MiB")
    add_read_options(parser)

    def run(arguments: Namespace) -> None:
        if not 0 < arguments.shard_mb < 2**30:
            raise InputError(f"--shard-mb is {arguments.shard_mb}, but must be a size above zero.")
        sizes = {"workers": arguments.workers, "shard_bytes": int(arguments.shard_mb * 2**20)}
        print(describe_data(prepare(arguments.sources, arguments.out, read_options(arguments), **sizes)))

    return run


def _inspect(parser: ArgumentParser) -> Callable[[Namespace], None]:
    """Describe shards, a data file, a model file or a run folder."""
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--verify", action="store_true", help="compare every shard with its checksum")
    parser.add_argument("--json", action="store_true", help="print one JSON object, in eV and Å")
    add_read_options(parser)

    def run(arguments: Namespace) -> None:
        path = Path(arguments.path)
        if path.suffix == ".safetensors" or (path / "model.safetensors").is_file():
            facts = model_facts(load(path))
            print(json.dumps(facts) if arguments.json else describe_model(facts))
            return
        if arguments.verify:
            Dataset(path).verify()
            logger.info("Every shard matches its checksum.")
        summary = summarize(open_data(path, read_options(arguments), require_labels=False))
        print(json.dumps(summary.to_json()) if arguments.json else describe_data(summary))

    return run


def _train(parser: ArgumentParser) -> Callable[[Namespace], None]:
    """Train a force field. Flags override the config file, wherever they stand."""
    add_run_options(parser)

    def run(arguments: Namespace) -> None:
        errors = train(run_config(arguments))["errors"]
        if _speaks():
            print(error_table(errors.items()))

    return run


def _evaluate(parser: ArgumentParser) -> Callable[[Namespace], None]:
    """Print a model's errors on labelled data."""
    _add_model_and_data(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, in eV and Å")
    parser.add_argument(
        "--group-by", metavar="KEY", help="a row for each value of a metadata key, atoms, charge or spin"
    )
    parser.add_argument("--out", help="a new folder for predictions.xyz, parity.png and errors.json")

    def run(arguments: Namespace) -> None:
        out = require_new_folder(arguments.out) if arguments.out else None
        model = load(arguments.model, device=arguments.device)
        data, source = _chosen_data(model, arguments)
        metrics = evaluate(model, data, arguments.group_by, out, source)
        if out:
            (out / "errors.json").write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")
        print(
            json.dumps(metrics)
            if arguments.json
            else error_table([*metrics.get("groups", {}).items(), ("all", metrics)])
        )

    return run


def _md(parser: ArgumentParser) -> Callable[[Namespace], None]:
    """Run molecular dynamics. The same command again continues it."""
    parser.add_argument("model", metavar="MODEL", help="a model file or a run folder")
    parser.add_argument("structure", metavar="STRUCTURE", help="a file or shards to start from")
    parser.add_argument("--out", required=True, help="a new folder, or that of the same simulation")
    parser.add_argument("--config", action="config", help="a YAML file of the options below")
    parser.add_class_arguments(MdConfig)
    add_read_options(parser, only=("length_unit", "ignore_cell"))

    def run(arguments: Namespace) -> None:
        reading = {"length_unit": arguments.length_unit, "ignore_cell": arguments.ignore_cell}
        print(
            describe_run(run_md(arguments.model, arguments.structure, arguments.out, md_config(arguments), **reading))
        )

    return run


def _attention(parser: ArgumentParser) -> Callable[[Namespace], None]:
    """Show what the masters attend to, and how far a model's forces reach."""
    _add_model_and_data(parser)
    parser.add_argument("--out", required=True, help="a new folder for the tables and figures")
    parser.add_argument("--structures", type=int, default=10, help="how many, evenly spaced; the first is drawn")
    parser.add_argument("--probes", type=int, default=8, help="atoms of each to displace for the response; 0 for none")

    def run(arguments: Namespace) -> None:
        require_range(arguments, structures=(1, 100_000), probes=(0, 100_000))
        out = require_new_folder(arguments.out)
        model = load(arguments.model, "float64", arguments.device)
        data, _ = _chosen_data(model, arguments, require_labels=False)
        spaced = np.linspace(0, len(data) - 1, arguments.structures).round().astype(int)
        structures = {int(data.indices[number]): data[number] for number in np.unique(spaced)}
        for index, structure in structures.items():
            model.check(structure, f"{arguments.data}, structure {index}")
        print(analyse_attention(model, structures, out, arguments.probes))

    return run


def _import_mace(parser: ArgumentParser) -> Callable[[Namespace], None]:
    """Convert a mace-torch model that scripts/export_mace.py has exported."""
    parser.add_argument("export", metavar="EXPORT", help="the .npz file")
    parser.add_argument("--out", required=True, help="a new model file")
    parser.add_argument("--dtype", choices=["float32", "float64"], help="by default that of the MACE")

    def run(arguments: Namespace) -> None:
        if Path(arguments.out).exists():
            raise InputError(f"{arguments.out} exists. Remove it, or choose another --out.")
        model, error = import_mace(arguments.export, arguments.dtype)
        save(model, arguments.out)
        print(f"Wrote {arguments.out}. In float64, its forces match mace-torch's to {error:.0e} on a test structure.")

    return run


def _add_model_and_data(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file or a run folder")
    parser.add_argument("data", metavar="DATA", help="shards or a data file")
    parser.add_argument(
        "--where", metavar="CONDITION", help="only structures that meet it, such as \"split == 'test'\""
    )
    parser.add_argument("--device", default="cpu", help="a torch device")
    add_read_options(parser)


def _chosen_data(model: ForceField, arguments: Namespace, require_labels: bool = True) -> tuple[Subset, str]:
    """The structures, and what to call them in a message."""
    data = open_for(model, arguments.data, arguments, require_labels)
    if not arguments.where:
        return Subset(data, np.arange(len(data))), arguments.data
    chosen, source = Subset(data, select(data, arguments.where)), f"{arguments.data} where {arguments.where}"
    if not chosen:
        raise InputError(f"There is no structure in {source}.")
    return chosen, source


_COMMANDS = {
    "demo": _demo,
    "prepare": _prepare,
    "inspect": _inspect,
    "train": _train,
    "evaluate": _evaluate,
    "md": _md,
    "attention": _attention,
    "import-mace": _import_mace,
}


@contextmanager
def command_line() -> Iterator[None]:
    """Progress on standard error, and one message instead of a traceback for what a user can mend."""
    handler = logging.StreamHandler(sys.stderr)
    logger.setLevel(logging.INFO if _speaks() else logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    except (InputError, TrainingDiverged, BlownUp, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except Interrupted as stop:
        raise SystemExit(stop.exit_status) from None
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        logger.removeHandler(handler)


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    if not argv or argv[0] not in _COMMANDS:
        listing = "\n".join(f"  {name:13}{command.__doc__}" for name, command in _COMMANDS.items())
        usage = f"usage: range-e3 COMMAND [--help] ...\n\n{listing}"
        if argv[:1] in (["-h"], ["--help"]):
            return print(usage)
        raise SystemExit(f"error: {argv[0]!r} is not a command.\n{usage}" if argv else usage)
    parser = Parser(prog=f"range-e3 {argv[0]}", description=_COMMANDS[argv[0]].__doc__)
    run = _COMMANDS[argv[0]](parser)
    with command_line():
        run(parser.parse_args(argv[1:]))
