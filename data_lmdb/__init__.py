"""From data files to batches: readers, LMDB shards, splits and neighbour lists, all in eV and Å."""

from data_lmdb.batch import Batch, Fragments, Links, Pairs, collate
from data_lmdb.catalogue.named_sets import NAMED_SETS
from data_lmdb.errors import InputError, require_new_folder
from data_lmdb.labels import LABELS, Label
from data_lmdb.loading.batches import load_batches
from data_lmdb.loading.opening import DataSource, open_data
from data_lmdb.loading.planning import plan_batches
from data_lmdb.neighbours.search import check_neighbours, find_pairs
from data_lmdb.options import ReadOptions, adjust
from data_lmdb.readers import read_structures
from data_lmdb.splits.choosing import load_indices, random_split, select, split_by
from data_lmdb.splits.marks import mark_of, marked_sets
from data_lmdb.store.dataset import Dataset
from data_lmdb.store.sets import StructureSet, Subset, fingerprint, reading_of, sizes_of, summarize
from data_lmdb.store.summary import Summary
from data_lmdb.store.writing import prepare, write_shards
from data_lmdb.structure import Structure

__all__ = [
    "LABELS",
    "NAMED_SETS",
    "Batch",
    "DataSource",
    "Dataset",
    "Fragments",
    "InputError",
    "Label",
    "Links",
    "Pairs",
    "ReadOptions",
    "Structure",
    "StructureSet",
    "Subset",
    "Summary",
    "adjust",
    "check_neighbours",
    "collate",
    "find_pairs",
    "fingerprint",
    "load_batches",
    "load_indices",
    "mark_of",
    "marked_sets",
    "open_data",
    "plan_batches",
    "prepare",
    "random_split",
    "read_structures",
    "reading_of",
    "require_new_folder",
    "select",
    "sizes_of",
    "split_by",
    "summarize",
    "write_shards",
]
