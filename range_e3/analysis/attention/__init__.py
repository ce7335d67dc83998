"""`range-e3 attention`: what the masters attend to."""

from range_e3.analysis.attention.report import analyse_attention
from range_e3.analysis.attention.weights import attention_weights, decompose, gate_curve

__all__ = ["analyse_attention", "attention_weights", "decompose", "gate_curve"]
