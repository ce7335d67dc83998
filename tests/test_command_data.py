"""`range-e3 prepare` and `inspect`."""

import json
import shutil

import data_lmdb


def test_inspect_describes_shards_files_and_models(run, trained, data):
    shards, file = (json.loads(run("inspect", path, "--json")[1]) for path in (trained.parent / "shards", data))
    assert shards == file and file["structures"] == 40 and file["atoms_range"] == [3, 5]
    assert "H, C, O" in run("inspect", data)[1] and "H, C, O" in run("inspect", trained)[1]


def test_verify_finds_a_flipped_bit(run, data, tmp_path):
    assert "twice" in run("prepare", data, data.with_name("*.xyz"), "--out", tmp_path / "shards")[2]
    assert (
        run(
            "prepare",
            data,
            shutil.copy(data, tmp_path),
            "--out",
            tmp_path / "shards",
            "--shard-mb",
            0.04,
            "--workers",
            2,
        )[0]
        == 0
    )
    shards = sorted((tmp_path / "shards").glob("*.lmdb"))
    assert len(shards) > 1 and run("inspect", tmp_path / "shards", "--verify")[0] == 0
    content = bytearray(shards[-1].read_bytes())
    content[-1] ^= 1
    shards[-1].write_bytes(content)
    status, _, error = run("inspect", tmp_path / "shards", "--verify")
    assert status == 1 and shards[-1].name in error


def test_prepare_gives_the_same_shards_for_files_as_users_save_them(run, shared, tmp_path):
    sources = sorted((shared / "inputs/same").iterdir())
    for source in sources:
        assert run("prepare", source, "--out", tmp_path / source.stem)[0] == 0
        last = data_lmdb.Dataset(tmp_path / source.stem)[2]
        assert (last.energy, last.forces[0].tolist()) == (-2078.401345678, [0, 0.125, 1])
    assert len({run("inspect", tmp_path / source.stem, "--json")[1] for source in sources}) == 1


def test_prepare_refuses_bad_files_with_one_line(run, shared, tmp_path):
    for source in sorted((shared / "inputs/refused").iterdir()):
        status, out, error = run("prepare", source, "--out", tmp_path / "shards")
        assert status == 1 and not out and source.name in error and len(error.splitlines()) == 1
    assert not list(tmp_path.iterdir())
