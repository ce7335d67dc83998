"""Whether a model knows a structure's elements, charge and spin."""

import warnings
from collections.abc import Iterable, Sequence

from data_lmdb import InputError, ReadOptions, Structure, adjust, check_neighbours
from data_lmdb.errors import located
from data_lmdb.species import symbol_of
from range_e3.model.calibration import Calibration
from range_e3.model.config import ModelConfig

NOT_GIVEN = {"charge": 0, "spin": 1}  # what a structure has if its file says nothing
TOLERANCE = 1e-3  # of a charge or a multiplicity


def check_composition(structure: Structure, source: str, config: ModelConfig, calibration: Calibration) -> None:
    """Raise an `InputError` that names the `source`, or warn where the model only has to extrapolate."""
    if calibration.reading.ignore_cell:
        structure = adjust(structure, ReadOptions(ignore_cell=True))
    numbers = structure.numbers.tolist()
    check_elements(numbers, source, calibration)
    with located(source):
        check_neighbours(structure, config.cutoff)
        if calibration.priors is not None:
            calibration.priors.match(numbers)
    is_isolated_atom = len(numbers) == 1 and not structure.pbc.any()
    if is_isolated_atom and calibration.binding_energies is not None:
        return  # its energy is given, whatever its state
    _check_state("charge", structure.charge, calibration.charge_range, config.charge_input, source)
    _check_state("spin", structure.spin, calibration.spin_range, config.spin_input, source)


def check_elements(numbers: Iterable[int], source: str, calibration: Calibration) -> None:
    """Refuse atomic `numbers` that the model was not trained on."""
    unknown = sorted(set(numbers) - set(calibration.elements))
    if unknown:
        found = ", ".join(map(symbol_of, unknown))
        known = ", ".join(map(symbol_of, calibration.elements))
        raise InputError(
            f"{source} contains {found}, but this model knows {known} only. Train on data that includes {found}."
        )


def _check_state(name: str, value: float, trained: Sequence[float] | None, is_input: bool, source: str) -> None:
    if not trained or trained[0] - TOLERANCE <= value <= trained[1] + TOLERANCE:
        return
    span = " to ".join(f"{end:g}" for end in sorted(set(trained)))
    if not is_input and value != NOT_GIVEN[name]:
        raise InputError(
            f"{source} has {name} {value:g}, but this model has no {name} input and was trained on {name} {span}. "
            f"Train on data that includes it, or set the structure's `{name}` key."
        )
    warnings.warn(f"A structure has {name} {value:g}, but this model was trained on {name} {span}.", stacklevel=1)
