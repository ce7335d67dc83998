"""Copy the next batch to a GPU on a side stream while the current one is in use."""

from collections.abc import Iterator

import torch
from torch import Tensor

from data_lmdb.batch import Batch


def prefetch(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """The same batches on a CUDA device, each ready for use on its current stream."""
    side = torch.cuda.Stream(device)

    def start_copy() -> Batch | None:
        batch = next(batches, None)
        if batch is None:
            return None
        with torch.cuda.stream(side):
            return batch.map(lambda tensor: tensor.pin_memory().to(device, non_blocking=True))

    def hand_over(tensor: Tensor) -> Tensor:
        # Otherwise the allocator could give this memory to the next copy while kernels still read it.
        tensor.record_stream(torch.cuda.current_stream(device))
        return tensor

    coming = start_copy()
    while coming is not None:
        torch.cuda.current_stream(device).wait_stream(side)
        ready = coming.map(hand_over)
        coming = start_copy()
        yield ready
