"""Begin from a trained model: give a local one a long-range block, or go on with the block that it has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Any

from data_lmdb import InputError, Structure
from range_e3.long_range.domain import Domain
from range_e3.model.build import assemble
from range_e3.model.config import ModelConfig
from range_e3.model.force_field import ForceField
from range_e3.options import plain, without_none


def attach_masters(local: ForceField, seed: int = 0, fused: bool = True, **options: Any) -> ForceField:
    """A new model with a long-range block, which predicts what `local` does until it is trained.

    Args:
        local: A model with `long_range="none"`. Its backbone is copied.
        seed: Of the block's first weights.
        fused: Use the generated kernels, where they can run.
        options: Those of the block, such as `master_degree=2`.
    """
    if not local.is_local:
        raise InputError("This model has a long-range block already. Masters can be attached to a local model only.")
    config = ModelConfig(with_inherited_options(local, options))
    config.warn_of_unused()
    return _with_new_block(local, config, seed, fused)


def with_inherited_options(trained: ForceField, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` model options, and those that the trained weights fix. One that disagrees is refused."""
    fixed = trained.config.effective()
    given = without_none(given)
    if trained.is_local:
        del fixed["long_range"]
    if trained.long_range.reach < inf and plain(given.get("reach")) != "inf":
        fixed.pop("reach", None)  # no weight depends on a finite reach
    for name in sorted(fixed.keys() & given.keys()):
        if plain(given[name]) != plain(fixed[name]):
            raise InputError(f"{name} is {given[name]}, but the trained model has {fixed[name]}. Leave it out.")
    return given | fixed


def continue_from(
    trained: ForceField, config: ModelConfig, seed: int, structures: Sequence[Structure], domain: Domain
) -> ForceField:
    """The model that training on the new `structures` begins with.

    `config` has the inherited options. `domain` joins that of the earlier and of the new data.
    """
    reach = _new_reach(trained, config, domain)
    may_know_solids = trained.is_local and trained.calibration.domain is None
    if may_know_solids and config.resolved().get("encoding", True) is None:
        config = ModelConfig(config.given, encoding=False)  # with it, masters refuse a molecule on a surface
    # Without a record of its earlier data, a block that couples whole structures would refuse that data.
    if trained.calibration.domain is not None or trained.is_local or trained.long_range.reach < inf:
        trained.calibration = replace(trained.calibration, domain=domain)
    if trained.is_local:
        return _with_new_block(trained, config.fitted(trained.calibration, structures), seed)
    if reach is None:
        return trained
    model = assemble(ModelConfig(trained.config.given, reach=reach), trained.calibration, trained.dtype_name, seed)
    model.load_state_dict(trained.state_dict())
    return model


def _with_new_block(local: ForceField, config: ModelConfig, seed: int, fused: bool = True) -> ForceField:
    model = assemble(config, local.calibration, local.dtype_name, seed, fused)
    model.backbone.load_state_dict(local.backbone.state_dict())
    model.long_range.become_identity()
    return model.to(local.device)


def _new_reach(trained: ForceField, config: ModelConfig, domain: Domain) -> float | None:
    """The one that is given, or a longer one if the new data has larger gaps. None keeps the reach."""
    if trained.long_range.reach == inf or "reach" not in trained.config.resolved():
        return None
    if config.reach is not None:
        return config.reach
    earlier = trained.calibration.domain
    earlier_gap = 0.0 if earlier is None else earlier.largest_gap
    if domain.largest_gap <= earlier_gap:
        return None
    return max(trained.long_range.reach, domain.reach(config.cutoff))
