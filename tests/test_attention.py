import csv
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
from ase.build import molecule

import range_e3
from data_lmdb import Structure, collate
from range_e3.analysis.attention import attention_weights, decompose
from range_e3.analysis.response import force_response
from range_e3.model.build import assemble


def two_molecules():
    water = molecule("H2O")
    water.translate([14, 1, 0])
    return molecule("CH3OH") + water


def test_weights_are_normalised_and_follow_their_atoms(build):
    model, atoms = build(masters=3, reach=20), two_molecules()
    found, turned = (attention_weights(model, Structure.from_atoms(each)) for each in (atoms, atoms[::-1]))
    assert found["aggregate"].shape == (2, 2, 3, 9) and found["broadcast"].shape == (2, 2, 4, 9)
    np.testing.assert_allclose(found["aggregate"].sum(3), 1)
    np.testing.assert_allclose(found["broadcast"].sum(2), 1)
    for step, weights in found.items():
        np.testing.assert_allclose(turned[step][..., ::-1], weights, atol=1e-12)
        assert np.ptp(weights, axis=3).min() > 1e-5


def test_masters_that_attend_alike_have_one_singular_value_and_the_self_loop_is_left_out():
    pattern = np.array([3.0, 4.0, 12.0]) / 13
    values, leading = decompose(np.array([[0.6 * pattern, 0.8 * pattern, [9, 0, 0]]]), masters=2)
    np.testing.assert_allclose(values, [[1, 0]], atol=1e-15)
    np.testing.assert_allclose(leading, [pattern])


@pytest.mark.parametrize("long_range", ["none", "range"])
def test_the_force_response_is_the_hessian(build, long_range):
    model, structure = build(long_range=long_range, reach=20), Structure.from_atoms(two_molecules())
    batch = collate([structure])
    hessian = torch.autograd.functional.hessian(lambda r: model.energy(replace(batch, positions=r)), batch.positions)
    distances, norms = force_response(model, structure, probes=100)
    np.testing.assert_allclose(
        norms, hessian.square().sum((1, 3)).sqrt()[~np.eye(9, dtype=bool)], rtol=1e-3, atol=1e-11
    )
    assert (norms[distances > 10].max() > 1e-6) == (long_range == "range")


def test_the_command_writes_every_result(build, run, tmp_path):
    template = build(range_layers=[1], size_gate=True)
    model = assemble(template.config, replace(template.calibration, atom_range=(3, 9)), "float32")
    range_e3.save(model, tmp_path / "model.safetensors")
    ase.io.write(tmp_path / "data.xyz", [molecule("H2O"), two_molecules(), molecule("O")])
    words = ["attention", tmp_path / "model.safetensors", tmp_path / "data.xyz", "--out", tmp_path / "out"]
    status, printed, _ = run(*words, "--where", "atoms != 3")
    assert status == 0 and "aggregate, layer 1" in printed and "14 to 15" in printed

    out = tmp_path / "out"
    pictures = {"aggregate", "broadcast", "singular_values", "gate", "response"}
    assert {path.stem for path in out.glob("*.png")} == pictures
    matrix = np.load(out / "weights.npz")["aggregate_1"][0, 1]
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
    frame = ase.io.read(out / "leading_vectors.xyz", 0)
    assert frame.info["index"] == 1
    np.testing.assert_allclose(frame.arrays["aggregate_layer1_head1"], np.abs(eigenvectors[:, -1]), atol=1e-7)
    row = list(csv.DictReader((out / "singular_values.csv").read_text().splitlines()))[1]
    assert (row["layer"], row["head"]) == ("1", "1") and float(row["sigma_1"]) == pytest.approx(eigenvalues[-1] ** 0.5)
    gate, p1 = np.loadtxt(out / "gate.csv", delimiter=",", skiprows=1), model.long_range.gate.p1.item()
    np.testing.assert_allclose(gate[[0, -1]], [[3, 1, p1**5], [9, 1, p1 ** (5 * np.tanh(2))]], rtol=1e-6)
    assert "not an empty folder" in run(*words)[2]


def test_separate_molecules_have_the_attention_that_each_has_alone(build, run, tmp_path):
    model, atoms = build(), two_molecules()
    together, *alone = (attention_weights(model, Structure.from_atoms(part)) for part in (atoms, atoms[:6], atoms[6:]))
    expected = np.concatenate([alone[0]["aggregate"] * 6 / 9, alone[1]["aggregate"] * 3 / 9], axis=3)
    np.testing.assert_allclose(together["aggregate"], expected, atol=1e-12)

    range_e3.save(model, tmp_path / "model.safetensors")
    ase.io.write(tmp_path / "data.xyz", atoms)
    assert run("attention", tmp_path, tmp_path / "data.xyz", "--out", tmp_path / "out")[0] == 0
    assert ase.io.read(tmp_path / "out/leading_vectors.xyz").arrays["fragment"].tolist() == [0] * 6 + [1] * 3


def test_a_model_without_masters_gets_its_response_only(build, run, tmp_path):
    range_e3.save(build(long_range="none"), tmp_path / "model.safetensors")
    ase.io.write(tmp_path / "data.xyz", two_molecules())
    assert run("attention", tmp_path, tmp_path / "data.xyz", "--out", tmp_path / "out")[0] == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"response.csv", "response.png"}
