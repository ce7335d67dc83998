"""Models of full size on a GPU, against float64 on the CPU, and CUDA graphs against plain calls."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import range_e3
from backbones.kernels.backends.triton import runtime
from data_lmdb import Structure, collate
from range_e3.inference.graphs import Graphs
from range_e3.inference.predictor import Predictor
from range_e3.testing import perturb
from range_e3.testing.structures import STRUCTURES, alkane, rattled, water_box
from range_e3.training import TrainConfig
from range_e3.training.trainer import Trainer

pytestmark = pytest.mark.gpu

MODELS = {
    "masters": {"masters": 3, "heads": 8, "master_channels": 128, "master_degree": 2},
    "mace": {"long_range": "none"},
    **{name: {"backbone": name, "long_range": "none"} for name in ("nequip", "painn", "schnet", "so3krates")},
}


@pytest.fixture(autouse=True)
def triton_stays_on():
    yield
    assert runtime.failures == []


def full_size(name):
    torch.manual_seed(0)
    model = range_e3.build_model([1, 6, 8], cutoff=5.0, **MODELS[name])
    perturb(model)
    return model


def labelled(*structures):
    generator = np.random.default_rng(0)
    unlabelled = map(Structure.from_atoms, structures)
    return collate(replace(each, energy=1.0, forces=generator.normal(size=each.positions.shape)) for each in unlabelled)


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.dist(ours.cpu().double(), theirs.cpu().double()) <= tolerance * theirs.norm().cpu()


@pytest.mark.parametrize("name", MODELS)
def test_a_training_gradient_is_that_of_float64_on_the_cpu(name):
    model = full_size(name)
    batch = model.ready(labelled(water_box(), alkane()))
    expected = Trainer(copy.deepcopy(model).double(), TrainConfig(), 10).gradient([batch])
    assert_near(Trainer(model.cuda(), TrainConfig(), 10).gradient([batch.to("cuda")]), expected, 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_graphs_give_the_forces_and_stress_of_float64_on_the_cpu(name):
    model = full_size(name)
    exact = copy.deepcopy(model).double().eval()
    predictor = Predictor(range_e3.freeze(model).cuda(), patience=0)
    for seed in range(6):
        batch = model.ready(labelled(rattled(water_box(), seed, width=0.05)))
        assert_near(predictor(batch.to("cuda"), stress=True), exact(batch, stress=True), 1e-4)
    assert 0 < len(predictor.graphs.recordings) < 4


def test_a_graph_sees_changed_weights_other_elements_and_linked_fragments(build):
    model = range_e3.freeze(build(master_degree=1)).cuda()
    predictor = Predictor(model, patience=0)
    for seed in range(6):
        atoms = rattled(STRUCTURES["linked round a cell"], seed, width=0.01)
        atoms.numbers = np.roll(atoms.numbers, seed)
        batch = model.ready(labelled(atoms).to("cuda"))
        model.backbone.embedding.weight.data *= 1.1
        assert_near(predictor(batch, stress=True), model(batch, stress=True), 1e-10)
    assert 0 < len(predictor.graphs.recordings) < 4


@pytest.mark.parametrize("sizes", [(5, 5), (3, 8)], ids=["one size", "many sizes"])
def test_training_from_graphs_follows_training_without(build, sizes):
    config = TrainConfig(optimizer="adam")
    replaying, plain = (Trainer(build(master_degree=1).cuda(), config, 60) for _ in range(2))
    plain.model.load_state_dict(replaying.model.state_dict())
    plain.graphs = None
    generator = np.random.default_rng(0)
    for step in range(60):
        chains = [rattled(alkane(carbons), step) for carbons in generator.integers(*sizes, size=4, endpoint=True)]
        batch = plain.model.ready(labelled(*chains)).to("cuda")
        assert replaying.step([batch]) == pytest.approx(plain.step([batch]), rel=1e-7)
    assert len(replaying.graphs.recordings) > 0


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: batch.positions * batch.positions.sum().item(),
        lambda batch: batch.positions.cpu().cuda(),
        lambda batch: batch.positions[batch.numbers > 1],
        lambda batch: batch.positions * torch.tensor([1.0, 2, 3], device="cuda"),
    ],
    ids=["item", "copy", "mask", "list"],
)
def test_code_that_needs_the_host_runs_without_a_graph(function):
    graphs = Graphs(patience=0)
    for seed in range(3):
        batch = labelled(rattled(alkane(2), seed)).to("cuda")
        assert torch.equal(graphs(function, batch), function(batch))
    assert not graphs.repeatable
    assert torch.randn(3, device="cuda").isfinite().all()  # a broken capture can leave the generator unusable
    others = Graphs(patience=0)
    others(lambda batch: batch.positions * 2, batch)
    assert len(others.recordings) == 1
