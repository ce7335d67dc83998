"""From data files to batches: readers, LMDB shards, splits and neighbour lists, all in eV and Å."""

from data_lmdb.batch import Batch, Pairs, collate
from data_lmdb.dataset import Dataset
from data_lmdb.errors import InputError
from data_lmdb.neighbours import find_pairs
from data_lmdb.opening import open_data
from data_lmdb.options import ReadOptions
from data_lmdb.readers import read_structures
from data_lmdb.splits import random_split, select
from data_lmdb.structure import Structure
from data_lmdb.summary import Summary, summarize
from data_lmdb.views import Subset
from data_lmdb.writing import prepare, write_shards

__all__ = [
    "Batch",
    "Dataset",
    "InputError",
    "Pairs",
    "ReadOptions",
    "Structure",
    "Subset",
    "Summary",
    "collate",
    "find_pairs",
    "open_data",
    "prepare",
    "random_split",
    "read_structures",
    "select",
    "summarize",
    "write_shards",
]
