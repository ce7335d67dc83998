"""A model's options. Each is a keyword of `build_model` and a `--model.` flag."""

from dataclasses import asdict, dataclass, replace
from enum import IntEnum
from math import inf, prod
from typing import Any, Literal

from backbones import backbone_class, backbone_options
from data_lmdb import InputError
from data_lmdb.neighbours.fragments import USUAL_REACH

SMALLEST_MESH = (3, 3, 3)  # by default
MOST_GRID_POINTS = 4096  # of a mesh or of a grid of wave vectors
SHORTEST_REACH = 1.1  # cutoffs; fragments would otherwise part too abruptly for MD
FITTED_OPTIONS = ("charge_input", "spin_input", "reach", "encoding", "encode_molecules")  # to the training data
PAPER_BLOCK = {
    "smooth_scores": False,
    "bounded_scores": False,
    "smooth_radius": False,
    "absolute_lengths": False,
    "encoded_values": False,
    "residual": False,
    "direct_path": False,
    "size_gate": True,
}
VARIANTS = {"paper": PAPER_BLOCK, "smooth": {name: not value for name, value in PAPER_BLOCK.items()}}
# With any of these values a block looks at the structure as a whole, and so needs an infinite reach.
WHOLE_STRUCTURE = {"size_gate": True, "periodic_encoding": True, "smooth_radius": False, "bounded_scores": False}


class Implied(IntEnum):
    """A switch that the variant has set. It acts as a bool, and follows the variant if that changes."""

    OFF = False
    ON = True


def require_range(settings: object, **limits: tuple[float, float]) -> None:
    for name, (low, high) in limits.items():
        value = getattr(settings, name)
        if value is not None and not low <= value <= high:
            raise InputError(f"{name} is {value}, but must lie between {low} and {high}.")


