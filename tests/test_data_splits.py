import numpy as np
import pytest

from data_lmdb import InputError, Structure, Subset, load_indices, marked_sets, random_split, select, split_by


def chain(atoms, charge=0, **metadata):
    return Structure(numbers=[1] * atoms, positions=np.eye(atoms, 3), charge=charge, metadata=metadata)


DATA = [
    chain(2, label="CC", distance=9.5, distance_initial=5, relaxed=True),
    chain(3, label="CC", distance=6.0, distance_initial=5, relaxed=False),
    chain(2, charge=-1, label="CP", distance=12.0, distance_initial=5),
    chain(1),
]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("index % 3 < 1", [0, 3]),
        ("label == 'CC' and distance - distance_initial > 4", [0]),
        ("label != 'CC'", [2, 3]),
        ("label in ['CP', 'PP'] or atoms == 1", [2, 3]),
        ("label not in ('CC', 'CP')", [3]),
        (" 1 < atoms <= 2 and not charge == -1", [0]),
        ("abs(charge) * 3 // 2 + spin / 2 >= 1.5", [2]),
        ("label == 'CC' and relaxed", [0]),
        ("atoms > 3", []),
        ("relaxed == relaxed", [0, 1]),
        ("atoms in {1, 1 - charge}", [2, 3]),
    ],
)
def test_conditions_select(condition, expected):
    indices = select(DATA, condition)
    assert indices.tolist() == expected and indices.dtype == np.int64


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("distanse > 4", "no structure has distanse.*distance"),
        ("label == CC", "no structure has CC.*quotes"),
        ("label = 'CC'", "not a valid expression"),
        ("", "not a valid expression"),
        ("distance > 4", "structure 3, `distance` is absent"),
        ("label > 4", "`label` is 'CC', where a number"),
        ("index % 2", "true or false"),
        ("1 / index > 0", "structure 0.*zero"),
        ("label.lower() == 'cc'", "not allowed"),
        ("len(label) == 2", "not allowed"),
        ("label in 'CC'", "not allowed"),
        ("label == 'CC' or 'CP'", "`'CP'` is text, where true or false"),
        ("not (atoms == 1 or 2)", "`2` is a number, where true or false"),
        ("label and atoms > 1", "`label` is 'CC', where true or false"),
        ("0 < distance == 9.5", "structure 3, `distance` is absent"),
        ("9 ** 9 ** 9 > 1", "not allowed"),
        ("'%999999999999d' % 1 == label", "is text, where a number"),
        ("__import__('os').getpid() > 0", "not allowed"),
        ("atoms in [n for n in [1]]", "not allowed"),
        ("atoms == 1; atoms == 2", "not a valid expression"),
        pytest.param("-" * 1900 + "1 > 0", "not a valid expression", id="deep"),
        pytest.param("atoms > 1" + " " * 2000, "2,000 characters", id="long"),
    ],
)
def test_bad_conditions_are_refused_with_their_cause(condition, cause):
    with pytest.raises(InputError, match=cause):
        select(DATA, condition)


def test_a_split_is_fixed_by_its_seed():
    rest, chosen = random_split(10, 0.3, seed=0)
    assert (rest.tolist(), chosen.tolist()) == ([0, 1, 3, 5, 6, 7, 9], [2, 4, 8])
    assert random_split(10, 0.3, seed=1)[1].tolist() != [2, 4, 8]


@pytest.mark.parametrize(("fraction", "sizes"), [(0, [3, 0]), (0.01, [2, 1]), (0.99, [1, 2])])
def test_neither_side_of_a_split_is_empty_by_rounding(fraction, sizes):
    assert [len(side) for side in random_split(3, fraction, seed=0)] == sizes


@pytest.mark.parametrize(("count", "fraction"), [(10, 10), (10, -0.1), (1, 0.5)])
def test_impossible_splits_are_refused(count, fraction):
    with pytest.raises(InputError):
        random_split(count, fraction, seed=0)


def test_a_subset_is_a_sequence():
    subset = Subset(DATA, np.array([3, 0, 2]))
    assert list(subset) == [DATA[3], DATA[0], DATA[2]]
    assert subset[-1] is DATA[2] and list(subset[1:]) == [DATA[0], DATA[2]]
    assert len(Subset(DATA, [])) == 0
    with pytest.raises(IndexError):
        Subset(DATA, [4])
    with pytest.raises(TypeError, match="integers"):
        Subset(DATA, [True, False, True, False])


def test_a_molecule_stays_on_one_side_whatever_the_order():
    data = [chain(1, molecule=f"m{index % 10}") for index in range(35)]
    for order in (data, data[::-1]):
        rest, chosen = split_by(order, "molecule", 0.3, seed=0)
        assert sorted([*rest, *chosen]) == list(range(35)) and len(chosen) == 11
        assert {order[index].metadata["molecule"] for index in chosen} == {"m2", "m4", "m8"}
    with pytest.raises(InputError, match="Structure 3 has no 'label'"):
        split_by(DATA, "label", 0.5, seed=0)
    with pytest.raises(InputError, match="needs 2 values"):
        split_by(DATA[:2], "label", 0.5, seed=0)


def test_saved_indices_keep_their_order(tmp_path):
    np.save(tmp_path / "i.npy", np.array([4, 0, 2], dtype=np.uint8))
    (tmp_path / "i.txt").write_text("4, 0\n2\n")
    for name in ("i.npy", "i.txt"):
        indices = load_indices(tmp_path / name, 5)
        assert indices.tolist() == [4, 0, 2] and indices.dtype == np.int64


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1 5", "index 5.*0 to 4"),
        ("-1", "index -1"),
        ("1 2 1", "index 1 more than once"),
        ("1.5", "whole numbers"),
        ("", r"shape \(0,\)"),
        (np.array([True, False]), "bool"),
        (np.eye(2, dtype=int), "flat"),
        (np.array([1, None]), "cannot be read"),
    ],
)
def test_bad_indices_are_refused(tmp_path, content, cause):
    if isinstance(content, str):
        (path := tmp_path / "i.txt").write_text(content)
    else:
        np.save(path := tmp_path / "i.npy", content)
    with pytest.raises(InputError, match=f"{path.name}.*{cause}"):
        load_indices(path, 5)


@pytest.mark.parametrize(
    ("metadata", "train", "test"),
    [
        ([{"Split": "Train"}, {}, {"Split": "TESTING"}], [0], [2]),
        ([{"set": "test"}, {"SET": "train"}, {"subset": "test"}], [1], [0, 2]),
        ([{"set": "test", "split": "train"}, {"set": "test"}, {"split": "test", "Split": "train"}], [0], [1, 2]),
        ([{"dataset": "training"}, {"dataset": "test"}, {}], [0], [1]),
        ([{"dataset": "QM9"}, {"dataset": "test"}, {"set": 3}], [], []),
    ],
)
def test_a_key_holds_marks_if_all_its_values_name_sets(metadata, train, test):
    data = [chain(1, **entries) for entries in metadata]
    marks = marked_sets(data, "data")
    assert (marks["train"].tolist(), marks["test"].tolist()) == (train, test)
    if test:
        assert select(data, "split == 'Test'").tolist() == test


def test_a_stray_value_beside_marks_is_refused():
    with pytest.raises(InputError, match="data, structure 1 has set=tset"):
        marked_sets([chain(1, set="test"), chain(1, set="tset")], "data")
