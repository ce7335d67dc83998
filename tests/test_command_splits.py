"""How `range-e3 train` splits its data."""

import json

import ase.io
from ase.build import molecule
from tiny_runs import splits_of, write_labelled

import data_lmdb
import range_e3


def test_conditions_split_the_data_without_overlap(train, tmp_path):
    flags = ["--data.test_where", "index % 4 == 3", "--data.valid_where", "index < 8"]
    out = train(*flags, "--data.train_where", "kind == 'CH4'", "--model.long_range", "none")
    assert out[0] == 1 and "structure 0 (in the valid set) contains O, but this model knows H, C only" in out[2]
    out = train(*flags, "--data.train_where", "index < 32")[1]
    assert [line.split()[:2] for line in out.splitlines()[2:]] == [["train", "18"], ["valid", "6"], ["test", "10"]]


def test_splits_by_mark_by_group_and_from_saved_indices(run, train, tmp_path):
    marks = ["train", "train", "valid", "test"] * 4
    waters = [molecule("H2O", info={"split": mark, "molecule": f"m{n // 4}"}) for n, mark in enumerate(marks)]
    source = write_labelled(tmp_path / "marked.xyz", waters)
    train(source=source, out="marked")
    expected = {name: [n for n, mark in enumerate(marks) if mark == name] for name in set(marks)}
    assert splits_of(tmp_path / "marked") == expected
    assert json.loads(run("evaluate", tmp_path / "marked", source, "--json")[1])["groups"].keys() == expected.keys()
    assert (
        json.loads(run("evaluate", tmp_path / "marked", source, "--where", "split == 'test'", "--json")[1])[
            "structures"
        ]
        == 4
    )

    source.write_text(source.read_text().replace("split=", "unused="))
    train("--data.split_by", "molecule", "--data.valid_fraction", 0.25, source=source, out="grouped")
    grouped = splits_of(tmp_path / "grouped")
    assert len(grouped["valid"]) == 4 and len({index // 4 for index in grouped["valid"]}) == 1

    saved = [word for name in expected for word in (f"--data.{name}_indices", tmp_path / f"marked/{name}_indices.npy")]
    train(*saved, source=source, out="saved")
    assert splits_of(tmp_path / "saved") == expected
    assert (
        "another set has taken"
        in train(*saved, "--data.test_indices", tmp_path / "marked/valid_indices.npy", source=source)[2]
    )


def test_a_random_split_leaves_every_element_in_training(train, data, tmp_path):
    source = tmp_path / "rare.xyz"
    structures = ase.io.read(data, ":")
    structures[data_lmdb.random_split(40, 0.05, 0)[1][0]] = molecule("NH3")
    assert train(source=write_labelled(source, structures))[0] == 0
    assert 7 in range_e3.load(tmp_path / "run").calibration.elements
