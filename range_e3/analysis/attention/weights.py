"""The attention weights of one structure, their singular values, and the size gate."""

import numpy as np
import torch

from data_lmdb import InputError, Structure, collate
from range_e3.long_range import Range
from range_e3.long_range.masters.recording import recorded_attention
from range_e3.long_range.masters.sharing import Sharing
from range_e3.model.force_field import ForceField

STEPS = ("aggregate", "broadcast")


def attention_weights(model: ForceField, structure: Structure) -> dict[str, np.ndarray]:
    """α under "aggregate" [blocks, heads, masters, atoms]; β under "broadcast", with the self-loop as a last master.

    α sums to 1 over atoms, and β over masters. Where there are several fragments, α is the mean over their masters,
    weighted by their sizes. β is as it leaves the softmax, before the size gate.
    """
    if not isinstance(model.long_range, Range):
        raise InputError(f"This model has long_range={model.config.long_range}, and so no attention weights.")
    with torch.no_grad(), recorded_attention(model.long_range) as blocks:
        model.energy(collate([structure]).to(model.device))
    found = {
        "aggregate": torch.stack([block.mean_alpha() for block in blocks.values()]),
        "broadcast": torch.stack([block.beta for block in blocks.values()]),
    }
    return {step: weights.permute(0, 3, 2, 1).cpu().numpy() for step, weights in found.items()}


def fragments_of(model: ForceField, structure: Structure) -> np.ndarray:  # [atoms]
    """Which set of masters each atom has, counted from 0."""
    assert isinstance(model.long_range, Range)
    batch = model.with_pairs(collate([structure]))
    return Sharing(batch, model.long_range.fragments(batch)).fragment.numpy()


def decompose(weights: np.ndarray, masters: int) -> tuple[np.ndarray, np.ndarray]:
    """Of each masters × atoms matrix: the singular values [..., masters], and the leading vector [..., atoms].

    The weights are positive, so the leading vector has one sign throughout. It is returned positive.
    """
    _, values, vectors = np.linalg.svd(weights[..., :masters, :], full_matrices=False)
    padding = [(0, 0)] * (values.ndim - 1) + [(0, masters - values.shape[-1])]  # with fewer atoms than masters
    return np.pad(values, padding), np.abs(vectors[..., 0, :])


def gate_curve(model: ForceField) -> tuple[np.ndarray, np.ndarray] | None:  # [sizes], [sizes, masters]
    """λ of molecules over the training set's atom counts; None for a model without a gate."""
    if not isinstance(model.long_range, Range) or (gate := model.long_range.gate) is None:
        return None
    sizes = np.unique(np.linspace(gate.smallest, gate.largest, 200).round().astype(int))
    with torch.no_grad():
        counts = torch.as_tensor(sizes, device=model.device)
        return sizes, gate(counts, periodic=torch.zeros_like(counts, dtype=torch.bool)).cpu().numpy()
