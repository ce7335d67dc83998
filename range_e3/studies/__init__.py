"""Many runs of one recipe: variants × seeds, with a table at the end."""

from range_e3.studies.grid import Cell, Variants, grid_variants, plan
from range_e3.studies.masters import master_variants
from range_e3.studies.running import run_cells

__all__ = ["Cell", "Variants", "grid_variants", "master_variants", "plan", "run_cells"]
