"""SOAP, as the CPU runs it and as a GPU does."""

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import range_e3
from backbones.kernels.torch_private import DispatchMode, tensors_in
from range_e3.training import TrainConfig
from range_e3.training.optimisers import soap, stacking
from range_e3.training.optimisers.soap import Soap
from range_e3.training.trainer import Trainer

# Two gradients give each side of these its full rank. Otherwise rounding would choose part of the basis.
SHAPES = [(4, 5), (), (2, 3, 3), (7,), (4, 5), (6, 4), (1, 2), (3,), (2, 1), (1, 1), (385, 3), (400, 2), (2, 390)]
WAYS = ["cpu", "as on a gpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def take(monkeypatch):
    """Choose one of `WAYS`, and get its device."""

    def take(way):
        monkeypatch.undo()
        if way == "as on a gpu":
            monkeypatch.setattr(soap, "_launches_are_dear", lambda values: True)
        return "cuda" if way == "cuda" else "cpu"

    return take


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def problem(steps):
    weights = [random(*shape, seed=seed) for seed, shape in enumerate(SHAPES)]
    return weights, random(steps, sum(weight.numel() for weight in weights))


def trained(weights, gradients, device, state=None):
    optimizer = Soap([weight.to(device, copy=True) for weight in weights], weight_decay=0.3)
    if state:
        optimizer.restore(state)
    for gradient in gradients:
        optimizer.step(gradient.to(device), 0.1)
    return optimizer


def soap_of_one_matrix(weight, gradients, rotates):
    """The equations of `Soap`, with M kept in the weight's own axes."""
    bases = [np.eye(size) for size in weight.shape]
    statistics = [0 * basis for basis in bases]
    mean = square = 0 * weight
    for step, gradient in enumerate(gradients, 1):
        left, right = bases
        mean = 0.95 * mean + 0.05 * gradient
        square = 0.99 * square + 0.01 * (left.T @ gradient @ right) ** 2
        direction = left @ (left.T @ mean @ right / (square**0.5 + 1e-10)) @ right.T
        weight = (0.97 if rotates else 1) * weight - 0.1 * (1 - 0.99**step) ** 0.5 / (1 - 0.95**step) * direction
        for side, factor in enumerate([gradient, gradient.T]):
            if rotates and len(factor) <= 384:
                statistics[side] = 0.99 * statistics[side] + factor @ factor.T
                if step in (2, 5, 10, 20):
                    order = np.argsort(-np.diag(bases[side].T @ statistics[side] @ bases[side]))
                    bases[side] = np.linalg.qr(statistics[side] @ bases[side][:, order]).Q
        square = (bases[0].T @ left) ** 2 @ square @ (right.T @ bases[1]) ** 2
    return weight


@pytest.fixture(scope="module")
def expected():
    """The weights of `problem` after 23 steps."""
    weights, gradients = problem(23)
    results = []
    for weight, history in zip(weights, gradients.split([weight.numel() for weight in weights], dim=1), strict=True):
        shape = weight.shape[-2:] if weight.ndim >= 2 else (1, weight.numel())
        histories = history.reshape(23, -1, *shape).transpose(0, 1)
        for matrix, own in zip(weight.view(-1, *shape), histories, strict=True):
            results.append(soap_of_one_matrix(matrix.numpy(), own.numpy(), weight.ndim >= 2).ravel())
    return torch.from_numpy(np.concatenate(results))


@pytest.mark.parametrize("way", WAYS)
def test_soap_follows_its_equations(take, way, expected):
    optimizer = trained(*problem(23), take(way))
    assert len(optimizer.stacks) == (12 if way == "cpu" else 4)
    torch.testing.assert_close(parameters_to_vector(optimizer.weights).cpu(), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("way", WAYS[1:])
@pytest.mark.parametrize("cpu_first", [True, False])
def test_a_run_goes_on_on_the_other_device(take, way, cpu_first, expected):
    weights, gradients = problem(23)
    first, second = ("cpu", way) if cpu_first else (way, "cpu")
    before = trained(weights, gradients[:7], take(first))
    after = trained(before.weights, gradients[7:], take(second), before.state())
    torch.testing.assert_close(parameters_to_vector(after.weights).cpu(), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("way", WAYS)
def test_the_state_has_the_names_and_shapes_of_stored_checkpoints(take, way):
    device = take(way)
    weights = [torch.zeros(shape, device=device) for shape in [(2, 3, 4), (5,), (3, 4), (1, 6), (385, 2)]]
    shapes = {"0/rows_statistics": (3, 3, 3), "0/rows_basis": (3, 3, 3)}
    for number, shape in [(0, (3, 3, 4)), (2, (1, 1, 5)), (3, (1, 1, 6)), (4, (1, 385, 2))]:
        shapes |= {f"{number}/step": (), f"{number}/mean": shape, f"{number}/square": shape}
    for number, shape in [(0, (3, 4, 4)), (3, (1, 6, 6)), (4, (1, 2, 2))]:
        shapes |= {f"{number}/columns_statistics": shape, f"{number}/columns_basis": shape}
    assert {name: tensor.shape for name, tensor in Soap(weights).state().items()} == shapes


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_bases_stay_orthonormal_when_the_statistics_lack_rank(take, way, dtype):
    """A basis that strayed into the padding would not be orthonormal within its own size."""
    device = take(way)
    rank_one = random(40, 1) * random(1, 24)
    graded = random(40, 24) * torch.logspace(0, -20, 24)
    gradients = [rank_one, 1e-21 * rank_one, 1e6 * rank_one, graded, torch.ones(40, 24), torch.zeros(40, 24)]
    gradients += [torch.eye(40, 24).flip(0), random(128, 1), random(3, 48)]
    gradients = [gradient.to(device, dtype) for gradient in gradients]
    optimizer = Soap([torch.zeros_like(gradient) for gradient in gradients])
    for _ in range(20):
        optimizer.step(parameters_to_vector(gradients), 0.1)
        bases = [tensor for name, tensor in optimizer.state().items() if name.endswith("basis")]
        errors = [(basis.mT @ basis - torch.eye(basis.shape[1], device=device)).abs().max() for basis in bases]
        assert len(errors) == 5 and torch.stack(errors).max() < 2e-6
    assert parameters_to_vector(optimizer.weights).isfinite().all() and not optimizer.weights[5].any()


@pytest.mark.parametrize("shape", [(), (7,)], ids=["scalar", "vector"])
def test_soap_is_adam_on_scalars_and_vectors(shape):
    ours, theirs = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimizer, adam = Soap([ours]), torch.optim.Adam([theirs], 0.1, betas=(0.95, 0.99), eps=1e-10)
    for theirs.grad in random(30, *shape):
        optimizer.step(theirs.grad.flatten(), 0.1)
        adam.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7)


@pytest.mark.parametrize("way", WAYS[:2])
def test_soap_becomes_adam_on_the_singular_values_of_its_gradients(take, way):
    take(way)
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(2, n, 3, generator=generator).double()).Q for n in (3, 5))
    ours = [torch.zeros(3, 5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    theirs = torch.zeros(2, 1, 3, dtype=torch.float64, requires_grad=True)
    optimizer, adam = Soap(ours), torch.optim.Adam([theirs], 0.1, betas=(0.95, 0.99))
    for noise in torch.randn(1200, 2, 1, 3, generator=generator).double():
        for weight in [*ours, theirs]:
            weight.data.zero_()
        theirs.grad = (noise + 1) * torch.tensor([1, 0.3, 0.1])
        optimizer.step((left * theirs.grad @ right.mT).flatten(), 0.1)
        adam.step()
    torch.testing.assert_close(torch.stack(ours), left * theirs @ right.mT, rtol=0, atol=2e-4)
    assert theirs.abs().min() > 0.03


class Operators(DispatchMode):
    """Counts the calls that are no views, and refuses those that would wait for a GPU or copy to it."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert not any(tensor.is_cpu and tensor.ndim for tensor in tensors_in(arguments))
        assert "check_errors" not in str(operation)
        if not operation.is_view:
            self.count += 1
        return operation(*arguments, **options or {})


def test_an_update_takes_few_operators_and_no_value_from_the_device():
    """Tensors on the meta device have no values, so whatever would wait for a GPU raises there."""
    model = range_e3.build_model([1, 6, 8], cutoff=5.0, masters=3, heads=8, master_channels=128, master_degree=2)
    trainer = Trainer(model.to("meta"), TrainConfig(), total_steps=10)
    gradient, counts = parameters_to_vector(trainer.weights).detach(), []
    for _ in range(3):  # the second refreshes the bases
        with Operators() as operators:
            trainer.clip(gradient)
            trainer.update(gradient)
        counts.append(operators.count)
    assert counts[0] == counts[2] <= 45 and counts[1] < 250


def test_padding_wastes_little_with_many_elements():
    shapes = [(11392, 128), (89, 29, 128), (89, 1, 128), (20, 128, 128), (36, 16, 16), (4, 384, 128), (64, 1280)]
    weights = [torch.empty(shape, device="meta") for shape in shapes]
    assert sum(stacking.Stacking(weights, pad=True).lengths) < 1.5 * sum(weight.numel() for weight in weights)
