"""`range-e3 evaluate`."""

import json

import ase.io
import numpy as np
import pytest
from ase.build import molecule
from tiny_runs import write_labelled

import range_e3


def test_evaluate_agrees_with_the_calculator_and_its_own_predictions(run, trained, data, tmp_path):
    status, out, _ = run("evaluate", trained, data, "--json", "--group-by", "kind", "--out", tmp_path / "report")
    metrics, frames = json.loads(out), ase.io.read(tmp_path / "report/predictions.xyz", ":")
    calculator = range_e3.Calculator(trained / "model.safetensors")
    energy = np.array([calculator.get_potential_energy(atoms) - atoms.get_potential_energy() for atoms in frames])
    forces = [calculator.get_forces(atoms) - atoms.get_forces() for atoms in frames]
    assert status == 0 and metrics["structures"] == 40 and (tmp_path / "report/parity.png").stat().st_size
    assert metrics["energy_mae"] == pytest.approx(np.abs(energy).mean(), rel=1e-3)
    assert metrics["energy_rmse_per_atom"] == pytest.approx(np.sqrt(np.mean((energy / ([3, 5] * 20)) ** 2)), rel=1e-3)
    assert metrics["forces_rmse"] == pytest.approx(np.sqrt(np.mean(np.concatenate(forces) ** 2)), rel=1e-3)
    assert metrics["groups"]["CH4"]["forces_mae"] == pytest.approx(np.abs(forces[1::2]).mean(), rel=1e-3)
    assert frames[7].info["predicted_energy"] - frames[7].get_potential_energy() == pytest.approx(energy[7], abs=1e-4)
    np.testing.assert_allclose(frames[7].arrays["predicted_forces"] - frames[7].get_forces(), forces[7], atol=1e-4)

    table = run("evaluate", trained, data, "--group_by", "kind")[1].splitlines()
    assert "meV/Å" in table[1] and [line.split()[0] for line in table[2:]] == ["CH4", "H2O", "all"]
    assert table[-1].endswith(f"{1000 * metrics['forces_rmse']:.2f}")
    assert run("evaluate", trained, tmp_path / "report/predictions.xyz")[0] == 0


def test_predictions_are_never_mistaken_for_labels(run, trained, data, tmp_path):
    run("evaluate", trained, data, "--forces-key", "none", "--out", tmp_path / "report")
    metrics = json.loads(run("evaluate", trained, tmp_path / "report/predictions.xyz", "--json")[1])
    assert metrics["with_energy"] == 40 and metrics["forces_rmse"] is None


def test_units_apply_to_files_beside_shards_and_are_never_forgotten(run, train, data, tmp_path):
    run("prepare", data, "--energy-unit", "kcal/mol", "--out", tmp_path / "shards")
    table = train("--data.valid", data, "--energy-unit", "kcal/mol", source=tmp_path / "shards")[1].splitlines()
    assert table[2].split()[1:] == table[3].split()[1:]
    assert "read in kcal/mol" in run("evaluate", tmp_path / "run", data)[2]
    assert run("evaluate", tmp_path / "run", data, "--energy-unit", "kcal/mol")[1].split()[-7:] == table[3].split()[1:]
    assert "cannot apply" in train("--energy-unit", "kcal/mol", source=tmp_path / "shards", out="other")[2]


def test_evaluate_reads_as_training_did(run, train, tmp_path):
    boxed = [molecule("H2O", cell=[2.9] * 3, pbc=True, info={"monomers": -700.0 - n}) for n in range(12)]
    source = write_labelled(tmp_path / "boxed.xyz", boxed, lambda atoms: atoms.info["monomers"])
    train("--data.ignore_cell", "true", "--data.relative_to", "[monomers]", source=source)

    def evaluate(*flags):
        return json.loads(run("evaluate", tmp_path / "run", source, "--json", *flags)[1])

    assert evaluate() == evaluate("--ignore-cell", "--relative-to", "[monomers]") != evaluate("--ignore-cell", "false")
    assert evaluate()["energy_rmse"] < 5 and evaluate("--relative-to", "[]")["energy_rmse"] > 690


def test_evaluate_names_an_unknown_element_or_key_and_writes_nothing(run, trained, data, tmp_path):
    other = write_labelled(tmp_path / "other.xyz", [molecule("H2O"), molecule("NH3")])
    assert "other.xyz, structure 1 contains N" in run("evaluate", trained, other, "--out", tmp_path / "report")[2]
    assert "Choose one of atoms, charge, kind, spin" in run("evaluate", trained, data, "--group-by", "sort")[2]
    assert not (tmp_path / "report").exists()
