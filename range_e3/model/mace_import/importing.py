"""Convert an exported model, and refuse it unless it gives mace-torch's own results."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_lmdb import InputError, Structure, collate
from range_e3.model.build import assemble
from range_e3.model.force_field import ForceField
from range_e3.model.mace_import.conversion import converted, under
from range_e3.model.mace_import.exports import Arrays, read_export, run_exporter

# Against mace-torch's own results on the exported probes. A float32 model has its constants rounded.
TOLERANCE = {"float64": 1e-6, "float32": 2e-5}
ENERGY_ALLOWANCE = 1e-6  # of the total energy, whose rounding error may be large beside the forces


class Imported(NamedTuple):
    """What `import_mace` returns."""

    model: ForceField
    force_error: float  # |F - F_mace| / |F_mace| on the worse of the exported probes


def import_mace(
    path: str | Path, dtype: str | None = None, mace_python: str | Path | None = None, head: str | None = None
) -> Imported:
    """A mace-torch model. It is refused unless it gives mace-torch's own energy and forces on the probes.

    Args:
        path: An export, or with `mace_python` a .model file.
        dtype: "float32" or "float64"; by default the one that the model had.
        mace_python: The Python of an environment with mace-torch. It opens the .model file, which runs the code in
            that file's pickle, so give only files that you trust.
        head: The name of one, if the model has several.
    """
    arrays, facts = read_export(path) if mace_python is None else run_exporter(path, mace_python, head)
    if head is not None and head != facts.get("head"):
        raise InputError(f"{path} is not an export of the head {head}. A head is chosen when the model is exported.")
    try:
        model = converted(arrays, facts)
    except (LookupError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} does not have the standard MACE architecture ({error!r:.200}).") from None

    probes = [under(arrays, "probe")]
    if facts["format_version"] > 1:
        probes.append(under(arrays, "close_probe"))
    errors = np.array([_errors(model, probe) for probe in probes])  # [probes, 2]
    if not errors.max() < TOLERANCE[facts["dtype"]]:
        raise InputError(
            f"The import of {path} differs from mace-torch by {errors.max():.1g} of its forces, so that model has a "
            "part that range-e3 lacks, such as another activation function."
        )
    result = assemble(model.config, model.calibration, dtype or facts["dtype"])
    result.load_state_dict(model.state_dict())
    return Imported(result, force_error=float(errors[:, 0].max()))


def _errors(model: ForceField, probe: Arrays) -> tuple[float, float]:
    """Of the forces and of the energy, each relative to the norm of mace-torch's forces."""
    prediction = model(collate([Structure(numbers=probe["numbers"], positions=probe["positions"])]))
    energy = prediction.energy.item()
    force_norm = np.linalg.norm(probe["forces"])
    force_error = np.linalg.norm(prediction.forces.numpy() - probe["forces"]) / force_norm
    energy_error = abs(energy - probe["energy"]) / (force_norm + ENERGY_ALLOWANCE * abs(energy))
    return float(force_error), float(energy_error)
