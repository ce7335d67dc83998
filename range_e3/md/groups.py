"""The bonds and molecules of a simulation's first frame, and groups of its atoms by name."""

import re
from functools import cached_property

import numpy as np
from ase.data import covalent_radii
from ase.geometry import find_mic
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from data_lmdb import InputError, Structure, collate, find_pairs
from data_lmdb.species import symbol_of
from range_e3.physics.priors import Priors

BONDED, BROKEN = 1.2, 1.6  # times the sum of two covalent radii, or a bead bond's mean length
IONIC = (3, 11, 12, 19, 20, 37, 38, 55, 56)  # metals that change their neighbours, and so have no bonds


class Bonding:
    def __init__(self, structure: Structure, priors: Priors | None) -> None:
        self.structure, numbers = structure, structure.numbers
        if priors is None:
            batch, radii = collate([structure]), covalent_radii[numbers]
            pairs = find_pairs(batch, 2 * BROKEN * radii.max(), reach=np.inf)
            ends = np.stack([pairs.first, pairs.second], axis=1)
            stretch = pairs.vectors(batch).norm(dim=1).numpy() / radii[ends].sum(1)
            stretch[np.isin(numbers[ends], IONIC).any(1)] = np.inf
            least = np.full(len(numbers), np.inf)
            np.minimum.at(least, ends, stretch[:, None])
            # A hot hydrogen may be far out, but belongs to one atom only.
            hydrogen = numbers[ends] == 1
            nearest = (hydrogen & (least[ends] == stretch[:, None])).any(1) & (stretch < BROKEN)
            bonded = np.where(hydrogen.any(1), nearest, stretch < BONDED)
            self.bonds, self.lengths = ends[bonded], radii[ends[bonded]].sum(1)
        else:
            molecule, copies = priors.match(numbers.tolist())
            table = np.reshape(molecule.bonds, (-1, 4))
            firsts = np.arange(copies)[:, None, None] * len(molecule.numbers)
            self.bonds, self.lengths = (table[:, :2].astype(int) + firsts).reshape(-1, 2), np.tile(table[:, 2], copies)

    def shortest(self, vectors: np.ndarray) -> np.ndarray:  # [vectors, 3]
        periodic = self.structure.pbc.any() and len(vectors)
        return find_mic(vectors, self.structure.cell, self.structure.pbc)[0] if periodic else vectors

    def broken(self, positions: np.ndarray) -> np.ndarray:  # [bonds]
        vectors = self.shortest(positions[self.bonds[:, 1]] - positions[self.bonds[:, 0]])
        return np.linalg.norm(vectors, axis=1) > BROKEN * self.lengths

    @cached_property
    def molecules(self) -> np.ndarray:  # [atoms] numbered in the order of their first atoms
        graph = coo_array((np.ones(len(self.bonds)), tuple(self.bonds.T)), shape=(len(self.structure.numbers),) * 2)
        return connected_components(graph, directed=False)[1]

    @cached_property
    def unwrapping(self) -> np.ndarray:  # [atoms, 3] Å
        """The shifts that make each molecule whole. They hold throughout, since a run never wraps its atoms."""
        positions, (first, second) = self.structure.positions, self.bonds.T
        vectors = positions[second] - positions[first]
        jumps, shifts = self.shortest(vectors) - vectors, np.zeros_like(positions)
        placed = np.isin(np.arange(len(positions)), np.unique(self.molecules, return_index=True)[1])
        while not placed.all():
            for known, new, sign in ((first, second, 1), (second, first, -1)):
                reached = placed[known] & ~placed[new]
                shifts[new[reached]], placed[new[reached]] = shifts[known[reached]] + sign * jumps[reached], True
        return shifts

    def group(self, name: str | int) -> np.ndarray:  # [members] atom indices
        count = len(self.structure.numbers)
        symbols, members = np.array([symbol_of(number) for number in self.structure.numbers.tolist()]), []
        for part in map(str.strip, str(name).split("+")):
            if span := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part):
                last = int(span[2] or span[1])
                members.append(np.arange(int(span[1]), last + 1 if last < count else 0))
            elif molecule := re.fullmatch(r"molecule(\d{1,9})", part):
                members.append(np.flatnonzero(self.molecules == int(molecule[1])))
            else:
                members.append(np.flatnonzero((symbols == part) | (part == "all")))
            if not len(members[-1]):
                raise InputError(
                    f"The group {part!r} is not in this structure. It has the atoms 0-{count - 1}, of "
                    f"{', '.join(dict.fromkeys(symbols))}, in molecule0 to molecule{self.molecules.max()}."
                )
        return np.unique(np.concatenate(members))
