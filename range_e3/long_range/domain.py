"""The kinds of structure that a model was trained on, and the refusals of blocks that cannot carry over to others."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from data_lmdb import Batch, Fragments, InputError, Structure, collate, find_pairs
from data_lmdb.neighbours.fragments import USUAL_REACH
from data_lmdb.neighbours.shapes import Shape, shape_of

REACH_PER_GAP = 3.0  # fragments then share all of their masters up to twice the largest gap in training
CELL_MARGIN = 1.2  # a barostat stays within this factor in length, and a supercell does not
NEARLY_ALL = 0.99  # a few broken molecules teach a model nothing about several
KINDS = ("a molecule", "a wire", "a slab", "bulk")  # by the number of directions in which the atoms go on for ever
USE_THE_DEFAULT = "Train on such structures, or use the default masters, which depend on the geometry alone."


@dataclass(frozen=True, kw_only=True)
class Domain:
    kinds: Sequence[tuple[int, int]]
    """Each pair of a number of periodic directions and a number of endless directions that occurs."""
    largest_gap: float
    """Between the fragments of one structure, Å; zero if every structure is connected."""
    cell_lengths: Sequence[tuple[float, float] | None]
    """The shortest and the longest of each periodic cell vector, Å."""
    cell_sizes: tuple[float, float] | None
    """The same for the size of a cell: the cube root of its volume, or the root of a slab's area."""
    single_molecules: bool
    """Whether nearly every structure is one covalently bonded molecule."""
    endless_fragments: bool
    """Whether any fragment joins its own image, at the default reach."""

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Domain":
        return cls(
            kinds=tuple(map(tuple, values["kinds"])),
            largest_gap=values["largest_gap"],
            cell_lengths=tuple(span and tuple(span) for span in values["cell_lengths"]),
            cell_sizes=values["cell_sizes"] and tuple(values["cell_sizes"]),
            single_molecules=values["single_molecules"],
            endless_fragments=values["endless_fragments"],
        )

    def reach(self, cutoff: float) -> float:
        """The default reach of the masters, Å."""
        return max(USUAL_REACH * cutoff, round(REACH_PER_GAP * self.largest_gap, 1))

    def check_shapes(self, batch: Batch, cutoff: float) -> None:
        """For a block that couples a whole structure, and so sees its pbc flags and never lets go of a fragment."""
        for structure in batch.structures():
            if len(structure.numbers) == 1 and not structure.pbc.any():
                continue  # an isolated atom, which has nothing to couple to
            shape = shape_of(structure, cutoff)
            if _kind(shape) not in self.kinds:
                seen = "; ".join(map(_describe, self.kinds))
                raise InputError(
                    f"it is {_describe(_kind(shape))}. This model's long-range block depends on the pbc flags, and "
                    f"has seen only: {seen}. If the flags or the vacuum are not meant, set them as in training. "
                    f"{USE_THE_DEFAULT}"
                )
            if shape.gap > self.reach(cutoff):
                seen = f"gaps up to {self.largest_gap:.1f} Å" if self.largest_gap else "connected structures"
                raise InputError(
                    f"it has fragments {shape.gap:.1f} Å apart. This model's long-range block does not fade with "
                    f"distance, and has seen only {seen}. Evaluate the fragments one by one. {USE_THE_DEFAULT}"
                )

    def check_cell_sizes(self, batch: Batch) -> None:
        for structure in batch.structures():
            if structure.pbc.any():
                _require_near("the size of its cell", _cell_size(structure), self.cell_sizes)

    def check_cell_lengths(self, batch: Batch) -> None:
        for structure in batch.structures():
            for axis in np.flatnonzero(structure.pbc).tolist():
                length = float(np.linalg.norm(structure.cell[axis]))
                _require_near(f"its cell vector {'abc'[axis]}", length, self.cell_lengths[axis])

    def check_images(self, batch: Batch, fragments: Fragments) -> None:
        """For a position encoding with a long reach, which sees images across a box that looks empty."""
        winds = fragments.links is not None and bool(fragments.link_windings().any())
        if self.endless_fragments or (fragments.endless is None and not winds):
            return
        sizes = [_cell_size(structure) for structure in batch.structures() if structure.pbc.any()]
        if self.cell_sizes is None or min(sizes) < self.cell_sizes[0] / CELL_MARGIN:
            raise InputError(
                f"its periodic images lie within the masters' reach of {fragments.reach:g} Å, and this model has seen "
                "none so near. Switch periodicity off, enlarge the box, or train on such cells."
            )

    def check_endless_fragments(self, fragments: Fragments) -> None:
        """For masters with a position encoding. It fades smoothly as a fragment joins its own image, if it is alone."""
        if self.endless_fragments or fragments.endless is None:
            return
        advice = "Train on periodic structures too, or with model.encoding false."
        if fragments.links is not None:
            endless, links = fragments.endless[fragments.of_atom], fragments.links.pairs
            if (endless[links.first] != endless[links.second]).any():
                raise InputError(
                    "it has a molecule beside a wire, a slab or bulk. This model has seen only finite molecules, "
                    f"and its masters place each atom by a centroid. {advice}"
                )
        warnings.warn(
            f"A structure is a wire, a slab or bulk, but this model has seen only molecules. {advice}", stacklevel=1
        )


