"""`range-e3 demo`: a local model and RANGE on NaCl rods, with GFN2-xTB labels from scripts/make_nacl_rods.py."""

from range_e3.demo.rods import run_demo

__all__ = ["run_demo"]
