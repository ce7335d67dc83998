"""Count what a GPU would run for the reference MACE on a box of water. It needs no GPU.

The model runs on torch's meta device, whose tensors have shapes but no values. An operator is one Triton launch, or a
call below autograd that is neither a view nor a bare allocation. Traffic is the size of the tensors that operators read
and write. The peak is the most memory that a call holds beyond the weights, the optimiser's state and the batch.
"""

import argparse
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

import range_e3
from backbones.kernels.backends.triton.runtime import TritonFunction
from backbones.kernels.torch_private import DispatchMode, is_in_place, storage_id, tensors_in
from data_lmdb import Batch, Structure, collate
from range_e3.model.force_field import ForceField
from range_e3.report.tables import text_table
from range_e3.testing.structures import water_box
from range_e3.training import TrainConfig
from range_e3.training.optimisers.soap import REFRESH_STEPS, Soap
from range_e3.training.trainer import Trainer

MODELS: dict[str, dict[str, Any]] = {
    "local": {"long_range": "none"},
    "masters": {"masters": 3, "heads": 8, "master_channels": 128, "master_degree": 2},
}
PATHS = {"default": True, "plain torch": False}  # whether kernels are fused
TRITON = "Triton launch"


class Count(DispatchMode):
    """The work of the code that runs within `counted`."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()  # by name
        self.traffic = 0  # bytes
        self.peak = 0  # bytes
        self._held: dict[int, int] = {}  # the bytes of each block of memory that is still in use

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operation(*arguments, **options or {})
        name = operation.overloadpacket.__name__
        read, written = tensors_in((arguments, options)), tensors_in(result)
        old_blocks = {storage_id(tensor) for tensor in read}
        new = [tensor for tensor in written if storage_id(tensor) not in old_blocks]
        for tensor in new:
            self._hold(tensor)

        is_view = bool(written) and not new and not is_in_place(operation)
        if is_view or "empty" in name:
            return result
        takes_only_the_type = name.startswith("new_") or name.endswith("_like")
        self.add(name, written if takes_only_the_type else read + written)
        return result

    def add(self, name: str, tensors: Sequence[Tensor]) -> None:
        """One operator, which reads or writes each of the `tensors`."""
        self.operators[name] += 1
        # An expanded tensor has more elements than its memory.
        self.traffic += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)

    def _hold(self, tensor: Tensor) -> None:
        block, storage = storage_id(tensor), tensor.untyped_storage()
        if block not in self._held:
            self._held[block] = storage.nbytes()
            weakref.finalize(storage, self._held.pop, block)
            self.peak = max(self.peak, sum(self._held.values()))


@contextmanager
def counted() -> Iterator[Count]:
    """Count torch's operators, and Triton's launches, which torch does not see."""
    count = Count()

    def launch(function: TritonFunction, grid: Any, arguments: Sequence[Any], warps: int) -> None:
        distinct = {id(tensor): tensor for tensor in tensors_in(arguments)}
        count.add(TRITON, list(distinct.values()))

    with patch.object(TritonFunction, "launch", launch), count:
        yield count


def count_call(call: Callable[[Batch], Any], batch: Batch) -> Count:
    """On a new copy of `batch`, so that nothing which is kept for a batch comes free."""
    moved = batch.to("meta")
    with counted() as count:
        call(moved)
    return count


def count_inference(model: ForceField, batch: Batch) -> Count:
    """Of the energy and forces, from the frozen model."""
    frozen = range_e3.freeze(model).to("meta")
    frozen(batch.to("meta"))  # the first call copies constants to the device
    return count_call(frozen, batch)


def count_training(model: ForceField, batch: Batch) -> tuple[Count, Count]:
    """Of an ordinary step, and of one that refreshes SOAP's bases. This moves `model` to the meta device."""
    trainer = Trainer(model.to("meta"), TrainConfig(), total_steps=1000)

    def step(batch: Batch) -> None:
        """`Trainer.step`, without looking at the values that it fetches."""
        loss, gradient = trainer.gradient([batch])
        torch.stack([loss, trainer.clip(gradient)]).clone()  # the clone stands for the copy to the host
        trainer.update(gradient)

    step(batch.to("meta"))  # the first step sets the optimiser up
    assert isinstance(trainer.optimizer, Soap)
    trainer.optimizer.steps = 2 * REFRESH_STEPS - 2
    return count_call(step, batch), count_call(step, batch)


def count_model(name: str, path: str, molecules_per_side: int = 4) -> dict[str, Count]:
    """By workload, for one of the `MODELS` on one of the `PATHS`. The neighbour search is not counted."""
    model = range_e3.build_model([1, 6, 8], cutoff=5.0, fused=PATHS[path], **MODELS[name])
    box = water_box(molecules_per_side)
    labelled = replace(Structure.from_atoms(box), energy=0.0, forces=np.zeros((len(box), 3)))
    batch = model.ready(collate([labelled]))
    inference = count_inference(model, batch)
    ordinary, refreshing = count_training(model, batch)
    return {"inference": inference, "training step": ordinary, "step with a refresh": refreshing}


def totals_table(counts: dict[str, dict[str, Count]]) -> str:
    """A row for each contender and workload, and one for the mean of the steps between two refreshes."""
    rows = [["", "operators", "traffic (GB)", "peak (MB)"]]
    for contender, by_workload in counts.items():
        figures = {
            workload: np.array([count.operators.total(), count.traffic / 1e9, count.peak / 1e6])
            for workload, count in by_workload.items()
        }
        steps = [figures["step with a refresh"]] + [figures["training step"]] * (REFRESH_STEPS - 1)
        operators, traffic, _ = np.mean(steps, axis=0)
        _, _, peak = np.max(steps, axis=0)
        figures[f"mean of {REFRESH_STEPS} steps"] = np.array([operators, traffic, peak])
        for workload, (operators, traffic, peak) in figures.items():
            rows.append([f"{contender}: {workload}", f"{operators:,.0f}", f"{traffic:.2f}", f"{peak:,.0f}"])
    return text_table(rows)


def operators_table(contender: str, by_workload: dict[str, Count]) -> str:
    """How often each operator runs in each workload."""
    everywhere: Counter[str] = sum((count.operators for count in by_workload.values()), Counter())
    rows = [[contender, *by_workload]]
    for name, _ in everywhere.most_common():
        rows.append([name, *(str(count.operators[name]) for count in by_workload.values())])
    return text_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--side", type=int, default=4, choices=range(1, 21), metavar="N", help="the box has N³ waters")
    parser.add_argument("--by-operator", action="store_true", help="also list how often each operator runs")
    options = parser.parse_args()

    counts = {}
    for name in options.models:
        for path in options.paths:
            counts[f"{name}, {path}"] = count_model(name, path, options.side)
    print(totals_table(counts))
    if options.by_operator:
        for contender, by_workload in counts.items():
            print(f"\n{operators_table(contender, by_workload)}")


if __name__ == "__main__":
    main()
