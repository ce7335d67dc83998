"""Streaming readers: one module per format yields frames, which all become structures in the same way."""

from data_lmdb.readers.files import read_files, read_structures

__all__ = ["read_files", "read_structures"]
