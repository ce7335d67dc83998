"""No combination of options moves a held-out structure into training."""

import shutil

import numpy as np
import pytest

from data_lmdb import InputError, Structure, prepare, write_shards
from range_e3.training import DataConfig
from range_e3.training.data.splits import load_splits

MARKS = [None, "train", "val", "Test", "train", "validation", "test", None]


def write(folder, marks):
    metadata = [{"group": n // 2} | ({} if mark is None else {"split": mark}) for n, mark in enumerate(marks)]
    write_shards([Structure(numbers=[1, 1], positions=np.eye(2, 3), energy=1.0, metadata=m) for m in metadata], folder)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("marked", MARKS)
    write("plain", [None] * 8)
    shutil.copytree("marked", "copy")
    np.save("published.npy", [2, 3, 4])


@pytest.mark.parametrize(
    ("options", "train", "valid", "test"),
    [
        ({}, [0, 1, 4, 7], [2, 5], [3, 6]),
        ({"test": "plain", "train_where": "index < 7"}, [0, 1, 4], [2, 5], list(range(8))),
        ({"test_where": "index < 4", "train_where": "index > 0"}, [1, 4, 7], [2, 5], [3]),
        ({"valid_where": "index > 2"}, [0, 1, 4, 7], [5], [3, 6]),
        ({"test": "marked", "valid": "./marked"}, [0, 1, 4, 7], [2, 5], [3, 6]),
        ({"test": "copy"}, [0, 1, 4, 7], [2, 5], [3, 6]),
        ({"train_where": "split != 'test'", "valid": "plain"}, [0, 1, 2, 4, 5, 7], list(range(8)), [3, 6]),
        ({"train_where": "split != 'Testing'", "valid_where": "split in ['val']"}, [0, 1, 4, 7], [2, 5], [3, 6]),
        (
            {"test_where": "'test' == split and index > 0", "valid_where": "split == 'VALID'"},
            [0, 1, 4, 7],
            [2, 5],
            [3, 6],
        ),
        ({"train_indices": "published.npy"}, [2, 3, 4], [5], [6]),
        (
            {"train": "plain", "test": "plain", "test_where": "index < 5", "valid_where": "index == 7"},
            [5, 6],
            [7],
            [0, 1, 2, 3, 4],
        ),
    ],
    ids=str,
)
def test_marks_and_options_combine(options, train, valid, test):
    splits = load_splits(DataConfig(**{"train": "marked"} | options))
    assert [subset.indices.tolist() for _, subset in splits.sets()] == [train, valid, test]


def test_a_split_by_group_replaces_the_marked_validation_set():
    splits = load_splits(DataConfig(train="marked", split_by="group", valid_fraction=0.25))
    assert not set(splits.train.indices // 2) & set(splits.valid.indices // 2)
    assert sorted([*splits.train.indices, *splits.valid.indices]) == [0, 1, 2, 4, 5, 7]


def test_an_unknown_mark_is_refused_unless_the_key_means_something_else():
    write("typed", ["train", "tset", "test"])
    with pytest.raises(InputError, match="structure 1 has split=tset"):
        load_splits(DataConfig(train="typed"))
    write("folds", [1, 2, 3])
    assert len(load_splits(DataConfig(train="folds")).train) == 2


def test_a_mistyped_set_in_a_condition_is_refused():
    with pytest.raises(InputError, match="'tset' names no set"):
        load_splits(DataConfig(train="marked", train_where="split != 'tset'"))


@pytest.mark.parametrize("options", [{}, {"train_where": "split != 'test'"}, {"train_where": "set != 'Test'"}], ids=str)
@pytest.mark.parametrize("source", ["input.data", "runner"])
def test_runner_marks_keep_the_test_set_out_of_training(tmp_path, source, options):
    block = "begin set={}\natom 0 0 0 H 0 0 0 0 0\natom 0 0 1 H 0 0 0 0 0\nenergy -1\nend\n".format
    (tmp_path / "input.data").write_text("".join(map(block, ["test", "train"] * 5)))
    prepare("input.data", "runner")
    splits = load_splits(DataConfig(train=source, **options))
    assert splits.test.indices.tolist() == [0, 2, 4, 6, 8]
    assert sorted([*splits.train.indices, *splits.valid.indices]) == [1, 3, 5, 7, 9]
