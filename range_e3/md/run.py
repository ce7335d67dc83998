"""A whole simulation: begin it or take it up again, integrate, and report."""

import hashlib
import json
import logging
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import units
from tqdm import tqdm

from data_lmdb import InputError, collate
from range_e3.inference.freezing import freeze
from range_e3.md.config import MdConfig
from range_e3.md.folder import MdFolder
from range_e3.md.forces import ModelForces
from range_e3.md.integrator import Integrator
from range_e3.md.observables import Observer
from range_e3.md.report import ns_per_day, write_report
from range_e3.md.start import Start, read_start
from range_e3.md.watchdog import BlownUp, Watchdog
from range_e3.model.force_field import ForceField
from range_e3.model.model_file import load, model_path
from range_e3.model.reading import reading_for
from range_e3.runs.files import claim
from range_e3.runs.signals import Interrupted, noting_signals

logger = logging.getLogger(__name__)

FREE_OPTIONS = ("time", "steps", "checkpoint_minutes", "observe")  # these may change when a run continues
PROGRESS_SECONDS = 30  # between lines, where standard error is no terminal


def run_md(
    model: str | Path,
    structure: str | Path,
    out: str | Path,
    config: MdConfig,
    length_unit: str | None = None,
    ignore_cell: bool | None = None,
) -> dict[str, Any]:
    """Simulate into `out`, or continue the run there, and return what its `summary.json` holds."""
    field = load(model, config.dtype, config.device)
    if config.temperature is None:
        priors = field.calibration.priors
        config = replace(config, temperature=300.0 if priors is None else round(priors.thermal_energy / units.kB, 6))
    no_labels = {"relative_to": (), "energy_unit": "eV" if Path(structure).is_file() else None}
    reading = reading_for(field, structure, length_unit=length_unit, ignore_cell=ignore_cell, **no_labels)
    start = read_start(str(structure), reading, field, config)
    observer = Observer(config.observe, start, field.calibration.priors)  # a mistyped group shows before the run
    folder = MdFolder(out, start, config.timestep)
    folder.require_usable()
    if folder.checkpoint.exists():  # before the lock, which would leave a file in a folder that is not ours
        folder.load()
    with ExitStack() as stack:
        claim(folder.log, stack)
        simulation = Simulation(field, start, config, folder, _identity(model_path(model), field, start, config))
        simulation.run()
        return write_report(folder, config, observer, simulation.step, simulation.seconds)


