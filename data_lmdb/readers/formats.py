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
from data_lmdb.readers.frame import Frame
from data_lmdb.readers.text import FrameText

Reader = Callable[[Path], Iterator[Frame | FrameText]]

_TEXT: dict[str, Reader] = {".xyz": extxyz.cut_frames, ".extxyz": extxyz.cut_frames, ".data": runner.cut_frames}
_TEXT |= {".pdb": pdb.read_frames, ".yaml": beads.read_frames, ".yml": beads.read_frames}
_BINARY: dict[str, Reader] = {".npz": npz.read_frames, ".hdf5": hdf5.read_frames, ".h5": hdf5.read_frames}


def read_frames(path: Path) -> Iterator[Frame | FrameText]:
    reader = find_reader(path)
    with _reading(path):
        yield from reader(path)


def find_reader(path: Path) -> Reader:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        raise InputError(f"{path} is a folder, where a file is expected. Name the files in it.")
    name, compression = get_compression(path.name)
    ending = Path(name).suffix.lower()
    if compression and ending in (*_BINARY, ".db"):
        raise InputError(f"{path} is compressed, but {ending} files are not read from start to end. Unpack it first.")
    if ending == ".npy":
        raise InputError(f"{path} is a bare array. Name it in a bead file (.yaml), with its types and units.")
    if reader := (_TEXT | _BINARY).get(ending):
        return reader
    with _reading(path):
        try:
            kind = filetype(str(path.absolute()))
        except UnknownFileTypeError:
            kind = ""
    if kind in ("xyz", "extxyz"):
        return extxyz.cut_frames
    if kind == "proteindatabank":
        return pdb.read_frames
    if kind not in ioformats or not ioformats[kind].can_read:
        raise InputError(
            f"{path} has no known ending, or is empty. Expected .xyz, .extxyz, .npz, .hdf5, .h5, .data (RuNNer) or a "
            "format listed by `ase info --formats`. Unpack, rename or convert it."
        )
    return partial(ase_formats.read_frames, kind=kind)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read ({cause}). Check the file, or copy it again.") from None
