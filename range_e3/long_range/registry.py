"""Long-range blocks by name."""

from backbones import Registry
from range_e3.long_range.base import LongRange, NoLongRange
from range_e3.long_range.ewald import Ewald
from range_e3.long_range.masters import Range
from range_e3.long_range.options import BlockOptions
from range_e3.long_range.p3m import NeuralP3M

BLOCKS: Registry[LongRange] = Registry(
    kind="long_range",
    entry_point_group="range_e3.long_range",
    built_in={"range": Range, "none": NoLongRange, "ewald": Ewald, "p3m": NeuralP3M},
    supplied=("backbone", "cutoff", "elements", "atomic_numbers", "mean_neighbours", "atom_range"),
    options_base=BlockOptions,
)


def register_long_range(name: str, block: type[LongRange]) -> None:
    """Make `long_range=name` build this class, in this process. An installed entry point does so in every process."""
    BLOCKS.register(name, block)
