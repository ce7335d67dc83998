"""Streaming readers: one module per format yields frames, which all become structures in the same way."""

from data_lmdb.readers.files import Source, read_chunks, read_structures, read_with_columns

__all__ = ["Source", "read_chunks", "read_structures", "read_with_columns"]
