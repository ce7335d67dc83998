"""Many runs of one recipe: variants × seeds, with a table at the end."""

from range_e3.studies.command import run_study, study_parser
from range_e3.studies.grid import Cell, grid_variants, plan
from range_e3.studies.masters import master_variants

__all__ = ["Cell", "grid_variants", "master_variants", "plan", "run_study", "study_parser"]
