"""Find the labels among a frame's keys and convert the frame to a structure in eV and Å."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress

from data_lmdb import spellings
from data_lmdb.adjust import SOURCE_UNIT
from data_lmdb.errors import InputError
from data_lmdb.options import ReadOptions
from data_lmdb.readers.frame import Frame
from data_lmdb.species import numbers_of
from data_lmdb.spellings import agreed_value, as_number, as_numbers, charge_and_spin, matching_keys
from data_lmdb.structure import Metadata, Structure
from data_lmdb.units import energy_factor, length_factor

LABELS = ("energy", "forces", "stress")

_LIKE_ENERGY = re.compile(r"energ|^e_|^epbe|_e$|^e(tot|pot|dft)?$", re.IGNORECASE)
_LIKE_STRESS = re.compile(r"stress|virial", re.IGNORECASE)
_OTHER_VECTORS = re.compile(r"moment|^vel|dipole|magmom|spin|^pos|_pos|disp", re.IGNORECASE)


def named_key(label: str, options: ReadOptions) -> str | None:
    """The key that the user gave for a label, unless that switches the label off."""
    key = getattr(options, f"{label}_key")
    return None if key is None or key.lower() == "none" else key


def label_keys(label: str, frame: Frame, options: ReadOptions) -> list[str]:
    """The keys of a frame that a label is read from."""
    values = frame.arrays if label == "forces" else frame.info
    if getattr(options, f"{label}_key") is None:
        return matching_keys(values, _usual_spellings(label, frame))
    return [key for key in values if key == named_key(label, options)]


def lookalike_keys(label: str, frame: Frame) -> list[str]:
    """The keys of a frame that could hold a label, whatever their spelling. A model's own predictions never do."""
    return [key for key in _shaped_like(label, frame) if not key.startswith("predicted_")]


def _shaped_like(label: str, frame: Frame) -> list[str]:
    if label == "forces":
        vectors = (key for key, array in frame.arrays.items() if array.shape[1:] == (3,) and array.dtype.kind == "f")
        return [key for key in vectors if not _OTHER_VECTORS.search(key)]
    pattern, sizes = (_LIKE_ENERGY, (1,)) if label == "energy" else (_LIKE_STRESS, (6, 9))
    named_alike = {key: np.asarray(value) for key, value in frame.info.items() if pattern.search(key)}
    return [key for key, value in named_alike.items() if value.dtype.kind in "if" and value.size in sizes]


def wanted_labels(frame: Frame, options: ReadOptions) -> tuple[str, ...]:
    """A molecule has no volume, so a stress stored with one means nothing."""
    return LABELS if frame.pbc.any() and not options.ignore_cell else LABELS[:2]


def to_structure(frame: Frame, options: ReadOptions) -> Structure:
    energy_unit = options.energy_unit or frame.energy_unit
    to_ev, to_angstrom = energy_factor(energy_unit), length_factor(options.length_unit or frame.length_unit)
    readers: dict[str, Callable[[str], Any]] = {
        "energy": lambda key: as_number(key, frame.info[key]) * to_ev,
        "forces": lambda key: _forces(key, frame.arrays[key]) * (to_ev / to_angstrom),
        "stress": lambda key: _stress(key, frame.info[key], frame.cell) * (to_ev / to_angstrom**3),
    }
    labels = {
        label: agreed_value(
            {key: readers[label](key) for key in label_keys(label, frame, options)},
            f"Choose one with --{label}-key. Keys present: {', '.join([*frame.info, *frame.arrays])}.",
        )
        for label in wanted_labels(frame, options)
    }
    charge, spin = charge_and_spin(frame.info, frame.arrays.get("initial_charges"))
    metadata = _metadata(frame, options)
    if to_ev != 1 and any(type(value) in (int, float) for value in metadata.values()):
        metadata[SOURCE_UNIT] = energy_unit
    if frame.numbers.dtype.kind == "f" and not (np.isfinite(frame.numbers).all() and (frame.numbers % 1 == 0).all()):
        raise InputError("its atomic numbers are not whole numbers. Check which array holds them.")
    return Structure(
        numbers=numbers_of(frame.numbers, frame.arrays),
        positions=np.ascontiguousarray(frame.positions, dtype=np.float64) * to_angstrom,
        cell=np.ascontiguousarray(frame.cell, dtype=np.float64) * to_angstrom,
        pbc=frame.pbc,
        charge=charge,
        spin=spin,
        metadata=metadata,
        **labels,
    )


def _usual_spellings(label: str, frame: Frame) -> tuple[str, ...]:
    if label == "stress":
        return spellings.STRESS + spellings.VIRIAL
    return frame.energy_spellings if label == "energy" else frame.forces_spellings


def _forces(key: str, value: np.ndarray) -> np.ndarray:
    if value.shape[1:] != (3,):
        raise InputError(f"{key} has shape {value.shape}, but forces need 3 columns. Name them with --forces-key.")
    return np.ascontiguousarray(as_numbers(key, value))


def _stress(key: str, value: Any, cell: np.ndarray) -> np.ndarray:
    numbers = as_numbers(key, value).ravel()
    if numbers.size not in (6, 9):
        raise InputError(
            f"{key} holds {numbers.size} numbers, where 6 (xx yy zz yz xz xy) or 9 are expected. "
            "Correct it, or give --stress-key none."
        )
    volume = abs(np.linalg.det(cell))
    if not volume > 0:
        raise InputError(f"it has {key}, but its cell has no volume. Give three cell vectors, or --stress-key none.")
    tensor = voigt_6_to_full_3x3_stress(numbers) if numbers.size == 6 else numbers.reshape(3, 3)
    tensor = (tensor + tensor.T) / 2
    return -tensor / volume if "virial" in key.lower() else tensor


def _metadata(frame: Frame, options: ReadOptions) -> Metadata:
    """The scalars other than labels, charge and spin; under those names they would clash when written again."""
    reserved = frame.energy_spellings + spellings.STRESS + spellings.VIRIAL + spellings.CHARGE + spellings.SPIN
    metadata: Metadata = {}
    for key, value in frame.info.items():
        scalar = value.item() if isinstance(value, np.generic) else value
        fits_json = isinstance(scalar, str | int) or (isinstance(scalar, float) and math.isfinite(scalar))
        if fits_json and key.lower() not in reserved and key != options.energy_key:
            metadata[key] = scalar
    return metadata
