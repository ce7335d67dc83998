"""Give a trained local model masters, without changing what it predicts."""

from dataclasses import asdict, fields, replace
from math import inf
from typing import Any

from data_lmdb import InputError
from range_e3.long_range.domain import Domain
from range_e3.model.build import assemble
from range_e3.model.config import BackboneConfig, ModelConfig
from range_e3.model.force_field import ForceField


def attach_masters(local: ForceField, seed: int = 0, fused: bool = True, **options: Any) -> ForceField:
    """A new model with a copy of the backbone. `options` are the long-range fields of `ModelConfig`."""
    if local.config.long_range != "none":
        raise InputError("This model has a long-range block already. Masters can be attached to a local model only.")
    backbone = inherited_options(local)
    _refuse_conflicts(backbone, options)
    config = ModelConfig(**options | backbone)
    model = assemble(config, local.calibration, _dtype_name(local), seed, fused)
    model.backbone.load_state_dict(local.backbone.state_dict())
    model.long_range.become_identity()
    return model.to(local.device)


def inherited_options(trained: ForceField) -> dict[str, Any]:
    """What a warm start cannot change: the backbone's options, and those of a block if there is one.

    A finite reach is not among them, since no weight depends on it.
    """
    fixed = BackboneConfig if trained.config.long_range == "none" else ModelConfig
    resolved = trained.config.resolved()
    options = {option.name: resolved[option.name] for option in fields(fixed)}
    if trained.config.has_fragments:
        del options["reach"]
    return options


def continue_from(trained: ForceField, config: ModelConfig, seed: int, domain: Domain) -> ForceField:
    """The model that a warm start begins with. Options that are None follow `trained`; the others must agree.

    `domain` joins that of the earlier and of the new data. The reach grows if the new data has larger gaps.
    """
    chosen = {name: value for name, value in asdict(config).items() if value is not None}
    known = trained.calibration.domain
    is_local, has_fragments = trained.config.long_range == "none", trained.config.has_fragments
    if known is not None or is_local or has_fragments:  # or the block would refuse the data that it first learned
        trained.calibration = replace(trained.calibration, domain=domain)
    if is_local:
        return attach_masters(trained, seed, **chosen)
    fixed = inherited_options(trained)
    reach = trained.long_range.reach
    if chosen.get("reach") == inf:
        fixed["reach"] = reach
    _refuse_conflicts(fixed, chosen)
    if domain.largest_gap > (known.largest_gap if known else 0):
        reach = max(reach, domain.reach(trained.config.cutoff))
    reach = chosen.get("reach", reach)
    if not has_fragments or reach == trained.long_range.reach:
        return trained
    model = assemble(replace(trained.config, reach=reach), trained.calibration, _dtype_name(trained), seed)
    model.load_state_dict(trained.state_dict())
    return model


def _dtype_name(model: ForceField) -> str:
    return str(model.dtype).removeprefix("torch.")


def _refuse_conflicts(fixed: dict[str, Any], options: dict[str, Any]) -> None:
    for name in sorted(fixed.keys() & options.keys()):
        if options[name] != fixed[name]:
            raise InputError(f"{name} is {options[name]}, but the trained model has {fixed[name]}. Leave it out.")
