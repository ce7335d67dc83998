import multiprocessing
import os
import select
import shutil
import signal
import struct
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in_device import device  # noqa: F401 (a fixture)

from data_lmdb import (
    Dataset,
    InputError,
    ReadOptions,
    Structure,
    Subset,
    collate,
    find_pairs,
    fingerprint,
    load_batches,
    open_data,
    plan_batches,
    sizes_of,
    write_shards,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

BATCHES = [np.array(indices) for indices in ([7, 0, 19, 3], [5], [-1, 2, 2], range(20))]


def structures(count=48):
    """Every combination of labels and cell."""
    random = np.random.default_rng(0)
    for index in range(count):
        atoms = 1 + 7 * index % 40
        yield Structure(
            numbers=random.integers(1, 119, atoms),
            positions=random.uniform(0, 8, (atoms, 3)),
            energy=-1e5 + index if index & 1 else None,
            forces=random.normal(size=(atoms, 3)) if index & 2 else None,
            stress=random.normal(size=(3, 3)) if index & 4 else None,
            dipole=random.normal(size=3) if index % 3 == 0 else None,
            charges=random.normal(size=atoms) if index % 5 == 0 else None,
            born_charges=random.normal(size=(atoms, 3, 3)) if index % 7 == 0 else None,
            cell=(8 * np.eye(3) + random.random((3, 3))) * bool(index & 8),
            pbc=(random.random(3) < 0.7) & bool(index & 8),
            charge=index % 3 - 1,
            spin=1 + index % 2,
            metadata={"reference": index} | ({"config_weight": index % 4} if index % 3 else {}),
        )


@pytest.fixture
def folder(tmp_path):
    write_shards(structures(), tmp_path / "shards", shard_bytes=90_000)
    return tmp_path / "shards"


@pytest.fixture(params=["list", "shards", "subset", "adjusted"])
def data(request, folder):
    return {
        "list": list(structures()),
        "shards": Dataset(folder),
        "subset": Subset(Dataset(folder)[::-1], np.arange(-40, 0, 2)),
        "adjusted": open_data(folder, ReadOptions(ignore_cell=True, relative_to=["reference"]))[3:],
    }[request.param]


def assert_batches(loaded, data, cutoff):
    for batch, indices in zip(loaded, BATCHES, strict=True):
        expected = collate([data[index] for index in indices])
        torch.testing.assert_close(vars(replace(batch, pairs=None)), vars(expected), rtol=0, atol=0)
        assert all(value.is_contiguous() for value in batch.tensors())
        if cutoff:
            pairs = find_pairs(expected, cutoff)
            torch.testing.assert_close(batch.pairs.tensors(), pairs.tensors())
            assert batch.pairs.layout() == pairs.layout()
        else:
            assert batch.pairs is None


@pytest.mark.parametrize(("workers", "cutoff"), [(0, None), (0, 3.0), (2, 3.0)])
def test_batches_are_the_collated_structures_in_order(data, workers, cutoff):
    state = torch.get_rng_state()
    assert_batches(load_batches(data, iter(BATCHES), cutoff, workers), data, cutoff)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_prefetched_batches_outlast_slow_kernels(folder, workers):
    data, copies = Dataset(folder), []
    for batch in load_batches(data, BATCHES, 3.0, workers, "cuda"):
        assert batch.positions.is_cuda and batch.pairs.shift.is_cuda
        torch.cuda._sleep(50_000_000)  # the copy below runs long after this batch is freed
        copies.append(batch.map(torch.clone))
    assert_batches([batch.to("cpu") for batch in copies], data, 3.0)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_record_gives_one_clean_message(folder, workers):
    shard = folder / "shard-00000.lmdb"
    shard.write_bytes(shard.read_bytes().replace(struct.pack("<d", -1e5 + 3), struct.pack("<d", -2e5)))
    with pytest.raises(InputError, match=r"^The shard \S+00000.lmdb .*structure 3: .*checksum.*again\.$"):
        list(load_batches(Dataset(folder), BATCHES, workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_device_gets_the_same_batches(folder, device, workers):  # noqa: F811
    loaded = list(load_batches(Dataset(folder), BATCHES, 3.0, workers, device))
    assert {tensor.device for batch in loaded for tensor in batch.tensors()} == {device}
    assert_batches([batch.to("cpu") for batch in loaded], Dataset(folder), 3.0)


@pytest.mark.parametrize("ending", ["error", "closed"])
def test_a_thread_builds_a_device_s_batches_and_ends_with_them(device, ending):  # noqa: F811
    builders = []

    def plan():
        for indices in ([0], [1], [2], [], [3]):
            builders.append(threading.current_thread())
            yield np.array(indices)

    loader = load_batches(list(structures()), plan(), device=device)
    assert [len(next(loader)) for _ in range(3)] == [1, 1, 1]
    if ending == "error":
        with pytest.raises(InputError, match="^A batch needs at least one structure"):
            next(loader)
    else:
        loader.close()
    assert builders[1] is not threading.current_thread() and not builders[1].is_alive()


def test_an_index_past_the_end_is_refused(folder):
    with pytest.raises(IndexError, match="48"):
        next(load_batches(Dataset(folder), [np.array([0, 48])]))


def test_closing_ends_the_workers(folder):
    before = set(multiprocessing.active_children())
    loader = load_batches(Dataset(folder), BATCHES * 50, workers=2)
    next(loader)
    assert len(set(multiprocessing.active_children()) - before) == 2
    loader.close()
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGINT", "SIGKILL", "left open"])
def test_workers_last_as_long_as_their_parent(folder, ending):
    kept = []

    def parent():
        os.setsid()
        kept.append(loader := load_batches(Dataset(folder), [np.arange(48)] * 20, workers=2))
        next(loader)
        if ending == "SIGKILL":
            os.kill(os.getpid(), signal.SIGKILL)
        elif ending != "left open":
            signal.signal(signal.Signals[ending], lambda *_: None)
            os.killpg(os.getpid(), signal.Signals[ending])
            assert len(list(loader)) == 19

    watched, held = os.pipe()  # reads as ended once every process that inherited it is gone
    process = multiprocessing.get_context("fork").Process(target=parent)
    process.start()
    os.close(held)
    ended = select.select([watched], [], [], 60)[0]
    os.close(watched)
    if not ended:
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    assert ended and process.exitcode == (-signal.SIGKILL if ending == "SIGKILL" else 0)


def test_sizes(data):
    assert sizes_of(data).tolist() == [len(structure.numbers) for structure in data]


def test_a_budget_of_atoms_mixes_small_and_large_structures():
    plan = plan_batches(np.array([10, 370, 10, 10, 90, 10, 10]), [0, 2, 3, 5, 1, 4, 6], structures=3, atoms=100)
    assert [batch.tolist() for batch in plan] == [[0, 2, 3], [5], [1], [4, 6]]
    assert [batch.tolist() for batch in plan[1::2]] == [[5], [4, 6]] and len(plan[9:]) == 0
    with pytest.raises(InputError, match="0 atoms"):
        plan_batches(np.ones(2), [0, 1], None, 0)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(st.integers(1, 9), max_size=12), st.none() | st.integers(1, 5), st.none() | st.integers(1, 20))
def test_a_plan_fills_each_batch_in_turn(sizes, most, budget):
    order, expected = list(range(len(sizes)))[::-1], []
    for index in order:
        grown = [*expected[-1], index] if expected else []
        if grown and len(grown) <= (most or 99) and sum(sizes[i] for i in grown) <= (budget or 999):
            expected[-1] = grown
        else:
            expected.append([index])
    assert [batch.tolist() for batch in plan_batches(np.array(sizes), order, most, budget)] == expected


def test_a_fingerprint_follows_content_and_order_but_not_the_path(folder, tmp_path):
    original, shards = list(structures()), Dataset(folder)
    changed = [*original[:-1], replace(original[-1], energy=original[-1].energy + 1e-9)]
    write_shards(changed, tmp_path / "changed", shard_bytes=90_000)
    views = [open_data(folder, ReadOptions(**given)) for given in ({"ignore_cell": True}, {"relative_to": "reference"})]
    different = [original, changed, original[::-1], shards, Dataset(tmp_path / "changed"), shards[::-1], shards[1:]]
    assert len({fingerprint(data) for data in different + views}) == 9
    assert fingerprint(Dataset(shutil.copytree(folder, tmp_path / "copy"))) == fingerprint(shards)
    assert fingerprint(list(structures())) == fingerprint(original)
