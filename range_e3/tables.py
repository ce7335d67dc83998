"""Tables for people. Names in them come from users' files, and stay plain text."""

from collections.abc import Sequence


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
