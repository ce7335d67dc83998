"""Make the next batches ready for a device on another thread, while the current one is in use."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from data_lmdb.batch import Batch
from data_lmdb.upload import Parcel

AHEAD = 2  # batches


def prefetch(batches: Iterator[Batch], device: torch.device) -> Generator[tuple[Batch, Batch], None, None]:
    """Each batch, and its copy on the device. An error comes in its turn. Closing the generator ends the thread."""

    def pack_next() -> Parcel[Batch] | None:
        batch = next(batches, None)
        return None if batch is None else Parcel(batch, device)

    parcel = pack_next()  # on this thread, since the first batch may fork workers
    # A new thread would pin its memory through the first GPU, whichever this process uses.
    gpu = -1  # none
    if device.type == "cuda":
        gpu = torch.cuda.current_device() if device.index is None else device.index
    packer = ThreadPoolExecutor(1, "prefetch", initializer=torch.cuda.set_device, initargs=(gpu,))
    try:
        coming = deque(packer.submit(pack_next) for _ in range(AHEAD))
        while parcel is not None:
            yield parcel.contents, parcel.send()
            parcel = coming.popleft().result()
            coming.append(packer.submit(pack_next))
    finally:
        packer.shutdown(cancel_futures=True)
