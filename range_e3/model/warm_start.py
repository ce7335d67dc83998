"""Begin from a trained model: go on with its parts, and give it a long-range block or charges if it lacks them."""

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

REACHES = ("reach", "charge_reach")  # of the masters and of the charges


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
    config = ModelConfig(config.given | _reaches(local, config, local.calibration.domain))
    return _rebuilt(local, config, seed, fused)


def with_inherited_options(trained: ForceField, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` model options, and those that the trained weights fix. One that disagrees is refused."""
    fixed = trained.config.effective()
    given = without_none(given)
    if trained.is_local:
        del fixed["long_range"]
    if trained.long_range.reach < inf and plain(given.get("reach")) != "inf":
        fixed.pop("reach", None)  # no weight depends on a finite reach
    if trained.config.electrostatics:
        del fixed["charge_reach"]  # no weight depends on it
    else:
        del fixed["electrostatics"]  # the term can be added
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
    of_the_term = vars(config.electrostatic_options) if config.electrostatics else {}
    options = config.given if trained.is_local else trained.config.given | of_the_term
    config = ModelConfig(options | _reaches(trained, config, domain))
    may_know_solids = trained.is_local and trained.calibration.domain is None
    if may_know_solids and config.resolved().get("encoding", True) is None:
        config = ModelConfig(config.given, encoding=False)  # with it, masters refuse a molecule on a surface
    # Without a record of its earlier data, a block that couples whole structures would refuse that data.
    if trained.calibration.domain is not None or trained.is_local or trained.long_range.reach < inf:
        trained.calibration = replace(trained.calibration, domain=domain)
    return _rebuilt(trained, config.fitted(trained.calibration, structures), seed)


def _rebuilt(trained: ForceField, config: ModelConfig, seed: int, fused: bool = True) -> ForceField:
    """With the weights of each part that `trained` has. A new block starts silent, and new charges nearly so."""
    model = assemble(config, trained.calibration, trained.dtype_name, seed, fused)
    model.backbone.load_state_dict(trained.backbone.state_dict())
    if trained.is_local:
        model.long_range.become_identity()
    else:
        model.long_range.load_state_dict(trained.long_range.state_dict())
    if model.electrostatics is not None and trained.electrostatics is not None:
        model.electrostatics.load_state_dict(trained.electrostatics.state_dict())
    elif model.electrostatics is not None:
        model.electrostatics.become_faint()
    return model.to(trained.device)


def _reaches(trained: ForceField, config: ModelConfig, domain: Domain | None) -> dict[str, float]:
    """Those that `config` gives. Otherwise those of `trained`, or longer ones for the `domain`'s gaps and ions."""
    earlier = trained.calibration.domain
    earlier_gap = 0.0 if earlier is None else earlier.largest_gap
    needed = domain.reach(config.cutoff) if domain is not None and domain.largest_gap > earlier_gap else 0.0
    own = trained.config.effective()
    reaches = {name: max(own[name], needed) for name in REACHES if own.get(name) is not None}
    brings_ions = domain is not None and domain.separate_ions and not (earlier and earlier.separate_ions)
    if brings_ions and "charge_reach" in reaches:
        reaches["charge_reach"] = inf

    given = {name: getattr(config, name) for name in REACHES if name in config.given.keys() & config.resolved().keys()}
    finite = min(given.values(), default=inf)
    if finite < inf:  # it takes the place of the other too
        reaches = {name: reach if reach == inf else finite for name, reach in reaches.items()}
    return reaches | given
