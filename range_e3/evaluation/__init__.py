"""How far a model's predictions are from the labels."""

from range_e3.evaluation.errors import Errors
from range_e3.evaluation.report import error_table, evaluate, measure

__all__ = ["Errors", "error_table", "evaluate", "measure"]
