"""Text formats are cut into structures first and parsed later, so that several processes can share one file."""

from collections.abc import Callable
from io import TextIOWrapper
from pathlib import Path
from typing import NamedTuple, TextIO

from ase.io.formats import open_with_compression

from data_lmdb.errors import located
from data_lmdb.readers.frame import Frame


class FrameText(NamedTuple):
    parser: Callable[["FrameText"], Frame]
    place: str  # file and structure, for messages
    line: int  # the number of its first line in the file
    text: str

    def parse(self) -> Frame:
        with located(self.place):
            return self.parser(self)


def open_text(path: Path) -> TextIO:
    return TextIOWrapper(open_with_compression(str(path), "rb"), encoding="utf-8-sig")
