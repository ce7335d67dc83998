"""Coarse-grained data, priors, training and MD."""

from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
import yaml

import range_e3
from data_lmdb import InputError, Structure, collate, open_data
from range_e3.model.build import assemble
from range_e3.physics.priors import PriorFit
from range_e3.training.data.survey import Survey, calibrate

THERMAL = 0.025852  # eV at 300 K
ENTRIES = {
    "coordinates": "r.npy",
    "forces": "f.npy",
    "energy_unit": "kJ/mol",
    "length_unit": "nm",
    "temperature": 300,
    "types": [0, 7, 7, 0],
    "masses": [50, 72, 72, 50],
    "bonds": [[1, 0], [1, 2], [2, 3]],
}


@pytest.fixture
def beads(tmp_path):
    """Chains with bonds of 3.8 ± 0.1 Å at the ends and 3 ± 0.2 Å between, and cos θ = -0.3 ± 0.1."""
    random, frames = np.random.default_rng(0), 1500
    directions = [np.tile([0.0, 0, 1], (frames, 1))]
    for _ in range(2):
        cosine, across = random.normal(0.3, 0.1, (frames, 1)), np.cross(directions[-1], random.normal(size=(frames, 3)))
        directions.append(
            cosine * directions[-1] + (1 - cosine**2) ** 0.5 * across / np.linalg.norm(across, axis=1)[:, None]
        )
    lengths = random.normal([0.38, 0.3, 0.38], [0.01, 0.02, 0.01], (frames, 3))
    steps = np.stack(directions, axis=1) * lengths[:, :, None]
    np.save(tmp_path / "r.npy", np.pad(steps.cumsum(1), ((0, 0), (1, 0), (0, 0))))
    np.save(tmp_path / "f.npy", random.normal(scale=100, size=(frames, 4, 3)).astype(np.float32))

    def write(**changes):
        entries = {key: value for key, value in (ENTRIES | changes).items() if value is not None}
        (tmp_path / "beads.yaml").write_text(yaml.safe_dump(entries))
        return tmp_path / "beads.yaml"

    return write


def priors_alone(data):
    calibration = replace(calibrate(Survey(data, 9.0)), energy_scale=0.0)
    return assemble(
        range_e3.ModelConfig(backbone="schnet", channels=4, cutoff=9.0, long_range="none"), calibration, "float64"
    )


def test_two_shares_of_the_beads_give_the_priors_of_all_unless_they_disagree(beads):
    def noted(data, indices):
        fit = PriorFit()
        for index in indices:
            fit.add(index, data[index])
        return fit

    data, heavier = open_data(beads())[:40], open_data(beads(masses=[9, 9, 9, 9]))
    merged = noted(data, range(15))
    merged.merge(noted(data, range(15, 40)))
    assert merged == noted(data, range(40))
    with pytest.raises(InputError, match="Structure 40 of the training set: .* other bonds, masses"):
        merged.merge(noted(heavier, [40]))
    with pytest.raises(InputError, match="mixes beads and elements"):
        merged.merge(noted([Structure(numbers=[1], positions=[[0, 0, 0]])], [0]))


def test_arrays_are_converted_and_survive_shards_and_xyz(beads, run, tmp_path):
    first = open_data(beads())[0]
    assert first.numbers.tolist() == [1000, 1007, 1007, 1000] and first.energy is None
    np.testing.assert_allclose(first.positions, 10 * np.load(tmp_path / "r.npy")[0])
    np.testing.assert_allclose(first.forces, np.load(tmp_path / "f.npy")[0] / 964.8533, rtol=1e-6)
    assert "bead0, bead7" in run("prepare", beads(), "--out", tmp_path / "shards")[1]
    ase.io.write(tmp_path / "copy.xyz", first.to_atoms())
    for path in ("shards", "copy.xyz"):
        again = open_data(tmp_path / path)[0]
        assert again.numbers.tolist() == first.numbers.tolist() and again.metadata == first.metadata


def test_the_real_sample_has_peptide_bonds_and_forces_in_ev(shared, beads):
    arrays = {key: str(shared / "data" / "cg-ala2" / f"ala2_{key}.npy") for key in ("coordinates", "forces")}
    data = open_data(
        beads(**arrays, energy_unit="kcal/mol", length_unit="Angstrom", types=[1, 2, 3, 4, 5], masses=[12] * 5)
    )
    assert len(data) == 10_000 and data[0].to_atoms().get_distance(0, 1) == pytest.approx(1.363, abs=1e-3)
    assert data[0].forces[0, 1] == pytest.approx(14.521232 * 0.0433641, rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"energy_unit": None}, "lacks energy_unit"),
        ({"bond": []}, "unknown key bond"),
        ({"types": ["CA", "CB", "CB", "CA"]}, "whole numbers"),
        ({"types": [1, 2, 3], "masses": [1, 1, 1], "bonds": []}, r"\(frames, 3, 3\)"),
        ({"types": [1, [2, 3], 4, 5]}, "whole numbers"),
        ({"masses": [50, 72]}, "each of the 4 beads"),
        ({"bonds": [[1, 2], [3, 4]]}, "counted from 0 to 3"),
        ({"bonds": [0, 1]}, "pairs of bead indices"),
        ({"temperature": -1}, "positive number of kelvin"),
        ({"forces": "missing.npy"}, "cannot be read"),
        ({"cell": [1, 2]}, "three lengths"),
    ],
    ids=str,
)
def test_a_faulty_bead_file_is_explained(beads, changes, message):
    with pytest.raises(InputError, match=f"beads.yaml.*{message}"):
        open_data(beads(**changes))


