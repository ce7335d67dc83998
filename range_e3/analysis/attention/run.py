"""`range-e3 attention` as a function."""

from pathlib import Path
from typing import Any

import numpy as np

from backbones import Within
from data_lmdb import DataSource, require_new_folder
from range_e3.analysis.attention.report import analyse_attention
from range_e3.model.force_field import ForceField
from range_e3.model.reading import read_for
from range_e3.options import Option

MOST = 100_000  # structures, and probes in each


def run_attention(
    model: ForceField,
    data: DataSource,
    out: str | Path,
    structures: int = 10,
    probes: int = 8,
    where: str | None = None,
    **reading: Any,
) -> str:
    """Write the files of docs/attention.md, and return a summary.

    Args:
        model: In float64, since the force response is a finite difference.
        data: A path, or a list of `Atoms`. It needs no labels.
        out: A new folder.
        structures: How many to analyse, evenly spaced.
        probes: Atoms of each structure to displace, for the force response.
        where: A condition that the structures must meet.
        reading: Fields of `ReadOptions`, in place of those that the model was trained with.
    """
    Option("structures", int, limits=Within(1, MOST)).checked(structures)
    Option("probes", int, limits=Within(0, MOST)).checked(probes)
    folder = require_new_folder(out)
    model, candidates, name = read_for(model, data, where, require_labels=False, **reading)
    spaced = np.linspace(0, len(candidates) - 1, structures).round().astype(int)
    chosen = {int(candidates.indices[number]): candidates[number] for number in np.unique(spaced)}
    for index, structure in chosen.items():
        model.check(structure, f"{name}, structure {index}")
    return analyse_attention(model, chosen, folder, probes)
