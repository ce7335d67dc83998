"""Many tensors to a device in one copy. Each copy costs a GPU's host about as much as a launch, whatever its size."""

from math import ceil
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from data_lmdb.batch import Batch, Fragments, Pairs

Contents = TypeVar("Contents", Batch, Pairs, Fragments)

ALIGNMENT = 16  # bytes, which a GPU's widest loads need


def upload(contents: Contents, device: torch.device) -> Contents:
    """As `contents.to(device)` from the host, without waiting and without gradients. Tensors already there stay."""
    return contents if device.type == "cpu" else Parcel(contents, device).send()


class Parcel(Generic[Contents]):
    """The host's tensors among `contents`, copied into one buffer for `device`. Any thread may pack it."""

    def __init__(self, contents: Contents, device: torch.device) -> None:
        self.contents: Contents = contents
        self.device = device
        arrays = {id(tensor): tensor.detach().numpy() for tensor in contents.tensors() if tensor.is_cpu}
        self.offsets: dict[int, int] = {}  # bytes, by the tensor's id
        size = 0
        for key, array in arrays.items():
            self.offsets[key] = size
            size += ALIGNMENT * ceil(array.nbytes / ALIGNMENT)
        self.buffer = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        memory = self.buffer.numpy()
        for key, array in arrays.items():
            np.ndarray(array.shape, array.dtype, memory, self.offsets[key])[...] = array

    def send(self) -> Contents:
        """The contents on the device, as views of one buffer."""
        arrived = self.buffer.to(self.device, non_blocking=True)
        by_dtype: dict[torch.dtype, Tensor] = {}

        def on_device(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu:
                return tensor
            if tensor.dtype not in by_dtype:
                by_dtype[tensor.dtype] = arrived.view(tensor.dtype)
            start = self.offsets[id(tensor)] // tensor.itemsize
            return by_dtype[tensor.dtype].as_strided(tensor.shape, tensor.contiguous().stride(), start)

        return self.contents.map(on_device)
