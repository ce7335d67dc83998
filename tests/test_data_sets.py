"""What every data set offers: how it was read, and the methods that a user's own set may override."""

import json
import pickle
import re
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest

from data_lmdb import (
    Dataset,
    InputError,
    ReadOptions,
    Structure,
    Subset,
    fingerprint,
    load_batches,
    open_data,
    plan_batches,
    prepare,
    reading_of,
    select,
    sizes_of,
    summarize,
    write_shards,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

FOR_FILE = ReadOptions(
    energy_key="e", energy_unit="kcal/mol", label_keys={"dipole": "mu"}, label_units={"dipole": "Debye"}
)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.xyz").write_text('1\nLattice="9 0 0 0 9 0 0 0 9" e=-10 A=-3 B=-5 mu="0 0 1"\nH 0 0 0\n' * 3)
    return tmp_path / "a.xyz"


def test_options_survive_json():
    options = replace(FOR_FILE, ignore_cell=True, relative_to=("B", "A"))
    assert ReadOptions.from_json(json.loads(json.dumps(options.to_json())) | {"newer": 1}) == options
    assert ReadOptions.from_json({}) == ReadOptions(label_keys={})


def test_every_data_set_knows_how_it_was_read(file, tmp_path):
    data = open_data(file, FOR_FILE)
    prepare(file, tmp_path / "prepared", FOR_FILE)
    write_shards(Subset(data, [1]), tmp_path / "written")
    shards = [open_data(tmp_path / name) for name in ("prepared", "written")]
    for same in (data, data[1:], Subset(data, [0]), pickle.loads(pickle.dumps(data)), *shards, shards[0][::2]):
        assert reading_of(same) == FOR_FILE
    assert reading_of(list(data)) == ReadOptions()

    adjustments = {"ignore_cell": True, "relative_to": ("A", "B")}
    for source in (tmp_path / "prepared", data):
        assert reading_of(open_data(source, ReadOptions(**adjustments))[1:]) == replace(FOR_FILE, **adjustments)


def test_what_was_subtracted_is_recovered_from_the_structures(file, tmp_path):
    prepare(file, tmp_path / "shards", replace(FOR_FILE, relative_to=("A", "B")))
    path = tmp_path / "shards/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["reading"]
    path.write_text(json.dumps(manifest | {"version": 1}))
    shards = Dataset(tmp_path / "shards")
    ase.io.write(tmp_path / "again.xyz", [structure.to_atoms() for structure in shards])
    assert reading_of(shards) == ReadOptions(relative_to=("A", "B"), energy_unit="kcal/mol")
    assert reading_of(open_data(tmp_path / "again.xyz")) == ReadOptions(relative_to=("A", "B"))
    assert reading_of(Dataset(Path(__file__).parent / "stored/shards-v1")) == ReadOptions()


def test_structures_take_only_the_options_that_shards_take():
    atom = Structure(numbers=[1], positions=[[0, 0, 0]], cell=np.eye(3), pbc=[True] * 3, energy=-3, metadata={"A": -1})
    (adjusted,) = open_data((atom,), ReadOptions(ignore_cell=True, relative_to="A"))
    assert adjusted.energy == -2 and not adjusted.pbc.any()
    for source, options, cause in [
        ([atom], ReadOptions(energy_unit="Hartree"), "energy_unit cannot apply"),
        ([atom], ReadOptions(relative_to="B"), "structure 0: relative_to names B"),
        ([replace(atom, energy=None)], ReadOptions(), "No structure .* has an energy"),
        ([], ReadOptions(), "no structures"),
        (["a.xyz"], ReadOptions(), "structure 0 is a str"),
    ]:
        with pytest.raises(InputError, match=cause):
            open_data(source, options)


class Bare:
    """A length and indexing, and no IndexError."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        distance = 0.5 + 0.01 * index
        positions = [[0, 0, 0], [0, 0, distance]]
        return Structure(numbers=[1, 1], positions=positions, energy=distance**-2, metadata={"distance": distance})


def documented_set(count):
    page = (Path(__file__).parents[1] / "docs/data.md").read_text(encoding="utf-8")
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "StructureSet" in code)
    names = {}
    exec(example, names)
    return names["Dimers"](count)


@pytest.mark.parametrize("make", [Bare, documented_set])
def test_a_users_own_set_serves_everywhere(make, tmp_path):
    data = open_data(make(10))
    chosen = Subset(data, select(data, "distance > 0.545"))
    plan = plan_batches(sizes_of(chosen), range(len(chosen)), structures=None, atoms=6)
    batches = list(load_batches(chosen, plan, cutoff=1.0, workers=2))
    assert [len(batch.pairs) for batch in batches] == [3, 2]
    assert batches[1].energy.tolist() == pytest.approx([0.58**-2, 0.59**-2])
    assert fingerprint(data) == fingerprint(make(10)) != fingerprint(make(11))
    assert summarize(data) == write_shards(data, tmp_path) and reading_of(chosen) == ReadOptions()


def test_what_a_set_offers_spares_the_loading(monkeypatch):
    data = documented_set(10)
    monkeypatch.delattr(type(data), "__getitem__")
    assert sizes_of(Subset(data, [1, 2])).tolist() == [2, 2]
    assert fingerprint(Subset(data, [1])) != fingerprint(Subset(data, [2]))
