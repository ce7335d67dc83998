"""The options that apply to a finished structure, and so to shards as well as to files."""

from dataclasses import replace

import numpy as np

from data_lmdb.errors import InputError
from data_lmdb.options import ReadOptions
from data_lmdb.spellings import as_number
from data_lmdb.structure import Structure
from data_lmdb.units import energy_factor

# Both facts live in the metadata, so that they follow a structure through shards, subsets and written xyz files.
SOURCE_UNIT = "source_energy_unit"  # the unit of energies among the metadata, where that is not eV
SUBTRACTED = "relative_to"  # the keys already taken off the energy


def adjust(structure: Structure, options: ReadOptions) -> Structure:
    """Apply ignore_cell and relative_to. Applying the same options again changes nothing."""
    if options.ignore_cell:
        structure = replace(structure, cell=np.zeros((3, 3)), pbc=np.zeros(3, dtype=bool), stress=None)
    if not options.relative_to or structure.energy is None:
        return structure

    metadata, keys = structure.metadata, ",".join(sorted(options.relative_to))
    if metadata.get(SUBTRACTED) == keys:
        return structure
    if SUBTRACTED in metadata:
        raise InputError(
            f"its energy is already relative to {metadata[SUBTRACTED]}, so it cannot be made relative to {keys}. "
            "Start from the original file."
        )
    if absent := [key for key in options.relative_to if key not in metadata]:
        raise InputError(
            f"relative_to names {', '.join(absent)}, but its metadata holds {', '.join(metadata) or 'nothing'}. "
            "Name keys that every structure with an energy has."
        )
    reference = sum(as_number(key, metadata[key]) for key in options.relative_to)
    energy = structure.energy - reference * energy_factor(str(metadata.get(SOURCE_UNIT, "eV")))
    return replace(structure, energy=energy, metadata={**metadata, SUBTRACTED: keys})
