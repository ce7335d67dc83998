"""Molecular dynamics of independent replicas, in eV, Å, fs and Da."""

from range_e3.md.config import MdConfig, Observables
from range_e3.md.run import run_md
from range_e3.md.watchdog import BlownUp

__all__ = ["BlownUp", "MdConfig", "Observables", "run_md"]
