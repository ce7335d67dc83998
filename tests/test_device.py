"""Every command on a device gives the CPU's results: on a stand-in, and on a GPU if there is one."""

import copy

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from stand_in_device import device, stand_in, traffic  # noqa: F401 (a fixture)

import range_e3
from data_lmdb import InputError, Structure, collate

# ruff: noqa: F811 (the fixture `device` is imported)

TINY = {"channels": 2, "edge_degree": 1, "correlation": 2, "radial_functions": 3, "master_channels": 4, "layers": 1}


def waters(count, spacing=4.1, **box):
    """A row of molecules, each a fragment at a cutoff of 3 Å and linked to the next."""
    row = Atoms(**box)
    for place in range(count):
        water = molecule("H2O")
        water.translate([spacing * place, 0, 0])
        row += water
    row.rattle(0.03, seed=count)
    return row


def batch_of(*structures):
    return collate(map(Structure.from_atoms, structures))


def test_the_stand_in_refuses_what_cuda_refuses():
    with stand_in() as name:
        there, here, index = torch.ones(3, device=name), torch.ones(3), torch.tensor([0])
        assert not there.is_cpu and (there * torch.tensor(2.0))[index].tolist() == [2]
        mixtures = [
            lambda: there + here,
            lambda: torch.cat([here, there]),
            lambda: there.index_select(0, index),
            lambda: here[index.to(name)],
            lambda: torch.zeros(()).add_(there.sum()),
        ]
        for mixture in mixtures:
            with pytest.raises(RuntimeError, match="same device"):
                mixture()
        with pytest.raises(RuntimeError, match="generator"):
            torch.randn(3, generator=torch.Generator(), device=name)
        for to_numpy in (lambda: there.numpy(), lambda: np.asarray(there)):
            with pytest.raises(TypeError, match="to numpy"):
                to_numpy()


def test_an_unknown_element_is_an_error(build, device):
    batch = build(elements=(1, 7), **TINY).ready(batch_of(molecule("NH3")))
    with pytest.raises(InputError, match="contains N, but this model knows H, C, O only"):
        build(**TINY).to(device)(batch.to(device))


def test_a_model_of_many_elements_keeps_few_and_gives_the_same(build, device):
    model = build(elements=range(1, 90), charge_input=True, **TINY).train()
    batch = model.ready(batch_of(molecule("CH3SH"), bulk("NaCl", "rocksalt", a=5.6), waters(1)))
    widths = []
    model.backbone.embedding.register_forward_hook(lambda _, __, out: widths.append(out[1].elements.one_hot.shape[1]))

    def results(model, batch):
        prediction = model(batch, stress=True)
        gradients = torch.autograd.grad(sum(part.square().sum() for part in prediction), model.backbone.parameters())
        return [part.detach().cpu() for part in (*prediction, *gradients)]

    expected = results(model, batch)
    torch.testing.assert_close(results(model.to(device), batch.to(device)), expected)
    assert widths == [6, 8]


@pytest.mark.parametrize("ignore_cell", [False, True])
def test_a_model_neither_waits_nor_uploads(build, ignore_cell):
    model = build(elements=range(1, 20), **TINY).ignoring_cells(ignore_cell)
    batch = model.ready(batch_of(waters(2, cell=[8.2, 7, 7], pbc=True)))
    with stand_in() as name:
        model, batch = model.to(name), batch.to(name)
        for _ in range(2):  # the first round copies the constants
            traffic.clear()
            model(batch)
        assert not traffic


def test_the_calculator_follows_every_change(build, device):
    model = build(charge_input=True, spin_input=True, encode_molecules=True, **TINY)
    on_cpu = range_e3.Calculator(model, tape=False)
    on_device = range_e3.Calculator(copy.deepcopy(model).to(device))
    atoms, lists = waters(2, cell=[8.2, 4.4, 7], pbc=True), []
    changes = [
        lambda: None,
        lambda: atoms.rattle(0.01),
        lambda: atoms.set_cell(atoms.cell * 0.98, scale_atoms=True),
        lambda: atoms.info.update(charge=1, spin=2),
        lambda: atoms.rattle(0.01),
        lambda: atoms.set_cell(atoms.cell * 0.7, scale_atoms=True),
        lambda: atoms.rattle(0.01),
        lambda: atoms.set_atomic_numbers([6, 1, 1, 8, 1, 1]),
        lambda: atoms.set_pbc(False),
        lambda: atoms.pop(),
    ]
    for change in changes:
        change()
        for name in ("stress", "forces", "energy"):
            np.testing.assert_allclose(on_device.get_property(name, atoms), on_cpu.get_property(name, atoms), atol=1e-9)
        lists.append(on_device._staging.skin_list)
    assert [skin_list is not None for skin_list in lists] == [False, True, True, False, True, False, True] + [False] * 3
    assert lists[1] is lists[2]


def test_a_step_of_the_calculator_is_one_upload_and_one_wait(build):
    with stand_in() as name:
        calculator, atoms = range_e3.Calculator(build(encode_molecules=True, **TINY).to(name)), waters(2)
        for seed in range(3):
            atoms.rattle(0.01, seed=seed)
            traffic.clear()
            calculator.get_forces(atoms)
        assert traffic == {"uploads": 1, "waits": 1}
        assert copy.copy(calculator)._staging.skin_list is None