class DomainSurvey:
    """Gathers a domain, one structure at a time."""

    def __init__(self, cutoff: float, start: Domain | None = None) -> None:
        self.cutoff, self.structures, self.molecules = cutoff, 0, 0
        self.start = start or Domain(
            kinds=(),
            largest_gap=0,
            cell_lengths=[None] * 3,
            cell_sizes=None,
            single_molecules=True,
            endless_fragments=False,
        )
        self.kinds, self.largest_gap = set(self.start.kinds), self.start.largest_gap
        self.cell_lengths, self.cell_sizes = list(self.start.cell_lengths), self.start.cell_sizes

    def add(self, structure: Structure) -> None:
        shape = shape_of(structure, self.cutoff)
        self.kinds.add(_kind(shape))
        self.structures += 1
        self.molecules += 1 if shape.is_one_molecule else 0
        self.largest_gap = max(self.largest_gap, shape.gap)
        if structure.pbc.any():
            self.cell_sizes = _widened(self.cell_sizes, _cell_size(structure))
            for axis in np.flatnonzero(structure.pbc):
                self.cell_lengths[axis] = _widened(self.cell_lengths[axis], float(np.linalg.norm(structure.cell[axis])))

    def domain(self, structures: Iterable[Structure]) -> Domain:
        """`structures` are those that were added. They are read again if a long reach could join periodic images."""
        domain = Domain(
            kinds=tuple(sorted(self.kinds)),
            largest_gap=self.largest_gap,
            cell_lengths=tuple(self.cell_lengths),
            cell_sizes=self.cell_sizes,
            single_molecules=self.start.single_molecules and self.molecules >= NEARLY_ALL * self.structures,
            endless_fragments=self.start.endless_fragments or any(endless for _, endless in self.kinds),
        )
        if domain.endless_fragments or not self.largest_gap or self.cell_sizes is None:
            return domain
        reach = domain.reach(self.cutoff)
        return replace(domain, endless_fragments=any(_is_endless(each, self.cutoff, reach) for each in structures))


def _is_endless(structure: Structure, cutoff: float, reach: float) -> bool:
    fragments = find_pairs(collate([structure]), cutoff, reach=reach).fragments if structure.pbc.any() else None
    return fragments is not None and fragments.endless is not None


def _kind(shape: Shape) -> tuple[int, int]:
    return shape.periodic_directions, shape.endless_directions


def _describe(kind: tuple[int, int]) -> str:
    periodic, endless = kind
    return f"{KINDS[endless]} with {periodic or 'no'} periodic direction{'' if periodic == 1 else 's'}"


def _cell_size(structure: Structure) -> float:
    vectors = structure.cell[structure.pbc]
    return float(np.linalg.det(vectors @ vectors.T) ** (0.5 / len(vectors)))


def _widened(span: tuple[float, float] | None, value: float) -> tuple[float, float]:
    low, high = span or (value, value)
    return min(low, value), max(high, value)


def _require_near(what: str, value: float, span: tuple[float, float] | None) -> None:
    if span is None or not span[0] / CELL_MARGIN <= value <= span[1] * CELL_MARGIN:
        seen = "none" if span is None else f"{span[0]:.1f} to {span[1]:.1f} Å only"
        raise InputError(
            f"{what} is {value:.1f} Å. This model's long-range block depends on the cell, and has seen {seen}. "
            f"{USE_THE_DEFAULT}"
        )
