"""Convert a mace-torch model that scripts/export_mace.py has exported."""

from pathlib import Path

from jsonargparse import Namespace

from data_lmdb import InputError
from range_e3.cli.parser import Parser
from range_e3.model.mace_import import import_mace
from range_e3.model.model_file import save


def add_flags(parser: Parser) -> None:
    parser.add_argument("export", metavar="EXPORT", help="the .npz file")
    parser.add_argument("--out", required=True, help="a new model file")
    parser.add_argument("--dtype", choices=["float32", "float64"], help="by default that of the MACE")


def run(arguments: Namespace) -> None:
    if Path(arguments.out).exists():
        raise InputError(f"{arguments.out} exists. Remove it, or choose another --out.")
    model, error = import_mace(arguments.export, arguments.dtype)
    save(model, arguments.out)
    print(f"Wrote {arguments.out}. In float64, its forces match mace-torch's to {error:.0e} on a test structure.")
