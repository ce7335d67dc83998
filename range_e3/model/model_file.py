"""Model files: safetensors weights, with everything else as JSON in the header."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from math import inf
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from data_lmdb import InputError
from range_e3.model.build import assemble
from range_e3.model.calibration import Calibration
from range_e3.model.config import ModelConfig
from range_e3.model.force_field import ForceField
from range_e3.runs.files import write_whole

FORMAT_VERSION = 2
VERSION_1_OPTIONS = {
    "reach": inf,
    "encode_molecules": False,
    "bounded_scores": False,
    "direct_path": False,
}
"""Version 1 had none of these options. Its masters are those that these values give."""
_HEADER_KEY = "range_e3"
_EXTRA = "extra/"  # the prefix of tensors that are not the model's


def save(model: ForceField, path: str | Path) -> None:
    save_with_extras(model, path, {}, None)


def save_with_extras(model: ForceField, path: str | Path, tensors: Mapping[str, Tensor], values: Any) -> None:
    """A model file that also carries other tensors and JSON values, which `load` passes over."""
    if model.tabulated:
        raise InputError("A frozen model has tables in place of its radial networks. Save the model that it came from.")
    header = {
        "format_version": FORMAT_VERSION,
        "dtype": str(model.dtype).removeprefix("torch."),
        "config": model.config.to_json(),
        "calibration": asdict(model.calibration),
        "extra": values,
    }
    named = model.state_dict() | {_EXTRA + name: tensor for name, tensor in tensors.items()}
    named = {name: tensor.cpu().contiguous() for name, tensor in named.items()}
    write_whole(path, safetensors.torch.save(named, {_HEADER_KEY: json.dumps(header)}))


def load(path: str | Path, dtype: str | None = None, device: str = "cpu", fused: bool = True) -> ForceField:
    """The model in a file, or the best model of a run folder, in evaluation mode. By default it keeps its dtype."""
    return load_with_extras(path, dtype, fused)[0].to(usable_device(device))


def model_path(path: str | Path) -> Path:
    return Path(path, "model.safetensors") if Path(path).is_dir() else Path(path)


def load_with_extras(
    path: str | Path, dtype: str | None = None, fused: bool = True
) -> tuple[ForceField, dict[str, Tensor], Any]:
    path = model_path(path)
    if not path.is_file():
        raise InputError(f"There is no model file at {path}. `range-e3 train --out DIR` writes DIR/model.safetensors.")
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
        weights = safetensors.torch.load(path.read_bytes())
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged or is not a range-e3 model file ({error}).") from None
    newer = "it was written by a newer range-e3. Upgrade to open it."
    if header["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format version {header['format_version']}, not {FORMAT_VERSION}: {newer}")
    if unknown := sorted(
        set(header["config"]) - set(asdict(ModelConfig()))
        | set(header["calibration"]) - {field.name for field in fields(Calibration)}
    ):
        raise InputError(f"{path} has the unknown options {', '.join(unknown)}: {newer}")
    options = header["config"] if header["format_version"] > 1 else VERSION_1_OPTIONS | header["config"]
    config, calibration = ModelConfig.from_resolved(options), Calibration(**header["calibration"])
    model = assemble(config, calibration, dtype or header["dtype"], fused=fused)
    # Copied into torch's own memory: the rounding of a matrix product can depend on its operands' alignment.
    extras = {name.removeprefix(_EXTRA): weights.pop(name).clone() for name in list(weights) if name.startswith(_EXTRA)}
    model.load_state_dict(weights)
    return model, extras, header.get("extra")


def usable_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:  # torch's word for it depends on how it was built
        raise InputError(f"The device {name!r} cannot be used ({str(error).splitlines()[0]}). Try cpu.") from None
