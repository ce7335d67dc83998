import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this when it is first imported, which e3nn causes
    os.environ["TRITON_INTERPRET"] = "1"

from small_models import small  # noqa: E402
from tiny_runs import data, recipe, train, trained  # noqa: E402, F401 (fixtures)

import range_e3  # noqa: E402
from backbones.kernels.backends.triton import runtime  # noqa: E402
from range_e3.cli import main  # noqa: E402
from range_e3.testing import perturb  # noqa: E402

ROOT = Path(__file__).resolve().parents[1]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def triton_stays_on():
    """After a failure the kernels give way to plain torch, whose results would pass."""
    failures = runtime.failures  # a test that causes one puts a list of its own in its place
    yield
    found = failures.copy()
    failures.clear()
    assert found == []


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("the reference data in ../shared is absent")
    return folder


@pytest.fixture(scope="session")
def build():
    """A small float64 model whose weights are perturbed, so that no block is idle."""

    def build(elements=(1, 6, 8), dtype="float64", **options):
        model = range_e3.build_model(elements, dtype=dtype, **small(**options))
        perturb(model)
        return model

    return build


@pytest.fixture
def run(capsys):
    """Run the command line in this process; returns exit status, standard output and standard error."""

    def run(*words):
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status or 0, *capsys.readouterr()

    return run


@pytest.fixture
def script(monkeypatch, capsys):
    def script(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        try:
            status = runpy.run_path(str(ROOT / "scripts" / name))["main"]()
        except SystemExit as stop:
            status = stop.code
        return status or 0, *capsys.readouterr()

    return script
