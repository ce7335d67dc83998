"""From data files to batches: readers, LMDB shards, splits and neighbour lists, all in eV and Å."""

from data_lmdb.batch import Batch, Fragments, Links, Pairs, collate
from data_lmdb.dataset import Dataset
from data_lmdb.errors import InputError, require_new_folder
from data_lmdb.fingerprints import fingerprint
from data_lmdb.loading import load_batches
from data_lmdb.marks import marked_sets
from data_lmdb.named_sets import NAMED_SETS
from data_lmdb.neighbours.search import check_neighbours, find_pairs
from data_lmdb.opening import open_data
from data_lmdb.options import ReadOptions
from data_lmdb.planning import plan_batches, sizes_of
from data_lmdb.readers import read_structures
from data_lmdb.splits import load_indices, random_split, select, split_by
from data_lmdb.structure import Structure
from data_lmdb.summary import Summary, summarize
from data_lmdb.views import Subset
from data_lmdb.writing import prepare, write_shards

__all__ = [
    "NAMED_SETS",
    "Batch",
    "Dataset",
    "Fragments",
    "InputError",
    "Links",
    "Pairs",
    "ReadOptions",
    "Structure",
    "Subset",
    "Summary",
    "check_neighbours",
    "collate",
    "find_pairs",
    "fingerprint",
    "load_batches",
    "load_indices",
    "marked_sets",
    "open_data",
    "plan_batches",
    "prepare",
    "random_split",
    "read_structures",
    "require_new_folder",
    "select",
    "sizes_of",
    "split_by",
    "summarize",
    "write_shards",
]
