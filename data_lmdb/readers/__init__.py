"""Streaming readers. One module per format yields raw structures, which are all converted in the same way."""

from data_lmdb.readers.files import (
    Converted,
    SourceFile,
    read_atoms,
    read_chunks,
    read_file,
    read_structures,
    read_with_columns,
)

__all__ = ["Converted", "SourceFile", "read_atoms", "read_chunks", "read_file", "read_structures", "read_with_columns"]