class Simulation:
    def __init__(
        self, model: ForceField, start: Start, config: MdConfig, folder: MdFolder, identity: dict[str, Any]
    ) -> None:
        self.config, self.folder, device = config, folder, model.device
        self.identity, temperature = identity, config.temperature or 0.0
        batch = collate(start.structures).to(device)
        self.forces = ModelForces(freeze(model, config.tables), batch, config.skin)
        masses, mobile = torch.tensor(start.masses, device=device), torch.tensor(start.mobile, device=device)
        friction = config.friction * (config.ensemble == "langevin")
        # A run that starts from another's last frame must not meet that run's noise again.
        seed = config.seed ^ int(identity["structure"][:8], 16)
        self.state = Integrator(self.forces, masses, mobile, config.timestep, friction, temperature, seed)
        velocities = self.state.thermal_velocities(config.replicas)
        for replica, given in enumerate(start.velocities):
            if given is not None:
                velocities[replica] = torch.tensor(given)
        self.state.place(batch.positions.view_as(velocities), self.state.without_drift(velocities))
        self.watchdog = Watchdog(self.state, max(temperature, self.state.temperature().max().item(), 300))
        self.step, self.seconds, self.saved_at = 0, 0.0, time.perf_counter()
        if folder.checkpoint.exists():
            self.restore()
        else:
            self.save()

    def restore(self) -> None:
        tensors, values = self.folder.load()
        for name, stored in values["identity"].items():
            if stored != (given := self.identity.get(name)):
                change = f"another {name}" if name in ("model", "structure") else f"{name} {stored}, not {given}"
                raise InputError(
                    f"{self.folder.path} holds a run with {change}. Give the same, or choose another --out."
                )
        self.folder.rewind(values["sizes"])
        self.step, self.seconds = values["step"], values["seconds"]
        self.state.generator.set_state(tensors.pop("generator"))
        moved = {name: tensor.to(self.forces.model.device) for name, tensor in tensors.items()}
        self.forces.search(moved["listed_at"])  # the order of the pairs decides how sums are rounded
        self.state.place(moved["positions"], moved["velocities"])
        logger.info("Continuing after step %d.", self.step)

    def save(self) -> None:
        now, state = time.perf_counter(), self.state
        self.seconds, self.saved_at = self.seconds + now - self.saved_at, now
        tensors = {"positions": state.positions, "velocities": state.velocities, "listed_at": self.forces.listed_at}
        values = {"step": self.step, "seconds": self.seconds, "identity": self.identity}
        self.folder.save(tensors | {"generator": state.generator.get_state()}, values)

    def run(self) -> None:
        total, first = self.config.total_steps, self.step
        self.watch()
        if not self.folder.log.stat().st_size:
            self.record()
        began = shown = self.saved_at = time.perf_counter()
        with noting_signals() as signals, tqdm(total=total, initial=first, unit=" steps", disable=None) as bar:
            while self.step < total and not signals:
                self.advance()
                self.watch()
                self.record()
                now = time.perf_counter()
                speed = f"{ns_per_day((self.step - first) * self.config.timestep, now - began):.3g} ns/day a replica"
                bar.set_postfix_str(speed, refresh=False)
                bar.update()
                if bar.disable and now - shown > PROGRESS_SECONDS:
                    logger.info("Step %d of %d, %s", self.step, total, speed)
                    shown = now
                if now - self.saved_at > 60 * self.config.checkpoint_minutes:
                    self.save()
            self.save()
        if self.step < total:
            logger.info("%s", interruption := Interrupted(signals[0], self.step))
            raise interruption
        self.folder.write_frames(
            self.folder.final, [(self.watchdog.snapshots[-1], n) for n in range(self.config.replicas)]
        )

    def advance(self) -> None:
        try:
            self.state.step()
        except InputError as error:  # the atoms have left the model's domain
            frames = [
                (snapshot, replica) for replica in range(self.config.replicas) for snapshot in self.watchdog.snapshots
            ]
            self.folder.write_frames(path := self.folder.blown_up, frames)
            raise InputError(f"At step {self.step + 1}: {error} The last frames are in {path}.") from None
        self.step += 1

    def watch(self) -> None:
        if (fault := self.watchdog.check(self.step)) is not None:
            replica, cause = fault
            self.folder.write_frames(
                path := self.folder.blown_up, [(snapshot, replica) for snapshot in self.watchdog.snapshots]
            )
            raise BlownUp(
                f"Replica {replica} blew up at step {self.step} ({self.step * self.config.timestep / 1000:g} ps): "
                f"{cause}. Its last {len(self.watchdog.snapshots)} frames are in {path}. Relax the structure, shorten "
                "the timestep, or train on structures like these."
            )

    def record(self) -> None:
        if self.step % self.config.log_every == 0:
            self.folder.append_log(self.step, self.state)
        if self.step % self.config.write_every == 0:
            self.folder.append_frame(self.watchdog.snapshots[-1])


def _identity(path: Path, model: ForceField, start: Start, config: MdConfig) -> dict[str, Any]:
    """All that decides the trajectory. Files count by their content."""

    def digest(arrays: list[Any]) -> str:
        return hashlib.sha256(
            b"".join(np.asarray(array).tobytes() for array in arrays if array is not None)
        ).hexdigest()

    geometry = [part for s in start.structures for part in (s.numbers, s.positions, s.cell, s.pbc, s.charge, s.spin)]
    options = {name: value for name, value in asdict(config).items() if name not in FREE_OPTIONS}
    options |= {"device": model.device.type, "dtype": str(model.dtype).removeprefix("torch.")}
    options["model"] = hashlib.sha256(path.read_bytes()).hexdigest()
    options["structure"] = digest([*geometry, start.masses, start.mobile, *start.velocities])
    return json.loads(json.dumps(options))
