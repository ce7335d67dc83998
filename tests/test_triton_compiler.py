"""Triton's compiler on the kernels of the reference MACE, for an H100. This needs no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.triton

ROOT = Path(__file__).parents[1]


def test_the_largest_kernels_compile_for_sm_90_without_spills():
    """The interpreter is chosen when Triton is imported, so the compiler needs a process of its own."""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    command = [sys.executable, ROOT / "scripts" / "benchmark_kernels.py", "--longest", "4"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    tasks, kernels = (
        [re.split(r"\s\s+", row) for row in table.splitlines()[1:]] for table in done.stdout.split("\n\n")
    )
    assert [spilled for *_, spilled in kernels] == ["0"] * 4
    assert [task for task, *_ in tasks] == ["inference", "training"]
    for *_, atomic, one_for_each_term in tasks:
        assert 0 < 5 * int(atomic.replace(",", "")) <= int(one_for_each_term.replace(",", ""))
