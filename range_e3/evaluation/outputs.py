"""Write predictions beside their labels."""

from collections.abc import Sequence
from pathlib import Path

import ase.io

from data_lmdb import LABELS, Structure
from range_e3.model.force_field import Outputs


def append_predictions(path: Path, structures: Sequence[Structure], outputs: Outputs) -> None:
    """Add `structures` to an xyz file. Labels keep their usual keys, and `outputs` get the prefix `predicted_`."""
    frames = [structure.to_atoms() for structure in structures]
    sizes = [len(atoms) for atoms in frames]
    for name, values in outputs.items():
        label, key = LABELS[name], f"predicted_{name}"
        parts = values.split(sizes) if label.per_atom else values
        for atoms, structure, part in zip(frames, structures, parts, strict=True):
            if name == "stress" and not atoms.pbc.all() and structure.stress is None:
                continue  # it was computed for the sake of another structure of the batch
            if name == "dipole" and part.isnan().any():
                continue  # a wire, a slab or bulk has none
            if label.per_atom:
                atoms.arrays[key] = (part.flatten(1) if label.shape else part).numpy()
            else:
                atoms.info[key] = part.numpy().ravel() if label.shape else part.item()
    with path.open("a", encoding="utf-8") as file:
        ase.io.write(file, frames, format="extxyz")