def test_priors_recover_the_distribution_and_give_their_formula(beads):
    data = open_data(beads())
    model = priors_alone(data)
    priors = model.calibration.priors
    (molecule,) = priors.molecules
    end, middle = [3.8, THERMAL / (2 * 0.1**2)], [3.0, THERMAL / (2 * 0.2**2)]
    np.testing.assert_allclose(molecule.bonds, [[0, 1, *end], [1, 2, *middle], [2, 3, *end]], rtol=0.08)
    np.testing.assert_allclose(molecule.angles, [[0, 1, 2, -0.3, end[1]], [1, 2, 3, -0.3, end[1]]], rtol=0.08)
    assert molecule.bonds[0][2:] == molecule.bonds[2][2:]
    spans = np.array([np.linalg.norm(structure.positions[3] - structure.positions[0]) for structure in data])
    assert 0 < (spans < priors.diameters[0][0]).sum() <= 3

    atoms, u = data[int(spans.argmin())].to_atoms(), spans.min() / 9
    expected = sum(k * (atoms.get_distance(i, j) - r0) ** 2 for i, j, r0, k in molecule.bonds)
    expected += sum(k * (np.cos(np.radians(atoms.get_angle(*ijk))) - c0) ** 2 for *ijk, c0, k in molecule.angles)
    expected += THERMAL * (priors.diameters[0][0] / spans.min()) ** 6 * (1 - 28 * u**6 + 48 * u**7 - 21 * u**8)
    ((*quartet, a1, b1, a2, b2, a3, b3, a4, b4),) = molecule.dihedrals
    sines = np.sin(np.radians([atoms.get_angle(0, 1, 2), atoms.get_angle(1, 2, 3)]))
    wave = np.exp(1j * np.radians(atoms.get_dihedral(*quartet))) * np.prod(sines / (sines**2 + 0.01) ** 0.5)
    expected += (np.array([a1 - 1j * b1, a2 - 1j * b2, a3 - 1j * b3, a4 - 1j * b4]) @ wave ** np.arange(1, 5)).real
    assert range_e3.Calculator(model).get_potential_energy(atoms) == pytest.approx(expected, rel=1e-5)


def test_a_handed_dihedral_is_recovered_and_a_straight_chain_has_finite_forces(beads):
    data = open_data(beads())
    angles = np.radians([structure.to_atoms().get_dihedral(0, 1, 2, 3) for structure in data])
    kept = np.random.default_rng(1).random(len(data)) < np.exp(np.sin(angles) - 1)  # the energy is -k_B T sin φ
    model = priors_alone([structure for structure, keep in zip(data, kept, strict=True) if keep])
    series = np.array(model.calibration.priors.molecules[0].dihedrals[0][4:]) / THERMAL
    np.testing.assert_allclose(series, [0, -1, 0, 0, 0, 0, 0, 0], atol=0.2)
    straight = replace(data[0], positions=np.outer([0, 3.8, 6.8, 10.6], [0, 0, 1]))
    assert model(collate([straight])).forces.abs().max() < 0.1


def test_copies_of_a_molecule_may_be_wrapped_and_other_sequences_are_refused(beads):
    data = open_data(beads())
    model, one = priors_alone(data), data[0]
    positions = np.concatenate([one.positions - 1, one.positions + 20]) % 40
    two = replace(
        one, numbers=np.tile(one.numbers, 2), positions=positions, forces=None, cell=40 * np.eye(3), pbc=[True] * 3
    )
    energy, forces, _ = model(collate([one, two]))
    torch.testing.assert_close(energy[1], 2 * energy[0])
    torch.testing.assert_close(forces[4:], forces[:4].repeat(2, 1))
    with pytest.raises(InputError, match="not a molecule of the training data"):
        model.check(replace(one, numbers=np.roll(one.numbers, 1)), "It")


def test_a_bead_model_trains_on_forces_alone_and_runs_md_with_its_masses(beads, run, tmp_path):
    flags = ["--model.backbone", "schnet", "--model.channels", 4, "--train.epochs", 1, "--train.batch_size", 500]
    assert run("train", "--data.train", beads(), "--out", tmp_path / "run", *flags)[0] == 0
    assert run("evaluate", tmp_path / "run", beads(), "--where", "index < 5", "--out", tmp_path / "errors")[0] == 0
    status, printed, _ = run("md", tmp_path / "run", beads(), "--out", tmp_path / "md", "--steps", 20, "--timestep", 5)
    assert status == 0 and "0 of 3" in printed
    last = ase.io.read(tmp_path / "md" / "final.xyz")
    assert last.get_masses().tolist() == [50, 72, 72, 50] and last.arrays["bead_type"].tolist() == [0, 7, 7, 0]
    assert run("md", tmp_path / "run", tmp_path / "md" / "final.xyz", "--out", tmp_path / "on", "--steps", 1)[0] == 0
    assert run("md", tmp_path / "run", beads(masses=[9] * 4), "--out", tmp_path / "light", "--steps", 0)[0] == 0
    assert ase.io.read(tmp_path / "light" / "final.xyz").get_masses().tolist() == [9] * 4
    assert "beads have none" in run("train", "--data.train", beads(), "--out", tmp_path / "zbl", "--model.zbl")[2]
