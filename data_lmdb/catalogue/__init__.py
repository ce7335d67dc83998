"""Public data sets by name, and their downloads."""
