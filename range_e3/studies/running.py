"""Run the cells that are missing, each in a process of its own."""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import yaml

from data_lmdb import InputError
from range_e3.options import plain
from range_e3.runs.files import write_whole
from range_e3.runs.folder import InUse, locked
from range_e3.studies.grid import Cell
from range_e3.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def run_cells(cells: Sequence[Cell], jobs: int) -> None:
    """Train `jobs` of the `cells` at a time. Several processes may work on one study at once, as a job array does."""
    if jobs < 1:
        raise InputError(f"jobs is {jobs}, but must be at least 1.")
    threads = max(1, torch.get_num_threads() // jobs)
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda cell: _run_unless_taken(cell, threads), cells))


def _run_unless_taken(cell: Cell, threads: int) -> None:
    if cell.state == "finished":
        return
    cell.folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with locked(cell.folder.with_suffix(".lock")):
            if RunFolder(cell.folder).is_in_use():  # a training that has outlived its study
                raise InUse
            if cell.state != "finished":  # by whoever held the lock before
                _run(cell, threads)
    except InUse:
        logger.info("%s: running elsewhere", cell.title)


def _run(cell: Cell, threads: int) -> None:
    logger.info("%s: training, with its log in %s", cell.title, cell.log)
    cell.failure.unlink(missing_ok=True)
    config_file = cell.folder.with_suffix(".yaml")
    write_whole(config_file, yaml.safe_dump(plain(cell.config.to_options()), sort_keys=False).encode())
    command = [sys.executable, "-m", "range_e3", "train", f"--config={config_file}"]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    with cell.log.open("a", encoding="utf-8") as log:
        status = subprocess.run(command, stdout=log, stderr=log, env=environment).returncode
    if status:
        last_lines = cell.log.read_text(encoding="utf-8", errors="replace").splitlines()[-1:]
        cause = f"ended by signal {-status}" if status < 0 else "".join(last_lines)
        cell.failure.write_text(cause, encoding="utf-8")
        logger.warning("%s: failed: %s", cell.title, cause)
