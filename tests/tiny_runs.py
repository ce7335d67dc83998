"""Small labelled data and a small recipe, for the tests of the command line."""

import json

import ase.io
import numpy as np
import pytest
import yaml
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

from range_e3.cli import main

SMALL = {"cutoff": 3.0, "channels": 4, "edge_degree": 2, "radial_widths": [8], "heads": 2, "master_channels": 8}


def write_labelled(path, structures, shift=lambda atoms: 0.0):
    for seed, atoms in enumerate(structures):
        atoms.rattle(0.05, seed=seed)
        atoms.calc = EMT()
        labels = {"energy": atoms.get_potential_energy() + shift(atoms), "forces": atoms.get_forces()}
        atoms.calc = SinglePointCalculator(atoms, **labels, stress=atoms.get_stress() if atoms.pbc.all() else None)
    ase.io.write(path, structures)
    return path


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    structures = [molecule(name, info={"kind": name}) for name in ("H2O", "CH4") * 20]
    return write_labelled(tmp_path_factory.mktemp("data") / "molecules.xyz", structures)


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "small.yaml"
    path.write_text(yaml.safe_dump({"model": SMALL, "train": {"epochs": 2, "batch_size": 4}}))
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, data, recipe):
    folder = tmp_path_factory.mktemp("trained")
    main(["prepare", str(data), "--out", str(folder / "shards")])
    flags = ["--data.train", folder / "shards", "--train.epochs", 25, "--config", recipe, "--out", folder / "run"]
    main(["train", *map(str, flags)])
    return folder / "run"


@pytest.fixture
def train(run, recipe, data, tmp_path):
    def train(*flags, out="run", source=data):
        return run("train", "--config", recipe, "--data.train", source, "--out", tmp_path / out, *flags)

    return train


def log_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def splits_of(folder):
    return {path.name.partition("_")[0]: np.load(path).tolist() for path in folder.glob("*_indices.npy")}
