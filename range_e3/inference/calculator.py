"""A model as an ASE calculator."""

import copy
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress

from data_lmdb import Batch, InputError, Structure
from range_e3.inference.freezing import freeze
from range_e3.inference.predictor import Predictor
from range_e3.inference.staging import Staging
from range_e3.model.calibration import NO_ENERGY_ZERO
from range_e3.model.force_field import ForceField, Prediction
from range_e3.model.model_file import load
from range_e3.physics.electrostatics import electric_labels

logger = logging.getLogger(__name__)

ELECTRIC_PROPERTIES = {"charges": "charges", "dipole": "dipole", "born_effective_charges": "born_charges"}  # to labels
NO_DIPOLE = "A wire, a slab or bulk has no dipole moment. Its born_effective_charges tell how the polarisation changes."
NO_VOLUME = "Stress needs a cell of three vectors."
CELL_IS_IGNORED = (
    "This model was trained with ignore_cell, so it treats every structure as a molecule. For periodic ones, use "
    "Calculator(path, ignore_cell=False)."
)


class Calculator(calculator.Calculator):
    """Energy, forces and stress. Total charge and spin multiplicity come from `atoms.info["charge"]` and `["spin"]`.

    A model with electrostatics also gives "charges" (e), "dipole" (e Å) and "born_effective_charges" (e), in which
    [i, a, b] is the slope of the dipole's component a as atom i moves along b.

    A model is copied by `freeze`, so later changes to it do not reach the calculator. A path is opened by `load`,
    with `options`. `tables=False` keeps the radial networks, and `tape=False` never replays a recording.
    Copies of a calculator share nothing, so each can serve a thread.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]

    def __init__(self, model: ForceField | str | Path, tables: bool = True, tape: bool = True, **options: Any) -> None:
        super().__init__()
        if isinstance(model, ForceField) and options:
            raise TypeError(f"{', '.join(options)} can be set only when the model is given as a path.")
        with torch.inference_mode(False):  # forces need autograd, whatever the caller has switched off
            frozen = freeze(model if isinstance(model, ForceField) else load(model, **options), tables)
        if not frozen.calibration.knows_energy_zero:
            logger.warning("%s", NO_ENERGY_ZERO)
        if frozen.electrostatics is not None:
            self.implemented_properties = [*self.implemented_properties, *ELECTRIC_PROPERTIES]
        self._predictor = Predictor(frozen, tape=tape)
        self._staging = Staging(frozen)
        self._state: tuple[float, float] | None = None  # charge and spin of the results

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    @property
    def model(self) -> ForceField:
        """The frozen copy. Another model needs another calculator."""
        return self._predictor.model

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        value = super().get_property(name, atoms, allow_calculation)
        self._forget_born_charges()
        return value

    def calculate_properties(self, atoms: Atoms, properties: Sequence[str]) -> Any:
        values = super().calculate_properties(atoms, properties)
        self._forget_born_charges()
        return values

    def _forget_born_charges(self) -> None:
        """ASE fails to write an xyz file from results that hold them."""
        self.results = {name: value for name, value in self.results.items() if name != "born_effective_charges"}

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        if self.atoms is not None and _moved(self.atoms, atoms, tol):
            return ["positions"]  # ASE's comparison takes a tenth of a small molecule's forces
        # ASE does not watch `info`, and would hand back the result of the previous charge or spin.
        structure = Structure.from_atoms(atoms)
        changed = [] if (structure.charge, structure.spin) == self._state else ["info"]
        return super().check_state(atoms, tol) + changed

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = calculator.all_changes,
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        self.results, self._state = {}, None  # a refusal below must not leave the last structure's results
        assert self.atoms is not None
        structure = Structure.from_atoms(self.atoms)
        ignores_cell = self.model.calibration.reading.ignore_cell
        if ignores_cell and structure.pbc.any():
            warnings.warn(CELL_IS_IGNORED, stacklevel=1)
        has_volume = self.atoms.cell.rank == 3 and not ignores_cell
        if "stress" in properties and not has_volume:
            raise calculator.PropertyNotImplementedError(CELL_IS_IGNORED if ignores_cell else NO_VOLUME)
        # In a periodic cell it costs little, and a barostat asks for it after the forces.
        with_stress = has_volume and ("stress" in properties or bool(structure.pbc.any()))
        with torch.inference_mode(False):
            batch = self._staging(structure)
            if ELECTRIC_PROPERTIES.keys() & properties:
                results = self._with_electric_properties(batch, with_stress, properties)
            else:
                results = _as_results(self._predictor(batch, stress=with_stress))
        self.results, self._state = results, (structure.charge, structure.spin)

    def _with_electric_properties(self, batch: Batch, stress: bool, properties: Sequence[str]) -> dict[str, Any]:
        """Charges and the dipole come with any of them. Born charges cost more, and come only when asked for."""
        wanted = electric_labels(with_born_charges="born_effective_charges" in properties)
        outputs = self.model.predict(batch, stress, wanted)
        results = _as_results(Prediction(outputs["energy"], outputs["forces"], outputs.get("stress")))
        results |= {
            name: outputs[label].cpu().numpy() for name, label in ELECTRIC_PROPERTIES.items() if label in wanted
        }
        dipole = results.pop("dipole")[0]
        if np.isfinite(dipole).all():
            results["dipole"] = dipole
        elif "dipole" in properties:
            raise calculator.PropertyNotImplementedError(NO_DIPOLE)
        return results


def _as_results(prediction: Prediction) -> dict[str, Any]:
    """Of one structure, as ASE keeps them."""
    # One copy from the device, and so one wait for it.
    values = torch.cat([part.flatten() for part in prediction if part is not None]).cpu().numpy()
    stress_start = 1 + prediction.forces.numel()
    energy, forces, stress = float(values[0]), values[1:stress_start], values[stress_start:]
    if not np.isfinite(energy + forces.sum()):
        raise InputError("The energy or a force is not finite. Check that no two atoms are in the same place.")
    results = {"energy": energy, "free_energy": energy, "forces": forces.reshape(-1, 3)}
    if prediction.stress is not None:
        results["stress"] = full_3x3_to_voigt_6_stress(stress.reshape(3, 3))
    return results


def _moved(before: Atoms, after: Atoms, tolerance: float) -> bool:
    return len(before) != len(after) or bool((abs(after.positions - before.positions) > tolerance).any())
