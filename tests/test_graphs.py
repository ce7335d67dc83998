"""What CUDA graphs rest on and a CPU can show: filled batches, and the refusal of code that needs the host."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from backbones.kernels.tape import Unrepeatable
from backbones.kernels.tape.graph import NoHost
from data_lmdb import Structure, collate
from range_e3.testing.structures import STRUCTURES, alkane
from range_e3.training import TrainConfig
from range_e3.training.filling import can_be_filled, filled
from range_e3.training.loss import Loss
from range_e3.training.terms import LossTerm
from range_e3.training.trainer import Trainer

MODELS = {
    "local": {"long_range": "none", "zbl": True, "charge_input": True, "spin_input": True},
    "fragments": {"master_degree": 1, "solid_harmonics": True},
    "molecules": {"backbone": "so3krates", "backbone_heads": 2, "encode_molecules": True},
    "paper": {"backbone": "painn", "range_variant": "paper"},
    "nequip": {"backbone": "nequip", "reach": float("inf")},
}


def labelled(structures):
    generator, items = np.random.default_rng(0), []
    for atoms in structures:
        stress = np.eye(3) if atoms.pbc.all() else None
        forces = generator.normal(size=(len(atoms), 3))
        items.append(replace(Structure.from_atoms(atoms), energy=1.0, forces=forces, stress=stress))
    return collate(items)


@pytest.mark.parametrize("names", [["molecule"], ["linked", "crystal", "linked round a cell", "one atom"]])
@pytest.mark.parametrize("model", MODELS)
def test_the_filler_changes_neither_the_loss_nor_its_gradient(build, model, names):
    trainer = Trainer(build(**MODELS[model]), TrainConfig(), 10)
    assert can_be_filled(trainer.model, trainer.loss)
    batch = trainer.model.ready(labelled(STRUCTURES[name] for name in names))
    longer = filled(batch, 3.0)
    assert len(longer.numbers) == 64 and len(longer.pairs) == 2048
    torch.testing.assert_close(trainer.gradient([longer]), trainer.gradient([batch]), rtol=1e-9, atol=1e-11)


def test_batches_of_unlike_molecules_share_few_layouts(build):
    model, generator = build(cutoff=5.0), np.random.default_rng(0)
    chains = {carbons: alkane(carbons) for carbons in range(5, 25)}
    batches = [model.ready(labelled(chains[n] for n in generator.integers(5, 25, 8))) for _ in range(40)]
    assert len({batch.layout() for batch in batches}) > 25
    assert len({filled(batch, 5.0).layout() for batch in batches}) <= 8


def test_plug_ins_and_blocks_that_look_at_the_geometry_are_not_filled(build):
    class Scheduled(LossTerm):
        pass

    assert can_be_filled(build(), Loss([LossTerm()], 1.0))
    assert not can_be_filled(build(), Loss([Scheduled()], 1.0))
    assert not can_be_filled(build(long_range="ewald"), Loss([], 1.0))


@pytest.mark.parametrize("model", MODELS)
def test_a_filled_training_batch_needs_no_host(build, model):
    trainer = Trainer(build(dtype="float32", **MODELS[model]), TrainConfig(), 10)
    batch = trainer.model.ready(labelled([STRUCTURES["linked round a cell"], STRUCTURES["crystal"]])).to("meta")
    trainer = Trainer(trainer.model.to("meta"), TrainConfig(), 10)
    trainer.gradient([batch])  # this copies the constants
    with NoHost():
        assert trainer.gradient([filled(batch, 3.0)])[1].is_meta


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.index_put((x > 0,), x[0, 0]),
        lambda x: x.unique(),
        lambda x: torch.ones(2).to("meta"),
        lambda x: x[torch.tensor([0, 1])],
        lambda x: torch.linalg.inv(x),
    ],
    ids=["item", "to the host", "mask", "masked write", "unique", "from the host", "host index", "solver"],
)
def test_an_operation_that_needs_the_host_is_refused(function):
    x = torch.ones(2, 2, device="meta")
    with NoHost():
        assert (x * torch.tensor(2.0) + x.norm()).is_meta and (torch.ones(2) * 2).is_cpu
        with pytest.raises(Unrepeatable):
            function(x)
