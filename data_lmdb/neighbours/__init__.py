"""Pairs within a cutoff, and the fragments that they join."""
