"""What is measured on one frame."""

from dataclasses import replace

import numpy as np

from data_lmdb import InputError, check_neighbours, collate, find_pairs
from range_e3.md.config import Observables
from range_e3.md.groups import Bonding
from range_e3.md.start import Start
from range_e3.physics.priors import Priors

RDF_BIN = 0.05  # Å


def centre(positions: np.ndarray, masses: np.ndarray) -> np.ndarray:  # [atoms, 3], [atoms] → [3]
    return masses @ positions / masses.sum()


def gyration_tensor(positions: np.ndarray, masses: np.ndarray) -> np.ndarray:  # [3, 3] Å²
    offsets = positions - centre(positions, masses)
    return offsets.T * masses @ offsets / masses.sum()


def dihedral(bonds: np.ndarray) -> np.ndarray:  # [..., 3, 3] three bonds in a row → [...] degrees, IUPAC's sign
    a, b, c = np.moveaxis(bonds, -2, 0)
    sine, cosine = np.linalg.norm(b, axis=-1) * np.vecdot(a, np.cross(b, c)), np.vecdot(np.cross(a, b), np.cross(b, c))
    return np.degrees(np.arctan2(sine, cosine))


class Observer:
    """Checks the options against a run's structures, and then measures frames of one replica after another."""

    def __init__(self, options: Observables, start: Start, priors: Priors | None) -> None:
        self.options, self.start, self.priors = options, start, priors
        self.follow(0)
        group = self.bonding.group
        self.gyration = group(options.gyration) if options.gyration is not None else None
        self.distance, self.offset = ([group(name) for name in names] for names in (options.distance, options.offset))
        self.rdfs = {name: [group(part) for part in _parts("rdf", name, 2)] for name in options.rdf}
        self.dihedrals = {
            name: np.concatenate([group(part) for part in _parts("dihedrals", name, 4)]) for name in options.dihedrals
        }
        self.shells = np.arange(round(options.rdf_range / RDF_BIN) + 1) * RDF_BIN
        if any(len(set(atoms)) != 4 or len(atoms) != 4 for atoms in self.dihedrals.values()):
            raise InputError("A dihedral needs four different atoms, such as 0/1/2/3.")
        if self.rdfs:
            if not all(structure.pbc.all() for structure in start.structures):
                raise InputError(
                    "A radial distribution function needs a density, and so a cell that is fully periodic."
                )
            check_neighbours(start.structures[0], options.rdf_range)

    def follow(self, replica: int) -> None:
        self.bonding = Bonding(self.start.structures[replica], self.priors)
        self.first_along: np.ndarray | None = None

    def measure(self, positions: np.ndarray) -> dict[str, float]:  # [atoms, 3]
        """Each value under its name and unit."""
        bonding, masses, found = self.bonding, self.start.masses, {}
        positions = positions + bonding.unwrapping

        def between(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            vector = centre(positions[second], masses[second]) - centre(positions[first], masses[first])
            return bonding.shortest(vector[None])[0]

        if self.gyration is not None:
            found["radius of gyration (Å)"] = (
                np.trace(gyration_tensor(positions[self.gyration], masses[self.gyration])) ** 0.5
            )
        if self.distance:
            found["distance (Å)"] = np.linalg.norm(between(*self.distance))
        if self.offset:
            found["offset (Å)"] = between(*self.offset) @ self._axis(positions[self.offset[0]], masses[self.offset[0]])
        for atoms in self.dihedrals.values():
            found[f"dihedral {'-'.join(map(str, atoms))} (°)"] = dihedral(
                bonding.shortest(np.diff(positions[atoms], axis=0))
            )
        return {name: float(value) for name, value in found.items()}

    def radial_distributions(self, positions: np.ndarray) -> np.ndarray:  # [rdfs, shells]
        """Pairs in each shell, over those of an ideal gas of the same atoms in the same cell."""
        structure = replace(self.bonding.structure, positions=positions)
        batch = collate([structure])
        pairs = find_pairs(batch, self.shells[-1], reach=np.inf)
        first, second, distances = pairs.first.numpy(), pairs.second.numpy(), pairs.vectors(batch).norm(dim=1).numpy()
        shares, curves = 4 / 3 * np.pi * np.diff(self.shells**3) / abs(np.linalg.det(structure.cell)), []
        for a, b in self.rdfs.values():
            counts = (np.isin(first, a) & np.isin(second, b)) * 1.0 + (np.isin(first, b) & np.isin(second, a))
            curves.append(np.histogram(distances, self.shells, weights=counts)[0] / (len(a) * len(b) * shares))
        return np.array(curves)

    def _axis(self, positions: np.ndarray, masses: np.ndarray) -> np.ndarray:  # [3]
        if self.options.axis != "long":
            return np.eye(3)["xyz".index(self.options.axis)]
        axis = np.linalg.eigh(gyration_tensor(positions, masses))[1][:, -1]
        # It points to the same end as in the first frame, however far the group has turned since.
        along = (positions - centre(positions, masses)) @ axis
        if self.first_along is None:
            self.first_along = along * np.copysign(1, along[np.abs(along).argmax()])
        return axis * np.copysign(1, along @ self.first_along)


def _parts(option: str, name: str, count: int) -> list[str]:
    if len(parts := name.split("/")) != count:
        raise InputError(f"observe.{option} has {name!r}, but each entry needs {count} parts joined by /.")
    return parts
