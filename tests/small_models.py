"""Keywords of `build_model` for models that are small enough to test by the dozen."""

SIZES = {
    "mace": {"edge_degree": 2, "radial_widths": (8,)},
    "nequip": {"edge_degree": 2, "radial_widths": (8,)},
    "so3krates": {"edge_degree": 2},
}
BACKBONES = {
    "mace": {"backbone": "mace", "zbl": True},
    "octupole_mace": {"backbone": "mace", "edge_degree": 3},
    "deep_mace": {"backbone": "mace", "layers": 3, "hidden_degree": 2, "correlation": 2},
    "density_mace": {
        "interaction": "density",
        "agnesi": True,
        "first_residual": False,
        "zbl": True,
        "zbl_form": "mace",
    },
    "nonlinear_mace": {"interaction": "nonlinear", "agnesi": True, "message_channels": (3, 2), "shared_products": True},
    "nequip": {"backbone": "nequip", "layers": 3},
    "parity_nequip": {"backbone": "nequip", "layers": 5, "hidden_degree": 1, "edge_degree": 1, "parity": True},
    "painn": {"backbone": "painn", "layers": 3, "radial_functions": 6, "channels": 8},  # 4 can saturate its readout
    "schnet": {"backbone": "schnet", "radial_functions": 6},
    "so3krates": {"backbone": "so3krates", "backbone_heads": 2, "radial_functions": 6},
}


def small(**options):
    """These options, and small values for the sizes that they leave open and that such a model has."""
    sizes = {"cutoff": 3.0, "channels": 4, "layers": 2} | SIZES.get(options.get("backbone", "mace"), {})
    if options.get("long_range", "range") == "range":
        sizes |= {"masters": 2, "heads": 2, "master_channels": 8}
    if options.get("master_degree"):
        sizes |= {"tensor_channels": 4}
    return sizes | options
