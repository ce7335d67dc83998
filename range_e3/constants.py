"""Small tables as tensors. Copying one to a GPU in every step would make the host wait for it."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor


def constant(values: Iterable[float], like: Tensor) -> Tensor:  # [values], with the dtype and device of `like`
    """The same tensor for the same `values`, so do not change it."""
    return _cached(tuple(values), like.dtype, like.device)


@cache  # for good, since a CUDA graph reads a tensor without keeping it alive
def _cached(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # autograd must be able to save it, whoever asked first
        return torch.tensor(values, dtype=dtype, device=device)
