"""Read files into checked structures, in chunks that this process or others convert."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from ase import Atoms

from data_lmdb.errors import InputError, located
from data_lmdb.labels import LABELS
from data_lmdb.options import DEFAULT_OPTIONS, ReadOptions, adjust
from data_lmdb.readers.ase_formats import raw_from_memory
from data_lmdb.readers.census import Census
from data_lmdb.readers.checks import check_geometry, check_values
from data_lmdb.readers.conversion import convert
from data_lmdb.readers.formats import find_reader, read_raw
from data_lmdb.readers.keys import find_label_keys
from data_lmdb.readers.parallel import ordered_map
from data_lmdb.readers.raw import RawStructure
from data_lmdb.readers.text import StructureText
from data_lmdb.structure import Structure

CHUNK_STRUCTURES, CHUNK_ATOMS = 256, 50_000  # a chunk ends at whichever it reaches first

Packed = TypeVar("Packed")
Splitter = Callable[[int, Structure], str]  # from a structure and its index in the file to train, valid or test


class SourceFile(NamedTuple):
    """A file, and for a named set the rule that marks each of its structures."""

    path: Path
    splitter: Splitter | None = None


class Converted(NamedTuple):
    """Structures in eV and Å, and by key how many of them had an array that was not kept."""

    structures: list[Structure]
    dropped: Counter[str]


@dataclass
class _Chunk:
    source: SourceFile
    start: int  # index in the file
    items: list[RawStructure | StructureText] = field(default_factory=list)
    ends_file: bool = False
    failure: InputError | None = None  # met after these items; held back, so that the first fault is the one named


def read_structures(
    path: str | Path, options: ReadOptions = DEFAULT_OPTIONS, require_labels: bool = True
) -> Iterator[Structure]:
    """The structures of a file one after another, in eV and Å.

    With `require_labels`, some structure must have an energy, forces or a stress. That shows only after the last one.
    """
    for chunk in read_chunks([SourceFile(Path(path))], _unpacked, options, require_labels):
        yield from chunk.structures


def read_file(path: Path, options: ReadOptions, require_labels: bool) -> Converted:
    """All that `read_structures` yields, and what was dropped."""
    whole = Converted([], Counter())
    for chunk in read_chunks([SourceFile(path)], _unpacked, options, require_labels):
        whole.structures.extend(chunk.structures)
        whole.dropped.update(chunk.dropped)
    return whole


def read_atoms(images: Sequence[Atoms], options: ReadOptions, require_labels: bool) -> Converted:
    """As `read_file`, for ASE's Atoms. Labels come from their `info`, their `arrays` and their calculators' results."""
    place = "The list of Atoms"
    items = (
        raw_from_memory(f"{place}, structure {index}", images[index], require_labels) for index in range(len(images))
    )
    converted, census = _convert_all(items, options, require_labels)
    with located(place):
        census.check_named_keys(among=LABELS)
        census.check_not_empty(require_labels)
    return converted


def read_chunks(
    sources: Sequence[SourceFile],
    pack: Callable[[Converted], Packed],
    options: ReadOptions,
    require_labels: bool = True,
    workers: int = 1,
) -> Generator[Packed, None, None]:
    """`pack` of each chunk of several files, in order. So many `workers` convert and pack the chunks.

    A key that the options name may be absent from a file with nothing like it, but not from all files.
    """
    for source in sources:  # before any reading, so that a typing error in the last name costs no time
        find_reader(source.path)
    all_files, this_file = Census(options), Census(options)
    work = partial(_convert_chunk, pack=pack, options=options, require_labels=require_labels)
    with closing(ordered_map(work, _chunks(sources), workers)) as results:
        for packed, census, finished_file in results:
            yield packed
            this_file.merge(census)
            if finished_file:
                with located(str(finished_file)):
                    this_file.check_named_keys(among=this_file.lookalikes)
                    this_file.check_not_empty(require_labels)
                all_files.merge(this_file)
                this_file = Census(options)
    names = [str(source.path) for source in sources]
    with located(", ".join(names if len(names) <= 3 else [*names[:3], "..."])):
        all_files.check_named_keys(among=LABELS)


def read_with_columns(path: Path, options: ReadOptions) -> Iterator[tuple[Structure, dict[str, np.ndarray]]]:
    """Each structure with the file's per-atom values, such as masses and momenta, as they are stored."""
    for item in read_raw(path):
        raw = _parsed(item)
        with located(raw.place):
            structure, _ = convert(raw, find_label_keys(raw, options), options)
            structure = _adjusted_and_checked(structure, options)
        yield structure, raw.arrays


def _unpacked(chunk: Converted) -> Converted:
    return chunk


def _parsed(item: RawStructure | StructureText) -> RawStructure:
    return item if isinstance(item, RawStructure) else item.parse()


def _adjusted_and_checked(structure: Structure, options: ReadOptions) -> Structure:
    structure = adjust(structure, options)
    check_values(structure)
    check_geometry(structure)
    return structure


def _chunks(sources: Iterable[SourceFile]) -> Iterator[_Chunk]:
    for source in sources:
        chunk, atoms = _Chunk(source, 0), 0
        try:
            for item in read_raw(source.path):
                chunk.items.append(item)
                atoms += len(item.numbers) if isinstance(item, RawStructure) else item.text.count("\n")
                if len(chunk.items) >= CHUNK_STRUCTURES or atoms >= CHUNK_ATOMS:
                    yield chunk
                    chunk, atoms = _Chunk(source, chunk.start + len(chunk.items)), 0
        except InputError as error:
            yield replace(chunk, failure=error)
            return
        yield replace(chunk, ends_file=True)


def _convert_chunk(
    chunk: _Chunk, pack: Callable[[Converted], Packed], options: ReadOptions, require_labels: bool
) -> tuple[Packed, Census, Path | None]:
    """The packed structures, the keys among them, and the file if they are its last."""
    items = map(_parsed, chunk.items)
    converted, census = _convert_all(items, options, require_labels, chunk.source.splitter, chunk.start)
    if chunk.failure:
        raise chunk.failure
    ended_file = chunk.source.path if chunk.ends_file else None
    return pack(converted), census, ended_file


def _convert_all(
    items: Iterable[RawStructure],
    options: ReadOptions,
    require_labels: bool,
    splitter: Splitter | None = None,
    start: int = 0,  # the index of the first item in its file
) -> tuple[Converted, Census]:
    converted, census = Converted([], Counter()), Census(options)
    for index, raw in enumerate(items, start):
        with located(raw.place):
            label_keys = find_label_keys(raw, options)
            census.add(raw, label_keys, require_labels)
            structure, dropped = convert(raw, label_keys, options)
            structure = _adjusted_and_checked(structure, options)
            if splitter:
                structure.metadata["split"] = splitter(index, structure)
        converted.structures.append(structure)
        for key in dropped:
            converted.dropped[key] += 1
    return converted, census