@dataclass(frozen=True, kw_only=True)
class BackboneConfig:
    """The options that a local model has too."""

    backbone: str = "mace"
    """The local network: mace, nequip, painn, schnet, so3krates, or one that you have registered."""
    cutoff: float = 5.0
    """Reach of one layer, in Å."""
    channels: int | None = None
    """Channels of each irrep (NequIP 32, SO3krates 144, the others 128)."""
    layers: int | None = None
    """Rounds of messages (MACE 2, NequIP 4, the others 3)."""
    hidden_degree: int | None = None
    """Highest degree of an atom's features (MACE 1, NequIP 2)."""
    edge_degree: int | None = None
    """Highest degree of the spherical harmonics (MACE 3, NequIP 2, SO3krates 3)."""
    correlation: int = 3
    """MACE only: most factors in a product of the atomic basis."""
    first_residual: bool = True
    """MACE only: a residual connection in the first layer too. Without, an element's weights mix its atomic basis."""
    readout_channels: int = 16
    """MACE only: hidden channels of the last readout."""
    envelope_power: int | None = None
    """Power p of the polynomial cutoff (MACE 5, NequIP 6)."""
    parity: bool = False
    """NequIP only: carry each degree in both parities. The energy is invariant under inversion either way."""
    backbone_heads: int = 4
    """SO3krates only: heads of its attention over neighbours."""
    radial_functions: int | None = None
    """Basis functions of a pair's distance (MACE and NequIP 8, PaiNN 20, SchNet and SO3krates 32)."""
    radial_widths: tuple[int, ...] | None = None
    """Hidden layers of the radial network (MACE 64, 64, 64; NequIP 64, 64)."""
    zbl: bool = False
    """Add screened nuclear repulsion at short distances."""
    charge_input: bool | None = None
    """Give the model each structure's total charge (default: if it varies in the training data)."""
    spin_input: bool | None = None
    """Give the model each structure's spin multiplicity (default: if it varies in the training data)."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig(BackboneConfig):
    """The architecture."""

    long_range: Literal["range", "none", "ewald", "p3m"] = "range"
    """What connects atoms beyond the cutoff: masters, nothing, Ewald message passing or Neural P3M."""
    range_variant: Literal["smooth", "paper"] = "smooth"
    """The published block, or ours with continuous forces. It sets the defaults of smooth_scores to size_gate."""
    reach: float | Literal["inf"] | None = None
    """Fragments share their masters up to this gap, in Å; inf gives one set to the whole structure (default: 1.5
    cutoffs, or 3 times the largest gap in the training data)."""
    masters: int = 2
    """Master nodes in each fragment."""
    heads: int = 4
    """Attention heads; must divide master_channels."""
    master_channels: int = 64
    """Scalar channels of a master."""
    master_degree: int = 0
    """Highest rotation order that a master carries; 0 gives invariant masters."""
    tensor_channels: int = 16
    """A master's channels of each degree from 1 up; a multiple of heads."""
    solid_harmonics: bool = False
    """Add the solid harmonics of an atom's offset from the centroid to the tensors that it sends and probes with."""
    tensor_write_back: bool = True
    """Add the masters' tensors to those of the atoms, where a layer's output has any."""
    periodic_encoding: bool = False
    """Also encode an atom's place inside a periodic cell. A supercell then no longer has a multiple of the energy."""
    range_layers: tuple[int, ...] | None = None
    """Layers that a block follows, counted from 0 (default: all)."""
    encoding: bool | None = None
    """Tell the attention how far each atom is from its fragment's centroid (default: unless the training data has
    wires, slabs or bulk, which have none)."""
    encode_molecules: bool | None = None
    """Take that centroid for each covalently bonded molecule, so that its neighbours do not change it (default: if
    the training structures are single molecules)."""
    self_loop: bool = True
    """Let an atom attend to itself beside the masters."""
    smooth_scores: bool | None = None
    """SiLU in the attention scores, in place of LeakyReLU."""
    bounded_scores: bool | None = None
    """Bound the attention scores, so that no atom or master is ever left out."""
    smooth_radius: bool | None = None
    """Scale the encoding by the radius of gyration, in place of the largest distance."""
    absolute_lengths: bool | None = None
    """Add the inverse radius of gyration and its square to the encoding."""
    encoded_values: bool | None = None
    """Let the encoding enter the values as well as the scores."""
    residual: bool | None = None
    """Add to the features of atoms and masters, in place of replacing them."""
    direct_path: bool | None = None
    """Let messages also bypass the layer norms, through which training can silence a block."""
    size_gate: bool | None = None
    """Weight all masters but the first by a learned function of the number of atoms."""
    ewald_cutoff: float = 0.6
    """Ewald: the longest wave vector in a molecule, in 1/Å."""
    ewald_spacing: float = 0.2
    """Ewald: the spacing of wave vectors along directions that are not periodic, in 1/Å."""
    ewald_orders: tuple[int, ...] = (2, 2, 2)
    """Ewald: the highest multiple of each reciprocal vector of a cell."""
    ewald_residuals: int = 0
    """Ewald: residual layers after the sum."""
    mesh: tuple[int, ...] | None = None
    """P3M: points along each cell vector or principal axis (default: 3, or as many as reach every training atom)."""
    mesh_cutoff: float = 4.0
    """P3M: reach between atoms and mesh points, in Å."""

    def __post_init__(self) -> None:
        try:
            backbone_class(self.backbone)
        except LookupError as error:
            raise InputError(str(error)) from None
        choices = {"long_range": ("range", "none", "ewald", "p3m"), "range_variant": ("smooth", "paper")}
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise InputError(f"{name} is {getattr(self, name)!r}, but must be one of {', '.join(allowed)}.")
        require_range(self, cutoff=(0.5, 100), channels=(1, 4096), layers=(1, 32), radial_functions=(1, 256))
        require_range(self, hidden_degree=(0, 3), edge_degree=(0, 3), correlation=(1, 3))
        require_range(self, readout_channels=(1, 4096), envelope_power=(2, 16))
        require_range(self, masters=(1, 64), heads=(1, 64), master_channels=(2, 4096))
        require_range(self, master_degree=(0, 3), tensor_channels=(1, 4096), backbone_heads=(1, 64))
        require_range(self, ewald_spacing=(1e-3, 10), ewald_residuals=(0, 16), mesh_cutoff=(0.5, 100))
        require_range(self, ewald_cutoff=(self.ewald_spacing, 12 * self.ewald_spacing))
        for name in (
            "radial_widths",
            "range_layers",
            "ewald_orders",
            "mesh",
        ):  # lists arrive from JSON and from callers
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(getattr(self, name)))
        if not all(1 <= width <= 4096 for width in self.radial_widths or ()):
            raise InputError(f"radial_widths is {self.radial_widths}, but each must lie between 1 and 4096.")
        for name, points in (
            ("mesh", self.mesh or SMALLEST_MESH),
            ("ewald_orders", [2 * n + 1 for n in self.ewald_orders]),
        ):
            if len(points) != 3 or min(points) < 1 or not 1 < prod(points) <= MOST_GRID_POINTS:
                raise InputError(
                    f"{name} is {list(getattr(self, name))}, but must be three numbers that make a grid of 2 to "
                    f"{MOST_GRID_POINTS:,} points."
                )
        for name, value in VARIANTS[self.range_variant].items():
            if isinstance(getattr(self, name), Implied):
                object.__setattr__(self, name, Implied(value))
        self._check_reach()
        if self.master_channels % self.heads:
            raise InputError(f"{self.heads} heads do not divide {self.master_channels} master_channels; change either.")
        if self.master_degree and self.tensor_channels % self.heads:
            raise InputError(f"{self.heads} heads do not divide {self.tensor_channels} tensor_channels; change either.")
        layers = self.layers or backbone_options(self.backbone)["layers"]
        if self.range_layers is not None and not (self.range_layers and set(self.range_layers) <= set(range(layers))):
            raise InputError(f"range_layers is {list(self.range_layers)}, but must name layers from 0 to {layers - 1}.")

    def completed(self, **defaults: Any) -> "ModelConfig":
        """With the open options filled in: from `defaults`, the backbone and the variant."""
        general: dict[str, Any] = {"charge_input": False, "spin_input": False, "mesh": SMALLEST_MESH, "encoding": True}
        general |= {"reach": USUAL_REACH * self.cutoff, "encode_molecules": False}
        defaults = general | backbone_options(self.backbone) | defaults
        defaults |= {name: Implied(value) for name, value in VARIANTS[self.range_variant].items()}
        defaults["range_layers"] = tuple(range(self.layers or defaults["layers"]))
        if not self.has_fragments:
            defaults |= {"reach": None, "encoding": True, "encode_molecules": False}
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name, 0) is None})

    def resolved(self, **defaults: Any) -> dict[str, Any]:
        """Every option as a plain value. Model files store this, so that they outlive a change of defaults."""
        options = asdict(self.completed(**defaults))
        options |= {name: bool(options[name]) for name in PAPER_BLOCK}
        return options if self.has_fragments else options | {"reach": inf}

    @classmethod
    def from_resolved(cls, options: dict[str, Any]) -> "ModelConfig":
        config = cls(**options)
        implied = VARIANTS[config.range_variant]
        reopened: dict[str, Any] = {name: None for name, value in implied.items() if getattr(config, name) == value}
        if not replace(config, reach=None).has_fragments:
            reopened["reach"] = None
        return replace(config, **reopened)

    @property
    def has_fragments(self) -> bool:
        """Whether each fragment has masters of its own."""
        is_smooth = self.long_range == "range" and self.range_variant == "smooth"
        return is_smooth and self.reach != inf and not self._whole_structure_options()

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity, so an infinite reach is the text "inf"."""
        options = self.resolved()
        return options | {"reach": "inf"} if options["reach"] == inf else options

    def _whole_structure_options(self) -> list[str]:
        return [name for name, value in WHOLE_STRUCTURE.items() if getattr(self, name) == value]

    def _check_reach(self) -> None:
        if self.reach is None:
            return
        reach, shortest = float(self.reach), SHORTEST_REACH * self.cutoff
        object.__setattr__(self, "reach", reach)
        if self.long_range != "range" or self.range_variant == "paper" or reach == inf:
            return
        if not reach >= shortest:
            raise InputError(f"reach is {reach:g}, but must be at least {SHORTEST_REACH} cutoffs, {shortest:g} Å.")
        if names := self._whole_structure_options():
            raise InputError(
                f"reach is {reach:g}, but {names[0]}={bool(getattr(self, names[0]))} looks at the whole structure. "
                "Leave reach out, or train a new model without that option."
            )
