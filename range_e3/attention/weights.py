"""The attention weights of one structure, their singular values, and the size gate."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data_lmdb import InputError, Structure, collate
from range_e3.force_field import ForceField
from range_e3.long_range import Range

STEPS = ("aggregate", "broadcast")


def attention_weights(model: ForceField, structure: Structure) -> dict[str, np.ndarray]:
    """α under "aggregate" [blocks, heads, masters, atoms]; β under "broadcast", with the self-loop as a last master.

    α sums to 1 over atoms, and β over masters. β is as it leaves the softmax, before the size gate.
    """
    if not isinstance(model.long_range, Range):
        raise InputError(f"This model has long_range={model.config.long_range}, and so no attention weights.")
    found: dict[str, list[Tensor]] = {step: [] for step in STEPS}
    with ExitStack() as hooks, torch.no_grad():
        for block in model.long_range.blocks.children():
            for step in STEPS:

                def record(module: nn.Module, inputs: Any, outputs: Any, step: str = step) -> None:
                    found[step].append(outputs[1].permute(2, 1, 0))

                hooks.enter_context(block.get_submodule(step).register_forward_hook(record))
        model.energy(collate([structure]).to(model.device))
    return {step: torch.stack(weights).cpu().numpy() for step, weights in found.items()}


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
