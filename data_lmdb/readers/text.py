"""Text formats are cut into structures first and parsed later, so that several processes can share one file."""

from collections.abc import Callable
from io import TextIOWrapper
from pathlib import Path
from typing import NamedTuple, TextIO

from ase.io.formats import open_with_compression

from data_lmdb.errors import located
from data_lmdb.readers.raw import RawStructure


class StructureText(NamedTuple):
    parser: Callable[["StructureText"], RawStructure]
    place: str  # file and structure, for messages
    line: int  # the number of its first line in the file
    text: str

    def parse(self) -> RawStructure:
        with located(self.place):
            return self.parser(self)


def open_text(path: Path) -> TextIO:
    return TextIOWrapper(open_with_compression(str(path), "rb"), encoding="utf-8-sig")
