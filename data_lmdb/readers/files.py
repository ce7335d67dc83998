"""Read files into checked structures, in chunks that this process or others convert."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from data_lmdb.adjust import adjust
from data_lmdb.checks import check_geometry, check_values
from data_lmdb.errors import InputError, located
from data_lmdb.options import DEFAULT_OPTIONS, ReadOptions
from data_lmdb.parallel import ordered_map
from data_lmdb.readers.census import Census
from data_lmdb.readers.formats import find_reader, read_frames
from data_lmdb.readers.frame import Frame
from data_lmdb.readers.labels import LABELS, to_structure
from data_lmdb.readers.text import FrameText
from data_lmdb.structure import Structure

CHUNK_STRUCTURES, CHUNK_ATOMS = 256, 50_000  # a chunk ends at whichever it reaches first

Packed = TypeVar("Packed")
Splitter = Callable[[int, Structure], str]  # from a structure and its index in the file to train, valid or test


class Source(NamedTuple):
    path: Path
    splitter: Splitter | None = None


@dataclass
class _Chunk:
    source: Source
    start: int  # index in the file
    frames: list[Frame | FrameText] = field(default_factory=list)
    ends_file: bool = False
    failure: InputError | None = None  # met after these frames; held back, so that the first fault is the one named


def read_structures(
    path: str | Path, options: ReadOptions = DEFAULT_OPTIONS, require_labels: bool = True
) -> Iterator[Structure]:
    """The structures of a file, in eV and Å. That a label is in none of them shows only after the last one."""
    chunks: Iterator[list[Structure]] = read_chunks([Source(Path(path))], list, options, require_labels)
    for structures in chunks:
        yield from structures


def read_chunks(
    sources: Sequence[Source],
    pack: Callable[[list[Structure]], Packed],
    options: ReadOptions,
    require_labels: bool = True,
    workers: int = 1,
) -> Generator[Packed, None, None]:
    """`pack` of each chunk of several files, in order. A named key may be absent from a file with nothing like it."""
    for source in sources:  # before any reading, so that a typing error in the last name costs no time
        find_reader(source.path)
    total, census = Census(options), Census(options)
    convert = partial(_convert, pack=pack, options=options, require_labels=require_labels)
    with closing(ordered_map(convert, _chunks(sources), workers)) as results:
        for packed, seen, finished in results:
            yield packed
            census.merge(seen)
            if finished:
                with located(str(finished)):
                    census.check_named_keys(among=census.lookalikes)
                    census.check_not_empty(require_labels)
                total.merge(census)
                census = Census(options)
    with located(", ".join(str(source.path) for source in sources[:3]) + (", ..." if sources[3:] else "")):
        total.check_named_keys(among=LABELS)


def read_with_columns(path: Path, options: ReadOptions) -> Iterator[tuple[Structure, dict[str, np.ndarray]]]:
    """Each structure with the file's other per-atom values, such as masses and momenta, as they are stored."""
    for item in read_frames(path):
        frame = item if isinstance(item, Frame) else item.parse()
        with located(frame.place):
            structure = _checked(frame, options)
        yield structure, frame.arrays


def _checked(frame: Frame, options: ReadOptions) -> Structure:
    structure = adjust(to_structure(frame, options), options)
    check_values(structure)
    check_geometry(structure)
    return structure


def _chunks(sources: Iterable[Source]) -> Iterator[_Chunk]:
    for source in sources:
        chunk, atoms = _Chunk(source, 0), 0
        try:
            for frame in read_frames(source.path):
                chunk.frames.append(frame)
                atoms += len(frame.numbers) if isinstance(frame, Frame) else frame.text.count("\n")
                if len(chunk.frames) >= CHUNK_STRUCTURES or atoms >= CHUNK_ATOMS:
                    yield chunk
                    chunk, atoms = _Chunk(source, chunk.start + len(chunk.frames)), 0
        except InputError as error:
            yield replace(chunk, failure=error)
            return
        yield replace(chunk, ends_file=True)


def _convert(
    chunk: _Chunk, pack: Callable[[list[Structure]], Packed], options: ReadOptions, require_labels: bool
) -> tuple[Packed, Census, Path | None]:
    """The packed structures, the keys among them, and the file if they are its last."""
    census, structures = Census(options), []
    for index, item in enumerate(chunk.frames, start=chunk.start):
        frame = item if isinstance(item, Frame) else item.parse()
        with located(frame.place):
            census.add(frame, require_labels)
            structure = _checked(frame, options)
            if chunk.source.splitter:
                structure.metadata["split"] = chunk.source.splitter(index, structure)
        structures.append(structure)
    if chunk.failure:
        raise chunk.failure
    return pack(structures), census, chunk.source.path if chunk.ends_file else None
