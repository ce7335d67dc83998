"""Backbones by name. Configs and model files hold the name, and never a path to import."""

import inspect
from importlib.metadata import entry_points
from typing import Any

from backbones.base import Backbone
from backbones.mace import Mace
from backbones.nequip import Nequip
from backbones.painn import Painn
from backbones.schnet import Schnet
from backbones.so3krates import So3krates

ENTRY_POINTS = "range_e3.backbones"
_BUILT_IN = {"mace": Mace, "nequip": Nequip, "painn": Painn, "schnet": Schnet, "so3krates": So3krates}
_classes: dict[str, type[Backbone]] = dict(_BUILT_IN)  # type: ignore[arg-type]


def register_backbone(name: str, backbone: type[Backbone]) -> None:
    """Make `backbone=name` work in this process. An installed entry point does so in every process."""
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in backbone, and model files rely on that. Choose another name.")
    layers = inspect.signature(backbone).parameters.get("layers")
    if layers is None or not isinstance(layers.default, int):
        raise ValueError(f"{backbone.__name__} must take the keyword `layers`, with a default.")
    _classes[name] = backbone


def backbone_class(name: str) -> type[Backbone]:
    if name not in _classes:
        installed = entry_points(group=ENTRY_POINTS)
        if name not in installed.names:
            raise LookupError(
                f"backbone is {name!r}, but must be one of {', '.join([*_classes, *sorted(installed.names)])}. "
                "For one of your own, install its package or call register_backbone first."
            )
        register_backbone(name, installed[name].load())
    return _classes[name]


def backbone_options(name: str) -> dict[str, Any]:
    """The keywords of its constructor, with their defaults or None."""
    parameters = inspect.signature(backbone_class(name)).parameters.values()
    return {option.name: None if option.default is option.empty else option.default for option in parameters}
