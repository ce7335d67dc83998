"""The loss, the optimiser and one training step."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase.build import molecule

from data_lmdb import Structure, collate
from range_e3.evaluation import Errors
from range_e3.training import TrainConfig
from range_e3.training.loss import LossConfig
from range_e3.training.soap import Soap
from range_e3.training.trainer import Trainer


def test_loss_and_metrics_share_one_mask_for_each_label(build):
    dimer = {"numbers": [1, 1], "positions": np.eye(2, 3)}
    batch = collate(
        [
            Structure(**dimer, energy=4.0),
            Structure(**dimer, forces=np.full((2, 3), 0.5)),
            Structure(**dimer, energy=-1.0, stress=np.full((3, 3), 1.25)),
        ]
    )
    prediction = {name: torch.ones_like(label) for name, label in batch.labels.items()}
    errors = Errors()
    errors.add(prediction, batch)
    expected = {"structures": 3, "with_energy": 2, "with_forces": 1, "with_stress": 1}
    expected |= {"energy_mae": 2.5, "energy_rmse": 6.5**0.5, "energy_mae_per_atom": 1.25}
    expected |= {"energy_rmse_per_atom": 1.625**0.5, "forces_mae": 0.5, "forces_rmse": 0.5}
    assert errors.metrics() == pytest.approx(expected | {"stress_mae": 0.25, "stress_rmse": 0.25})

    model = build()
    model.calibration = replace(model.calibration, energy_scale=2)
    loss = LossConfig({"energy_weight": 8, "forces_weight": 4, "stress_weight": 32}).build(model)
    value = loss.of_data(loss.sum_of_means(loss.totals(prediction, batch), loss.counts(batch)))
    assert value.item() == pytest.approx((13 + 1 + 2) ** 0.5 / 2)


@pytest.mark.parametrize("shape", [(), (7,)], ids=["scalar", "vector"])
def test_soap_is_adam_on_scalars_and_vectors(shape):
    gradients = torch.randn(30, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    ours, theirs = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimizers = [Soap([ours], 0.1), torch.optim.Adam([theirs], 0.1, betas=(0.95, 0.99), eps=1e-10)]
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7)


def test_soap_becomes_adam_on_the_singular_values_of_its_gradients():
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(2, n, 3, generator=generator).double()).Q for n in (3, 5))
    ours = [torch.zeros(3, 5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    theirs = torch.zeros(2, 1, 3, dtype=torch.float64, requires_grad=True)
    optimizers = [Soap(ours, 0.1), torch.optim.Adam([theirs], 0.1, betas=(0.95, 0.99))]
    for noise in torch.randn(1200, 2, 1, 3, generator=generator).double():
        theirs.data.zero_()
        theirs.grad = (noise + 1) * torch.tensor([1, 0.3, 0.1])
        for weight, gradient in zip(ours, left * theirs.grad @ right.mT, strict=True):
            weight.data.zero_()
            weight.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(torch.stack(ours), left * theirs @ right.mT, rtol=0, atol=2e-4)
    assert theirs.abs().min() > 0.03


@pytest.fixture
def batch():
    return collate([replace(Structure.from_atoms(molecule("H2O")), energy=3.0, forces=np.eye(3))])


def test_a_step_clips_averages_and_follows_the_schedule(build, batch):
    model = build()
    trainer = Trainer(model, TrainConfig(learning_rate=0.8, warmup=0.2, clip=1e-3, average_decay=0.05), total_steps=10)
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    trainer.step([batch])
    after, average = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (model, trainer.average))
    torch.testing.assert_close(average, 0.05 * before + 0.95 * after)
    assert torch.nn.utils.get_total_norm([w.grad for w in model.parameters()]).item() == pytest.approx(1e-3, rel=1e-3)
    rates = []
    for trainer.steps in range(10):
        rates.append(trainer.learning_rate)
    assert rates == pytest.approx([0.4, 0.8, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1])


def test_the_gradient_is_that_of_the_loss(build, batch):
    model = build()
    trainer = Trainer(model, TrainConfig(), total_steps=1, loss=LossConfig({"gate_penalty": 0}).build(model))
    weights, gradient = torch.nn.utils.parameters_to_vector(model.parameters()).detach(), trainer.gradient([batch])[1]
    direction = torch.randn(len(weights), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    losses = []
    for sign in (1, -1):
        torch.nn.utils.vector_to_parameters(weights + sign * 1e-6 * direction, model.parameters())
        losses.append(trainer.gradient([batch])[0])
    assert (gradient @ direction).item() == pytest.approx((losses[0] - losses[1]).item() / 2e-6, rel=1e-6)


def test_the_penalty_pulls_on_the_gate_alone(build, batch):
    models = [build(size_gate=True), build(size_gate=True)]
    for model, penalty in zip(models, (0.0, 0.25), strict=True):
        loss = LossConfig({"gate_penalty": penalty}).build(model)
        Trainer(model, TrainConfig(clip=1e9), total_steps=1, loss=loss).step([batch])
    free, pulled = ({name: weight.grad for name, weight in model.named_parameters()} for model in models)
    assert (pulled.pop("long_range.gate.p1") - free["long_range.gate.p1"]).item() == pytest.approx(0.25)
    assert all(torch.equal(gradient, free[name]) for name, gradient in pulled.items())
