"""The stored exports come from small random mace-torch 0.3.17 models, and hold that package's results on a probe."""

import json
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms

import range_e3

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize(("name", "tolerance"), [("plain", 1e-12), ("residual", 1e-6)])
def test_an_imported_model_gives_mace_torchs_results_and_takes_masters(run, tmp_path, name, tolerance):
    export, out = STORED / f"mace-{name}-v1.npz", tmp_path / "model.safetensors"
    assert run("import-mace", export, "--out", out, "--dtype", "float64")[0] == 0
    probe, model = np.load(export), range_e3.load(out)
    atoms, forces = Atoms(probe["probe/numbers"], probe["probe/positions"]), probe["probe/forces"]
    for each in (model, range_e3.attach_masters(model, master_degree=2)):
        atoms.calc = range_e3.Calculator(each)
        assert atoms.get_potential_energy() == pytest.approx(probe["probe/energy"], rel=tolerance)
        assert np.abs(atoms.get_forces() - forces).max() < tolerance * np.abs(forces).max()
    assert "exists" in run("import-mace", export, "--out", out)[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays, facts: facts.update(envelope_power=6), "differs from mace-torch"),
        (lambda arrays, facts: arrays.pop("layer1/skip/0"), "standard MACE architecture"),
        (lambda arrays, facts: facts.update(format_version=2), "newer range-e3"),
    ],
)
def test_an_export_that_cannot_be_reproduced_is_refused(run, tmp_path, change, message):
    arrays = dict(np.load(STORED / "mace-plain-v1.npz"))
    change(arrays, facts := json.loads(str(arrays["facts"])))
    np.savez(tmp_path / "export.npz", **arrays | {"facts": json.dumps(facts)})
    status, _, error = run("import-mace", tmp_path / "export.npz", "--out", tmp_path / "out")
    assert status == 1 and message in error and not (tmp_path / "out").exists()


def test_a_pickle_is_never_opened(run, tmp_path):
    (tmp_path / "mace.model").write_bytes(b"cos\nmkdir\n(V" + bytes(tmp_path / "opened") + b"\ntR.")
    assert "export_mace.py" in run("import-mace", tmp_path / "mace.model", "--out", tmp_path / "out")[2]
    assert not (tmp_path / "opened").exists()
