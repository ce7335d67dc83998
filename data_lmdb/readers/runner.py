"""RuNNer and n2p2 input.data: blocks from `begin` to `end`, in Hartree and Bohr."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_numbers

from data_lmdb.errors import InputError, located
from data_lmdb.readers.checks import MAX_ATOMS, check_atom_count
from data_lmdb.readers.raw import RawStructure
from data_lmdb.readers.text import StructureText, open_text

_LAYOUTS = {
    "atom": "atom x y z element charge unused fx fy fz",
    "lattice": "lattice x y z",
    "energy": "energy value",
    "charge": "charge value",
}


def cut_structures(path: Path) -> Iterator[StructureText]:
    """The text of each block, with its `begin` line."""
    with open_text(path) as file:
        lines = enumerate(file, start=1)
        openings = ((number, line) for number, line in lines if _keyword(line) not in ("", "comment"))
        for index, (number, opening) in enumerate(openings):
            place, block = f"{path}, structure {index} (line {number})", [opening]
            with located(place):
                if _keyword(opening) != "begin" or not all("=" in word for word in opening.split()[1:]):
                    raise InputError(f"found {opening.strip()[:60]!r} where `begin` is expected. Correct the line.")
            for _, line in islice(lines, 2 * MAX_ATOMS):
                block.append(line)
                # Stopping at `begin` too keeps a file that lacks every `end` out of memory.
                if not line.startswith("atom") and _keyword(line) in ("end", "begin"):
                    break
            yield StructureText(_parse_block, place, number, "".join(block))


def _keyword(line: str) -> str:
    """Empty for a blank line or a remark."""
    words = line.split(maxsplit=1)
    return words[0].lower() if words and not words[0].startswith("#") else ""


def _parse_block(cut: StructureText) -> RawStructure:
    opening, *lines = cut.text.split("\n")
    # n2p2 marks its sets as in `begin set=train`.
    info: dict[str, Any] = dict(word.split("=", 1) for word in opening.split()[1:])
    numbers: list[int] = []
    vectors: list[float] = []  # the position and the force of each atom
    lattice: list[list[float]] = []
    charges: list[str] = []
    unused: list[str] = []
    for number, line in enumerate(lines, start=cut.line + 1):
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        keyword = words[0].lower()
        if keyword == "end":
            break
        if keyword == "comment":
            info["comment"] = " ".join([info.get("comment", ""), *words[1:]]).strip()
            continue
        if keyword not in _LAYOUTS or keyword in info:
            raise InputError(f"line {number} has an unknown or repeated `{keyword}`. Remove it, or add an `end`.")
        try:  # a wrong number of words fails to unpack
            if keyword == "atom":
                _, x, y, z, element, charge, unused_word, fx, fy, fz = words
                numbers.append(atomic_numbers[element.capitalize()])
                vectors += map(float, (x, y, z, fx, fy, fz))
                charges.append(charge)
                unused.append(unused_word)
            elif keyword == "lattice":
                _, x, y, z = words
                lattice.append([float(x), float(y), float(z)])
            else:
                _, value = words
                info[keyword] = float(value)
        except (ValueError, KeyError):
            found = " ".join(words)[:160]
            raise InputError(f"line {number} is {found!r}. Write it as `{_LAYOUTS[keyword]}`.") from None
    else:
        raise InputError("the file is truncated: `end` is missing. Copy it again, or remove the incomplete structure.")

    check_atom_count(len(numbers))
    if len(lattice) not in (0, 3):
        raise InputError(f"it has {len(lattice)} lattice lines. Give three for a periodic structure, or none.")
    columns = np.array(vectors).reshape(-1, 6)
    return RawStructure(
        place=cut.place,
        numbers=np.array(numbers),
        positions=columns[:, :3],
        cell=np.array(lattice) if lattice else np.zeros((3, 3)),
        pbc=np.full(3, bool(lattice)),
        info=info,
        arrays={"forces": columns[:, 3:], **_optional_column("charges", charges), **_optional_column("unused", unused)},
        energy_unit="Hartree",
        length_unit="Bohr",
    )


def _optional_column(key: str, words: list[str]) -> dict[str, np.ndarray]:
    """The format demands this column, so a file that has nothing to put there fills it with zeros."""
    try:
        numbers = list(map(float, words))
    except ValueError:
        return {key: np.array(words)}
    return {key: np.array(numbers)} if any(numbers) else {}
