"""Run the cells that are missing, each in a process of its own."""

import fcntl
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import torch
import yaml

from range_e3.report.tables import printable
from range_e3.studies.grid import Cell

logger = logging.getLogger(__name__)


def run_cells(cells: Sequence[Cell], jobs: int) -> None:
    """Several of these may work on one study at once, as a job array does."""
    threads = max(1, torch.get_num_threads() // jobs)
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda cell: _run(cell, threads), cells))


def _run(cell: Cell, threads: int) -> None:
    if cell.finished:
        return
    title = f"{printable(cell.variant)}, seed {cell.config.seed}"
    cell.folder.parent.mkdir(parents=True, exist_ok=True)
    with cell.log.open("a", encoding="utf-8") as log:
        try:  # the training process inherits the lock, so it is held exactly as long as either of us lives
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.info("%s: running elsewhere", title)
            return
        if cell.finished:
            return
        logger.info("%s: training, with its log in %s", title, cell.log)
        cell.failure.unlink(missing_ok=True)
        config = cell.folder.with_suffix(".yaml")
        config.write_text(yaml.safe_dump(asdict(cell.config), sort_keys=False), encoding="utf-8")
        command = [sys.executable, "-m", "range_e3", "train", f"--config={config}"]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
        status = subprocess.run(command, stdout=log, stderr=log, env=environment).returncode
        if status:
            last_lines = cell.log.read_text(encoding="utf-8", errors="replace").splitlines()[-1:]
            cause = f"ended by signal {-status}" if status < 0 else "".join(last_lines)
            cell.failure.write_text(cause, encoding="utf-8")
            logger.warning("%s: failed: %s", title, cause)
