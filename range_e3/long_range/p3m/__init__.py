"""Neural P3M (Wang et al., NeurIPS 2024)."""

from range_e3.long_range.p3m.block import NeuralP3M

__all__ = ["NeuralP3M"]
