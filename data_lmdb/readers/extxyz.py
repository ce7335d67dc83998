"""Extended xyz. Structures are cut here, since ASE stops silently at a blank line; ASE parses each of them."""

import re
import shlex
from collections.abc import Iterator
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

from ase.io.extxyz import key_val_str_to_dict, read_xyz

from data_lmdb.errors import InputError, located
from data_lmdb.readers.checks import check_atom_count
from data_lmdb.readers.raw import RawStructure, columns_of
from data_lmdb.readers.text import StructureText, open_text

_GEOMETRY_KEYS = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc"}
_PLAIN_COLUMNS = "species:S:1:pos:R:3"
# ASE takes the pair after an empty value for that value.
_EMPTY_VALUE = re.compile(r"""(?<!\S)[^\s="']+=(""|''|)(?=\s+[^\s=]+=|\s*$)""")
# ASE refuses 6 numbers under exactly these two keys, but not under their capitalised forms.
_NINE_ONLY = re.compile(r"(?<!\S)(stress|virial)(?=\s*=)")


def cut_structures(path: Path) -> Iterator[StructureText]:
    """The text of each structure, from its comment line on."""
    with open_text(path) as file:
        lines = enumerate(file, start=1)
        headers = ((number, line) for number, line in lines if line.strip())
        for index, (number, header) in enumerate(headers):
            place = f"{path}, structure {index} (line {number})"
            with located(place):
                atoms = _atom_count(header)
                body = [line for _, line in islice(lines, atoms + 1)]
                if len(body) <= atoms:
                    raise InputError(
                        f"the file is truncated: it ends after {max(len(body) - 1, 0)} of {atoms} atoms. "
                        "Copy it again, or remove the incomplete structure."
                    )
            yield StructureText(_parse_structure, place, number + 1, "".join(body))


def _atom_count(header: str) -> int:
    try:
        atoms = int(header)
    except ValueError:
        raise InputError(
            f"found {header.strip()[:60]!r} where the number of atoms is expected. "
            "Remove the line, or correct the atom count before it."
        ) from None
    check_atom_count(atoms)
    return atoms


def _parse_structure(cut: StructureText) -> RawStructure:
    comment, *rows = StringIO(cut.text)
    info = _parse_comment(comment)
    geometry = {_GEOMETRY_KEYS[key.lower()]: info.pop(key) for key in list(info) if key.lower() in _GEOMETRY_KEYS}
    if isinstance(geometry.get("pbc"), str):
        raise InputError(f'pbc is {geometry["pbc"]!r}. Write three of T and F, as in pbc="T T F".')
    _check_columns(str(geometry.get("Properties", _PLAIN_COLUMNS)), rows, cut.line + 1)
    try:
        if "Lattice" in geometry and geometry["Lattice"].shape != (3, 3):
            geometry["Lattice"] = geometry["Lattice"].reshape(3, 3).T
        # ASE gets the geometry keys only, so every other key stays in `info` whatever its name.
        text = StringIO(f"{len(rows)}\n-\n{''.join(rows)}")
        atoms = next(read_xyz(text, index=0, properties_parser=lambda _: geometry))
    except KeyError as error:
        raise InputError(f"{error} is not an element. Write symbols such as O or Na in the species column.") from None
    except (ValueError, TypeError, AttributeError, OverflowError, OSError) as error:
        raise InputError(f"it is not valid extended xyz ({error}). Correct or remove this structure.") from None
    # The calculator's own results, because get_forces() zeroes the force on a fixed atom.
    arrays = {**columns_of(atoms), **(atoms.calc.results if atoms.calc else {})}
    return RawStructure(
        place=cut.place,
        numbers=arrays.pop("numbers"),
        positions=arrays.pop("positions"),
        cell=atoms.cell.array,
        pbc=atoms.pbc,
        info=info,
        arrays={key: value for key, value in arrays.items() if not isinstance(value, float)},
        energy_unit="eV",
        length_unit="Angstrom",
    )


def _parse_comment(comment: str) -> dict[str, Any]:
    if "=" not in comment:
        return {"comment": comment.strip()} if comment.strip() else {}
    try:
        if "'" in comment or comment.count('"') % 2:
            shlex.split(comment)  # raises on an unclosed quote, which would swallow the keys after it
        original_key = {key.capitalize(): key for key in _NINE_ONLY.findall(comment)}
        comment = _EMPTY_VALUE.sub("", comment)
        comment = _NINE_ONLY.sub(lambda key: key[0].capitalize(), comment)
        info = key_val_str_to_dict(comment)
    except (ValueError, IndexError) as error:
        raise InputError(f"its comment line is not a list of key=value pairs ({error}). Correct it.") from None
    return {original_key.get(key, key): value for key, value in info.items()}


def _check_columns(properties: str, rows: list[str], first_line: int) -> None:
    """ASE ignores surplus columns, which may be the forces, and puts atoms without positions at the origin."""
    fields = properties.split(":")
    names, widths = set(fields[::3]), fields[2::3]
    has_geometry = names & {"pos", "positions"} and names & {"species", "symbols", "Z", "numbers"}
    example = f"Properties={_PLAIN_COLUMNS}:forces:R:3"
    if len(fields) % 3 or not has_geometry or not all(width.isdecimal() for width in widths):
        raise InputError(f"Properties={properties} is malformed, or lacks species or pos. Write it as in {example}.")
    expected = sum(map(int, widths))
    for number, row in enumerate(rows, start=first_line):
        found = len(row.split())
        if found != expected:
            raise InputError(
                f"line {number} has {found} columns, but {properties} needs {expected}. Check the atom count, "
                f"that the file is not truncated, and that the comment line declares every column, as in {example}."
            )
