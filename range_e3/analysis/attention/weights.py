"""The attention weights of one structure, their singular values, and the size gate."""

from typing import NamedTuple

import numpy as np
import torch

from data_lmdb import InputError, Structure, collate
from range_e3.long_range import Range
from range_e3.long_range.masters.recording import recorded_attention
from range_e3.long_range.masters.sharing import Sharing
from range_e3.model.force_field import ForceField

STEPS = ("aggregate", "broadcast")
GATE_POINTS = 200  # at most, on the curve


class Decomposition(NamedTuple):
    """Of masters × atoms matrices of attention weights."""

    singular_values: np.ndarray  # [..., masters], falling
    leading_vector: np.ndarray  # [..., atoms], of length 1


class GateCurve(NamedTuple):
    """The size gate of each master, against the size of a molecule."""

    sizes: np.ndarray  # [sizes] numbers of atoms
    gate: np.ndarray  # [sizes, masters] λ


def attention_weights(model: ForceField, structure: Structure) -> dict[str, np.ndarray]:
    """The weights that `model` gives to `structure`, each [blocks, heads, masters, atoms].

    Under "aggregate" is α, which sums to 1 over atoms. Where there are several fragments, it is the mean over their
    masters, weighted by their sizes. Under "broadcast" is β before the size gate. It has the self-loop as a last
    master, and sums to 1 over masters.
    """
    if not isinstance(model.long_range, Range):
        raise InputError(f"This model has long_range={model.config.long_range}, and so no attention weights.")
    with torch.no_grad(), recorded_attention(model.long_range) as blocks:
        model.energy(collate([structure]).to(model.device))
    recorded = {  # each [blocks, atoms, masters, heads]
        "aggregate": torch.stack([block.mean_alpha() for block in blocks.values()]),
        "broadcast": torch.stack([block.beta for block in blocks.values()]),
    }
    return {step: torch.einsum("bamh->bhma", weights).cpu().numpy() for step, weights in recorded.items()}


def fragments_of(model: ForceField, structure: Structure) -> np.ndarray:  # [atoms]
    """Which set of the masters of `model` each atom of `structure` has, counted from 0."""
    assert isinstance(model.long_range, Range)
    batch = model.ready(collate([structure]))
    return Sharing(batch, model.long_range.fragments(batch)).fragment.numpy()


def decompose(weights: np.ndarray, masters: int) -> Decomposition:
    """The singular value decomposition of `weights` [..., rows, atoms], without a self-loop past the `masters` rows.

    The weights are positive, so the leading vector has one sign throughout. It is returned positive.
    """
    _, values, atom_vectors = np.linalg.svd(weights[..., :masters, :], full_matrices=False)
    rank = values.shape[-1]  # less than `masters` if there are fewer atoms
    singular_values = np.zeros_like(values, shape=(*values.shape[:-1], masters))
    singular_values[..., :rank] = values
    return Decomposition(singular_values, leading_vector=np.abs(atom_vectors[..., 0, :]))


def gate_curve(model: ForceField) -> GateCurve | None:
    """Over the sizes that `model` was trained on. None for a model without a gate."""
    gate = model.long_range.gate if isinstance(model.long_range, Range) else None
    if gate is None:
        return None
    sizes = np.unique(np.linspace(gate.smallest, gate.largest, GATE_POINTS).round().astype(int))
    counts = torch.as_tensor(sizes, device=model.device)
    with torch.no_grad():
        values = gate(counts, periodic=torch.zeros_like(counts, dtype=torch.bool))
    return GateCurve(sizes, values.cpu().numpy())
