"""Which reader a file gets."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from lzma import LZMAError
from pathlib import Path

from ase.io.formats import UnknownFileTypeError, filetype, get_compression, ioformats

from data_lmdb.errors import InputError
from data_lmdb.readers import ase_formats, beads, extxyz, hdf5, npz, pdb, runner
from data_lmdb.readers.raw import RawStructure
from data_lmdb.readers.text import StructureText

Reader = Callable[[Path], Iterator[RawStructure | StructureText]]

# By the ending of a file's name. Any other file goes to ASE.
_READERS: dict[str, Reader] = {
    ".xyz": extxyz.cut_structures,
    ".extxyz": extxyz.cut_structures,
    ".data": runner.cut_structures,
    ".pdb": pdb.read_raw,
    ".yaml": beads.read_raw,
    ".yml": beads.read_raw,
    ".npz": npz.read_raw,
    ".hdf5": hdf5.read_raw,
    ".h5": hdf5.read_raw,
}
_RANDOM_ACCESS = (".npz", ".hdf5", ".h5", ".db")  # so these cannot be compressed as a whole


def read_raw(path: Path) -> Iterator[RawStructure | StructureText]:
    """The structures of a file in any format. Those of a text format are still to be parsed."""
    reader = find_reader(path)
    with _reading(path):
        yield from reader(path)


def count_structures(path: Path) -> int:
    """An npz archive states its number. Any other file is read through."""
    if find_reader(path) is not npz.read_raw:
        return sum(1 for _ in read_raw(path))
    with _reading(path):
        return npz.count_structures(path)


def find_reader(path: Path) -> Reader:
    """By the file's ending, or else by what ASE takes it for."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        raise InputError(f"{path} is a folder, where a file is expected. Name the files in it.")
    name, compression = get_compression(path.name)
    ending = Path(name).suffix.lower()
    if compression and ending in _RANDOM_ACCESS:
        raise InputError(f"{path} is compressed, but {ending} files are not read from start to end. Unpack it first.")
    if ending == ".npy":
        raise InputError(f"{path} is a bare array. Name it in a bead file (.yaml), with its types and units.")
    if ending in _READERS:
        return _READERS[ending]
    with _reading(path):
        try:
            kind = filetype(str(path.absolute()))
        except UnknownFileTypeError:
            kind = ""
    if kind in ("xyz", "extxyz"):
        return extxyz.cut_structures
    if kind == "proteindatabank":
        return pdb.read_raw
    if kind not in ioformats or not ioformats[kind].can_read:
        raise InputError(
            f"{path} has no known ending, or is empty. Expected {', '.join(_READERS)} or a format listed by "
            "`ase info --formats`. Unpack, rename or convert it."
        )
    return partial(ase_formats.read_raw, kind=kind)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read ({cause}). Check the file, or copy it again.") from None
