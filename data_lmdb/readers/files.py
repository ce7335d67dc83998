"""Read files into checked structures, and see that no label is lost on the way."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from data_lmdb.adjust import adjust
from data_lmdb.checks import check_geometry, check_values
from data_lmdb.errors import InputError, located
from data_lmdb.options import DEFAULT_OPTIONS, ReadOptions
from data_lmdb.readers import extxyz, runner, sgdml
from data_lmdb.readers.frame import Frame
from data_lmdb.readers.labels import LABELS, label_keys, lookalike_keys, named_key, to_structure, wanted_labels
from data_lmdb.structure import Structure

_READERS = {
    ".xyz": extxyz.read_frames,
    ".extxyz": extxyz.read_frames,
    ".npz": sgdml.read_frames,
    ".data": runner.read_frames,
}


def read_structures(
    path: str | Path, options: ReadOptions = DEFAULT_OPTIONS, require_labels: bool = True
) -> Iterator[Structure]:
    """The structures of a file, in eV and Å. That a label is in none of them shows only after the last one."""
    return read_files([path], options, require_labels)


def read_files(
    paths: Iterable[str | Path], options: ReadOptions = DEFAULT_OPTIONS, require_labels: bool = True
) -> Iterator[Structure]:
    """The structures of several files in turn. A named key may be absent from a file that has nothing like it."""
    files = [Path(path) for path in paths]
    for path in files:  # before any reading, so that a typing error in the last name costs no time
        _check_readable(path)
    total = _Census(options)
    for path in files:
        census = _Census(options)
        for frame in _frames(path):
            with located(frame.place):
                census.add(frame, require_labels)
                structure = adjust(to_structure(frame, options), options)
                check_values(structure)
                check_geometry(structure)
            yield structure
        with located(str(path)):
            census.check_named_keys(among=census.lookalikes)
            census.check_not_empty(require_labels)
        total.keys |= census.keys
        total.found |= census.found
    with located(", ".join(map(str, files))):
        total.check_named_keys(among=LABELS)


def _check_readable(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        raise InputError(f"{path} is a folder, where a file is expected. Name the files in it.")
    if path.suffix.lower() not in _READERS:
        raise InputError(
            f"{path} has no known ending. Expected .xyz or .extxyz (extended xyz), .npz (sGDML) or .data (RuNNer). "
            "Unpack or rename it, or convert it with `ase convert`."
        )


def _frames(path: Path) -> Iterator[Frame]:
    try:
        yield from _READERS[path.suffix.lower()](path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror or error}). Check the file.") from None


class _Census:
    """Which keys and labels have turned up so far."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.structures = 0
        self.labelled = False
        self.keys: dict[str, None] = {}  # an ordered set
        self.found: set[str] = set()
        self.lookalikes: set[str] = set()  # labels that were absent from a frame with a key like them

    def add(self, frame: Frame, require_labels: bool) -> None:
        self.structures += 1
        self.keys |= dict.fromkeys([*frame.info, *frame.arrays])
        wanted, unclear = wanted_labels(frame, self.options), {}
        for label in LABELS:
            if label_keys(label, frame, self.options):
                self.found.add(label)
                self.labelled |= label in wanted
            elif label in wanted and (keys := lookalike_keys(label, frame)):
                self.lookalikes.add(label)
                if getattr(self.options, f"{label}_key") is None:
                    unclear[label] = keys[0]
        if unclear and require_labels:
            flags = " ".join(f"--{label}-key {key}" for label, key in unclear.items())
            raise InputError(
                f"no {' or '.join(unclear)} under a usual name. {self._present()} If those are the labels, give "
                f"{flags}; to go without a label, give `none` as its key."
            )

    def check_named_keys(self, among: Iterable[str]) -> None:
        for label in sorted(set(among) - self.found):
            if key := named_key(label, self.options):
                raise InputError(f"no structure has {label} under {key!r}. {self._present()} Correct --{label}-key.")

    def check_not_empty(self, require_labels: bool) -> None:
        if not self.structures:
            raise InputError("the file holds no structures. Check that it was written completely.")
        if require_labels and not self.labelled:
            raise InputError(
                f"no structure has an energy, forces or a stress. {self._present()} "
                "Name the labels with --energy-key and --forces-key."
            )

    def _present(self) -> str:
        return f"Keys present: {', '.join(self.keys) or 'none'}."
