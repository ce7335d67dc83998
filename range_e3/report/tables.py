"""Tables for people. Names in them come from users' files, and stay plain text."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


def printable(text: str) -> str:
    """With line breaks and terminal escapes spelled out."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column flush left, the others flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells
    )


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    lines = [[re.sub(r"([\\`*_\[\]<>|&~$!@:])", r"\\\1", printable(cell)) for cell in row] for row in rows]
    lines.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


_LATEX = {letter: "\\" + letter for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end, a bare [ or * would be read as its argument
    "*": "{*}",
    "±": r"$\pm$",
    "Å": r"\AA{}",
    "³": r"$^3$",
}


def latex_table(rows: Sequence[Sequence[str]]) -> str:
    """A tabular that needs no package."""
    header, *body = (
        " & ".join(printable(cell).translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in rows
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def spreadsheet_text(text: str) -> str:
    """With a leading quote where a spreadsheet would see a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
