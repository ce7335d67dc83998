"""Chunks of pairs and spline tables, which keep the memory of a large structure small."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule

import range_e3
from backbones.kernels import set_fused
from backbones.layers import pairs
from backbones.layers.tables import tabulate
from data_lmdb import InputError, Structure, collate
from range_e3.costs import model_step, peak_bytes

TABULATED = pytest.mark.parametrize("backbone", ["mace", "nequip", "painn", "schnet"])


def diamond(repeats=1):
    atoms = bulk("C", cubic=True).repeat(repeats)
    atoms.numbers[::3] = 8
    atoms.rattle(0.1)
    return collate([Structure.from_atoms(atoms)])


def rms(values):
    return values.square().mean().sqrt().item()


@TABULATED
def test_chunks_change_no_force_and_no_gradient(build, monkeypatch, backbone):
    model = build(backbone=backbone, master_degree=2).train()

    def results():
        prediction = model(diamond(), stress=True)
        return *prediction, *torch.autograd.grad(sum(map(torch.sum, map(torch.square, prediction))), model.parameters())

    whole = results()
    monkeypatch.setattr(pairs, "CHUNK_PAIRS", 25)
    for found, expected in zip(results(), whole, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-11 * expected.abs().max().item())


def test_chunks_and_tables_each_save_most_of_the_memory(monkeypatch):
    model, batch = range_e3.build_model([6, 8], channels=16, long_range="none").requires_grad_(False), diamond(2)
    whole = peak_bytes(model_step(model, batch), model.device)
    monkeypatch.setattr(pairs, "CHUNK_PAIRS", 100)
    assert whole > 2 * 3 * 64 * 4 * 2000  # two layers keep three hidden ones for each pair
    for lean in (model, range_e3.freeze(model)):
        assert peak_bytes(model_step(lean, batch), model.device) < whole / 3


@TABULATED
@pytest.mark.parametrize("fused", [True, False])
def test_tables_change_forces_by_less_than_a_part_in_100_000(build, backbone, fused):
    model, batch = build(dtype="float32", backbone=backbone, fused=fused), diamond()
    frozen = range_e3.freeze(model)
    assert frozen.tabulated and not model.tabulated
    exact = model.double()(batch).forces
    assert rms(frozen(batch).forces - exact) < 1e-5 * rms(exact)


@TABULATED
def test_tabulated_forces_are_the_gradient_and_smooth_through_knots_and_the_cutoff(build, backbone):
    model = build(backbone=backbone, long_range="none")  # float64, so that only the spline shows
    assert tabulate(model.backbone)
    set_fused(model, False)
    step, knot = 1e-5, 3.0 / model.backbone.embedding.intervals * (model.backbone.embedding.intervals // 2)
    distances = np.add.outer([knot, 1.234, 3.0], [-step, -1e-10, 0, 1e-10, step]).ravel()
    batch = collate([Structure.from_atoms(Atoms("CO", [[0, 0, 0], [0, 0, r]])) for r in distances])
    energy, forces, _ = model(batch)
    energy, pull = energy.view(3, 5), forces[1::2, 2].view(3, 5)
    scale = pull.abs().max().item()
    torch.testing.assert_close(pull[:, 2], (energy[:, 0] - energy[:, 4]) / (2 * step), rtol=0, atol=1e-5 * scale)
    torch.testing.assert_close(pull[:, 1], pull[:, 3], rtol=0, atol=1e-7 * scale)


def test_float64_and_tables_false_stay_exact_and_a_frozen_model_is_not_saved(build, tmp_path):
    atoms = molecule("CH3OH")
    for model, options in ((build(), {}), (build(dtype="float32"), {"tables": False})):
        expected = model(collate([Structure.from_atoms(atoms)])).forces.numpy()
        assert not (calculator := range_e3.Calculator(model, **options)).model.tabulated
        np.testing.assert_allclose(
            calculator.get_forces(atoms),
            expected,
            rtol=0,
            atol=10 * torch.finfo(model.dtype).eps * np.abs(expected).max(),
        )
    with pytest.raises(InputError, match="frozen"):
        range_e3.save(range_e3.Calculator(model).model, tmp_path / "model.safetensors")
