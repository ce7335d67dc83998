"""The files of one simulation."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import safetensors.torch
from ase import Atoms, units
from ase.constraints import FixAtoms, FixCartesian
from safetensors import SafetensorError, safe_open
from torch import Tensor

from data_lmdb import InputError, require_new_folder
from data_lmdb.species import new_atoms
from range_e3.md.integrator import Integrator
from range_e3.md.start import Start
from range_e3.md.watchdog import Snapshot
from range_e3.runs.files import write_whole

FORMAT_VERSION = 1
LOG_COLUMNS = ("step", "time_ps", "replica", "potential_eV", "kinetic_eV", "total_eV", "temperature_K")
_HEADER_KEY = "range_e3_md"
_STARTING_FILES = re.compile(r"log\.csv|checkpoint\.safetensors\.partial")


class MdFolder:
    """The log and the trajectories only grow. A checkpoint holds their lengths, and a restart cuts them back."""

    def __init__(self, path: str | Path, start: Start, timestep: float) -> None:
        self.path, self.start, self.timestep = Path(path), start, timestep
        self.log, self.checkpoint = self.path / "log.csv", self.path / "checkpoint.safetensors"
        self.final, self.blown_up = self.path / "final.xyz", self.path / "blown-up.xyz"
        self.trajectories = [self.path / f"trajectory-{replica}.xyz" for replica in range(len(start.structures))]

    def require_usable(self) -> None:
        """It must be new, hold a checkpoint, or hold the traces of a run that was killed before its first."""
        unsaved = self.log.is_file() and not self.log.stat().st_size
        if not self.checkpoint.exists() and not (
            unsaved and all(_STARTING_FILES.fullmatch(file.name) for file in self.path.iterdir())
        ):
            require_new_folder(self.path)

    def load(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        try:
            with safe_open(self.checkpoint, framework="pt") as file:
                values = json.loads((file.metadata() or {})[_HEADER_KEY])
            tensors = safetensors.torch.load(self.checkpoint.read_bytes())
        except (SafetensorError, KeyError, ValueError):
            raise InputError(
                f"{self.checkpoint} is damaged or is not from `range-e3 md`. Choose another --out."
            ) from None
        if values["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.checkpoint} was written by a newer range-e3. Upgrade to continue it.")
        return {name: tensor.clone() for name, tensor in tensors.items()}, values

    def save(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        sizes = []
        for path in (self.log, *self.trajectories):
            sizes.append(path.stat().st_size if path.exists() else 0)
            if sizes[-1]:
                with path.open("ab") as file:  # on the disk before the checkpoint that counts on it
                    os.fsync(file.fileno())
        header = json.dumps(values | {"format_version": FORMAT_VERSION, "sizes": sizes})
        on_cpu = {name: tensor.cpu().clone() for name, tensor in tensors.items()}
        write_whole(self.checkpoint, safetensors.torch.save(on_cpu, {_HEADER_KEY: header}))

    def rewind(self, sizes: list[int]) -> None:
        files = dict(zip((self.log, *self.trajectories), sizes, strict=True))
        for path, size in files.items():
            if size and (not path.is_file() or path.stat().st_size < size):
                raise InputError(f"{path} is missing or has been shortened. Put it back, or choose another --out.")
        for path, size in files.items():
            with path.open("ab") as file:
                file.truncate(size)

    def append_log(self, step: int, state: Integrator) -> None:
        kinetic = state.kinetic_energy()
        columns = (state.energy, kinetic, state.energy + kinetic, state.temperature())
        rows = [
            f"{step},{step * self.timestep / 1000:.12g},{replica},{potential:.9f},{motion:.9f},{total:.9f},{kelvin:.3f}"
            for replica, (potential, motion, total, kelvin) in enumerate(
                zip(*(c.tolist() for c in columns), strict=True)
            )
        ]
        with self.log.open("a", encoding="utf-8") as file:
            file.writelines(f"{row}\n" for row in [",".join(LOG_COLUMNS)] * (step == 0) + rows)

    def append_frame(self, snapshot: Snapshot) -> None:
        for replica, path in enumerate(self.trajectories):
            with path.open("a", encoding="utf-8") as file:
                ase.io.write(file, self._atoms(snapshot, replica), format="extxyz")

    def write_frames(self, path: Path, frames: Iterable[tuple[Snapshot, int]]) -> None:
        """Each with the replica to take from it."""
        ase.io.write(text := io.StringIO(), [self._atoms(*entry) for entry in frames], format="extxyz")
        write_whole(path, text.getvalue().encode())

    def read_log(self) -> dict[str, np.ndarray]:  # each [rows, replicas]
        table = np.loadtxt(self.log, delimiter=",", skiprows=1, ndmin=2, encoding="utf-8")
        return dict(zip(LOG_COLUMNS, table.T.reshape(len(LOG_COLUMNS), -1, len(self.trajectories)), strict=True))

    def _atoms(self, snapshot: Snapshot, replica: int) -> Atoms:
        """The energy is named as a prediction, so that no reader takes it for a label."""
        structure, masses, mobile = self.start.structures[replica], self.start.masses, self.start.mobile
        info = {"step": snapshot.step, "time_ps": snapshot.step * self.timestep / 1000, "replica": replica}
        info |= {
            "charge": structure.charge,
            "spin": structure.spin,
            "predicted_energy": snapshot.energy[replica].item(),
        }
        atoms = new_atoms(structure.numbers, cell=structure.cell, pbc=structure.pbc, masses=masses, info=info)
        atoms.positions = snapshot.positions[replica].cpu().numpy()
        atoms.set_momenta(snapshot.velocities[replica].cpu().numpy() * masses[:, None] / units.fs)
        if not mobile.all():
            held = np.flatnonzero(~mobile.all(1))
            partly = mobile[held].any()
            atoms.constraints = [FixCartesian(int(i), ~mobile[i]) for i in held] if partly else [FixAtoms(held)]
        return atoms


def read_frames(path: Path) -> Iterator[Atoms]:
    with path.open(encoding="utf-8") as file:
        yield from ase.io.iread(file, format="extxyz")
