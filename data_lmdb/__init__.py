"""Structures, batches and neighbour lists."""

from data_lmdb.batch import Batch, Pairs, collate
from data_lmdb.errors import InputError
from data_lmdb.neighbours import find_pairs
from data_lmdb.structure import Structure

__all__ = ["Batch", "InputError", "Pairs", "Structure", "collate", "find_pairs"]
