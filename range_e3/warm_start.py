"""Give a trained local model masters, without changing what it predicts."""

from dataclasses import asdict, fields
from typing import Any

from data_lmdb import InputError
from range_e3.build import assemble
from range_e3.config import BackboneConfig, ModelConfig
from range_e3.force_field import ForceField


def attach_masters(local: ForceField, seed: int = 0, fused: bool = True, **options: Any) -> ForceField:
    """A new model with a copy of the backbone. `options` are the long-range fields of `ModelConfig`."""
    if local.config.long_range != "none":
        raise InputError("This model has a long-range block already. Masters can be attached to a local model only.")
    backbone = inherited_options(local)
    _refuse_conflicts(backbone, options)
    config = ModelConfig(**options | backbone)
    model = assemble(config, local.calibration, str(local.dtype).removeprefix("torch."), seed, fused)
    model.backbone.load_state_dict(local.backbone.state_dict())
    model.long_range.become_identity()
    return model.to(local.device)


def inherited_options(trained: ForceField) -> dict[str, Any]:
    """What a warm start cannot change: the backbone's options, and those of a block if there is one."""
    fixed = BackboneConfig if trained.config.long_range == "none" else ModelConfig
    return {option.name: getattr(trained.config, option.name) for option in fields(fixed)}


def continue_from(trained: ForceField, config: ModelConfig, seed: int) -> ForceField:
    """The model that a warm start begins with. Options that are None follow `trained`; the others must agree."""
    chosen = {name: value for name, value in asdict(config).items() if value is not None}
    if trained.config.long_range == "none":
        return attach_masters(trained, seed, **chosen)
    _refuse_conflicts(inherited_options(trained), chosen)
    return trained


def _refuse_conflicts(fixed: dict[str, Any], options: dict[str, Any]) -> None:
    for name in sorted(fixed.keys() & options.keys()):
        if options[name] != fixed[name]:
            raise InputError(f"{name} is {options[name]}, but the trained model has {fixed[name]}. Leave it out.")
