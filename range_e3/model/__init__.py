"""The force field: its options, what was fitted, and its file."""
