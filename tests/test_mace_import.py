"""The exports come from small random mace-torch 0.3.17 models, and hold that package's results. None is a released one.

references/make_mace.py makes those of the foundation models' architectures.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from tiny_runs import log_of, write_labelled

import range_e3
from range_e3.model.mace_import import exporter, import_mace

STORED = Path(__file__).with_name("stored")
REFERENCES = Path(__file__).with_name("references") / "mace"
ARCHITECTURES = ["mp-0b", "mp-0b2-large", "mp-0b3", "omat-0", "matpes", "mh-0", "mh-1", "late-envelope"]


def crystal_errors(name, model):
    """Against mace-torch, on a periodic structure that the import has not seen. Each is relative."""
    expected = {key.removeprefix("crystal/"): value for key, value in np.load(REFERENCES / f"{name}.npz").items()}
    atoms = Atoms(expected["numbers"], expected["positions"], cell=expected["cell"], pbc=True)
    atoms.calc = range_e3.Calculator(model)
    found = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces(), "stress": atoms.get_stress()}
    return [np.linalg.norm(value - expected[key]) / np.linalg.norm(expected[key]) for key, value in found.items()]


def changed_export(source, change, folder):
    arrays = dict(np.load(source))
    change(arrays, facts := json.loads(str(arrays["facts"])))
    np.savez(folder / "export.npz", **arrays | {"facts": json.dumps(facts)})
    return folder / "export.npz"


def program(folder, body):
    """It stands in for the Python of a MACE environment."""
    path = folder / "python"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_foundation_architecture_gives_mace_torchs_results_on_a_crystal(run, tmp_path, name):
    assert run("import-mace", REFERENCES / f"{name}.npz", "--out", tmp_path / "model.safetensors")[0] == 0
    assert max(crystal_errors(name, tmp_path / "model.safetensors")) < 1e-11


@pytest.mark.parametrize("name", ["mp-0b3", "mh-1"])
def test_tables_and_masters_keep_those_results(name):
    model = import_mace(REFERENCES / f"{name}.npz", "float32").model
    assert range_e3.freeze(model).tabulated
    assert max(crystal_errors(name, range_e3.attach_masters(model))) < 2e-5


@pytest.mark.parametrize("name", ["mp-0b3", "mh-1"])
def test_an_imported_model_is_trained_further_with_masters(run, tmp_path, name):
    range_e3.save(start := import_mace(REFERENCES / f"{name}.npz").model, tmp_path / "start.safetensors")
    data = write_labelled(tmp_path / "water.xyz", [molecule("H2O") for _ in range(20)])
    flags = ["--data.train", data, "--train.warm_start", tmp_path / "start.safetensors", "--train.epochs", 4]
    status, _, error = run("train", *flags, "--model.heads", 1, "--train.fused", False, "--out", tmp_path / "run")
    assert status == 0, error
    first, *_, last = log_of(tmp_path / "run")
    assert last["valid_loss"] < first["valid_loss"]
    trained = range_e3.load(tmp_path / "run")
    assert not trained.is_local and trained.config.zbl_form == "mace"
    before = start.backbone.state_dict()
    assert [name for name, weight in trained.backbone.state_dict().items() if weight.equal(before[name])] == []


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
        (lambda arrays, facts: facts.update(format_version=3), "newer range-e3"),
    ],
)
def test_an_export_that_cannot_be_reproduced_is_refused(run, tmp_path, change, message):
    export = changed_export(STORED / "mace-plain-v1.npz", change, tmp_path)
    status, _, error = run("import-mace", export, "--out", tmp_path / "out")
    assert status == 1 and message in error and not (tmp_path / "out").exists()


def test_the_probes_find_a_repulsion_that_is_off_by_a_part_in_100_000(run, tmp_path):
    def change(arrays, facts):
        facts["options"]["zbl_scale"] *= 1 + 1e-5

    export = changed_export(REFERENCES / "mp-0b.npz", change, tmp_path)
    assert "differs from mace-torch by 1e-05" in run("import-mace", export, "--out", tmp_path / "out")[2]


def test_a_model_file_is_exported_by_the_given_python(run, tmp_path):
    (tmp_path / "my.model").touch()
    python = program(tmp_path, f'echo "$@" > {tmp_path}/words; cp {REFERENCES}/mh-0.npz "$5"')
    flags = ["--mace-python", python, "--head", "second", "--out", tmp_path / "model.safetensors"]
    assert run("import-mace", tmp_path / "my.model", *flags)[0] == 0
    *_, script, model, export, head = (tmp_path / "words").read_text().split()
    assert (script, model, head) == (exporter.__file__, str(tmp_path / "my.model"), "--head=second")
    assert (tmp_path / "model.safetensors").exists() and not Path(export).exists()


@pytest.mark.parametrize(
    ("source", "body", "message"),
    [
        ("my.model", "echo noise >&2; echo 'error: this model has a Chebyshev.' >&2; exit 1", "error: this model has"),
        ("my.model", "echo 'UnpicklingError: invalid load key' >&2; exit 1", "status 1).\nUnpicklingError"),
        ("my.model", "exit 0", "did not export"),
        ("absent.model", "exit 0", "no file at"),
        (REFERENCES / "mh-0.npz", "exit 0", "exported already"),
    ],
)
def test_a_failed_export_gets_a_message(run, tmp_path, source, body, message):
    (tmp_path / "my.model").touch()
    flags = ["--mace-python", program(tmp_path, body), "--out", tmp_path / "out"]
    status, _, error = run("import-mace", tmp_path / source, *flags)
    assert status == 1 and message in error and "noise" not in error and not (tmp_path / "out").exists()


def instance_of(name, **attributes):
    return type(name, (), attributes)()


@pytest.mark.parametrize(
    ("part", "name", "value", "fault"),
    [
        ("zbl", "a_exp", 0.31, "has trained ZBL parameters"),
        ("transform", "q", 0.9, "has trained Agnesi parameters"),
        ("model", "r_max", 4.0, "has a ZBL repulsion that reaches past its cutoff"),
        ("radial", "distance_transform", instance_of("SoftTransform"), "has a SoftTransform"),
        ("model", "interactions", [SimpleNamespace(source_embedding=None)], "has nonlinear blocks with apply_cutoff"),
    ],
)
def test_a_radial_part_that_we_lack_is_named_but_rounding_is_allowed(part, name, value, fault):
    zbl = SimpleNamespace(a_exp=np.float32(0.3), a_prefactor=np.float32(0.4543))
    transform = instance_of("AgnesiTransform", a=np.float32(1.0805), q=np.float32(0.9183), p=np.float32(4.5791))
    radial = SimpleNamespace(bessel_fn=instance_of("BesselBasis"), distance_transform=transform)
    model = SimpleNamespace(
        radial_embedding=radial, pair_repulsion_fn=zbl, atomic_numbers=np.array([1, 55]), r_max=5.0, interactions=[]
    )
    assert not any(exporter.faults_of_pairs(model).values())
    setattr({"zbl": zbl, "transform": transform, "radial": radial, "model": model}[part], name, value)
    assert [text for text, present in exporter.faults_of_pairs(model).items() if present] == [fault]


def test_a_head_must_be_named_and_must_exist(run, tmp_path):
    model = SimpleNamespace(heads=["pt_head", "Default"])
    assert exporter.chosen_head(model, "Default") == 1 and exporter.chosen_head(SimpleNamespace(), None) == 0
    for name, problem in {None: "several heads", "default": "no head default"}.items():
        with pytest.raises(SystemExit, match=f"{problem}. Give --head with one of pt_head, Default"):
            exporter.chosen_head(model, name)
    _, _, error = run("import-mace", REFERENCES / "mh-0.npz", "--head", "first", "--out", tmp_path / "out")
    assert "not an export of the head first" in error


def test_a_pickle_is_not_opened_without_a_python_for_it(run, tmp_path):
    (tmp_path / "mace.model").write_bytes(b"cos\nmkdir\n(V" + bytes(tmp_path / "opened") + b"\ntR.")
    assert "--mace-python" in run("import-mace", tmp_path / "mace.model", "--out", tmp_path / "out")[2]
    assert not (tmp_path / "opened").exists()
