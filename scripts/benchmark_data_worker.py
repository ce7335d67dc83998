"""One phase of benchmark_data.py. The phases of nequip run in an environment that lacks this project."""

import importlib
import json
import sys
import time
from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

Job = dict[str, Any]
DISTINCT = 1_000  # structures, repeated to any count so that generating costs next to nothing


def pool() -> dict[str, np.ndarray]:
    """Atoms near the points of a grid, padded with zeros to 92."""
    random = np.random.RandomState(0)
    real = np.arange(92) < random.randint(30, 93, (DISTINCT, 1))
    grid = 1.5 * np.array(list(np.ndindex(4, 5, 5)))[:92]
    return {
        "atomic_numbers": (random.choice([1, 6, 7, 8], real.shape) * real).astype(np.uint8),
        "positions": ((grid + random.uniform(-0.3, 0.3, (*real.shape, 3))) * real[..., None]).astype(np.float32),
        "forces": (random.normal(size=(*real.shape, 3)) * real[..., None]).astype(np.float32),
        "energy": random.normal(-1e4, 100, DISTINCT),
    }


def molecules() -> list[tuple[np.ndarray, np.ndarray, np.ndarray, float]]:
    rows = zip(*pool().values(), strict=True)
    return [(numbers[numbers > 0], at[numbers > 0], on[numbers > 0], energy) for numbers, at, on, energy in rows]


def source(job: Job) -> Path:
    return Path(job["folder"]) / f"source.{job['format']}"


def generate(job: Job) -> Job:
    count = job["count"]
    if job["format"] == "xyz":
        frames = [
            f"{len(numbers)}\nProperties=Z:I:1:pos:R:3:forces:R:3 energy={energy}\n"
            + "".join(("{:.0f}" + 6 * " {:.8f}" + "\n").format(*row) for row in np.c_[numbers, positions, forces])
            for numbers, positions, forces, energy in molecules()
        ]
        with source(job).open("w") as file:
            file.writelines(islice(cycle(frames), count))
        return {}
    with ZipFile(source(job), "w") as archive:
        for key, array in pool().items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": (count, *array.shape[1:])}
                np.lib.format.write_array_header_1_0(member, header)
                for start in range(0, count, DISTINCT):
                    member.write(array[: count - start].tobytes())
    return {}


def convert(job: Job) -> Job:
    from data_lmdb import prepare

    start = time.perf_counter()
    summary = prepare([source(job)], Path(job["folder"]) / "shards", workers=job["workers"])
    rate = summary.structures / (time.perf_counter() - start)
    source(job).unlink()  # leaves the page cache to the shards
    return {"rate": rate}


def shuffled(job: Job) -> np.ndarray:
    return np.random.RandomState(1).permutation(job["count"])[: job["limit"]]


def timed(energies: Iterable[Any], job: Job) -> Job:
    """The sum of the energies shows whether two loaders delivered the same structures."""
    start = time.perf_counter()
    total = sum(float(energy.sum()) for energy in energies)
    return {"rate": job["limit"] / (time.perf_counter() - start), "energy": total}


def read(job: Job) -> Job:
    from data_lmdb import Dataset, Subset, load_batches, plan_batches, sizes_of

    start = time.perf_counter()
    dataset = Dataset(Path(job["folder"]) / "shards")
    sizes = sizes_of(dataset)
    opening = time.perf_counter() - start
    data = Subset(dataset, np.arange(len(dataset)))  # training reads through a split
    plan = plan_batches(sizes, shuffled(job), job["batch"], None)
    return timed((batch.energy for batch in load_batches(data, plan)), job) | {"open": opening}


def write_nequip(job: Job) -> Job:
    import nequip
    import torch
    from nequip.data import from_dict
    from nequip.data.dataset import NequIPLMDBDataset

    torch.set_default_dtype(torch.float64)  # as nequip trains
    entries = [
        from_dict(
            {
                "atomic_numbers": numbers.astype(np.int64),
                "pos": positions.astype(float),
                "forces": forces.astype(float),
                "total_energy": np.array([energy]),
            }
        )
        for numbers, positions, forces, energy in molecules()
    ]
    NequIPLMDBDataset.save_from_iterator(f"{job['folder']}/nequip.lmdb", islice(cycle(entries), job["count"]))
    return {"version": nequip.__version__}


def read_nequip(job: Job) -> Job:
    from nequip.data import AtomicDataDict
    from nequip.data.dataset import NequIPLMDBDataset
    from torch.utils.data import DataLoader

    dataset, order = NequIPLMDBDataset(f"{job['folder']}/nequip.lmdb"), shuffled(job).tolist()
    loader = DataLoader(dataset, job["batch"], sampler=order, collate_fn=AtomicDataDict.batched_from_list)
    return timed((batch["total_energy"] for batch in loader), job)


if __name__ == "__main__":
    phase, description, result = sys.argv[1:]
    if phase in ("convert", "read"):
        importlib.import_module("data_lmdb")
    print("imported", flush=True)
    sys.stdout = sys.stderr  # nobody reads the pipe any more
    sys.stdin.read()
    phases = {function.__name__: function for function in (generate, convert, read, write_nequip, read_nequip)}
    Path(result).write_text(json.dumps(phases[phase](json.loads(description))))
