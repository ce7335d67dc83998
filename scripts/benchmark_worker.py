"""One contender of benchmark.py, in a process and an environment of its own.

Reads a workload as a line of JSON, runs it once and answers with the seconds that it took. Neighbour search and the
optimiser are left out. Peers pin other versions of e3nn, so each contender imports only what it needs.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import ase.io
import numpy as np
import torch
from ase import Atoms

CUTOFF, ELEMENTS, MEAN_NEIGHBOURS = 5.0, [1, 6, 8], 30.0
Step = Callable[[], Any]


def differentiate(energy: torch.Tensor, forces: torch.Tensor, model: torch.nn.Module) -> None:
    model.zero_grad()
    (energy.square().mean() + forces.square().mean()).backward()


def ours(structures: Sequence[Atoms], training: bool, **options: Any) -> Step:
    from dataclasses import replace

    from data_lmdb import Structure, collate, find_pairs
    from range_e3 import build_model

    model = build_model(ELEMENTS, cutoff=CUTOFF, **options).train(training).requires_grad_(training)
    batch = collate([Structure.from_atoms(atoms) for atoms in structures])
    batch = replace(batch, pairs=find_pairs(batch, CUTOFF))

    def step() -> None:
        energy, forces, _ = model(batch)
        if training:
            differentiate(energy, forces, model)

    return step


def mace_torch(structures: Sequence[Atoms], training: bool, compiled: bool = False) -> Step:
    from mace import data, modules, tools  # first: it sets up the e3nn that it pins
    from mace.calculators import MACECalculator

    # isort: split
    from e3nn import o3

    interaction = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    model = modules.ScaleShiftMACE(
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=3,
        interaction_cls=interaction,
        interaction_cls_first=interaction,
        num_interactions=2,
        num_elements=len(ELEMENTS),
        hidden_irreps=o3.Irreps("128x0e+128x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(len(ELEMENTS)),
        avg_num_neighbors=MEAN_NEIGHBOURS,
        atomic_numbers=ELEMENTS,
        correlation=3,
        gate=torch.nn.functional.silu,
        radial_MLP=[64, 64, 64],
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
        heads=["Default"],
    ).requires_grad_(training)
    if compiled:
        model = MACECalculator(models=model, compile_mode="default", default_dtype="float32").models[0]
    table = tools.AtomicNumberTable(ELEMENTS)
    graphs = [data.AtomicData.from_config(data.config_from_atoms(atoms), table, CUTOFF) for atoms in structures]
    batch = tools.torch_geometric.Batch.from_data_list(graphs).to_dict()

    def step() -> None:
        inputs = batch | {name: batch[name].detach().clone() for name in ("positions", "node_attrs")}
        if compiled:  # as its calculator does
            inputs["positions"].requires_grad_()
            inputs["node_attrs"].requires_grad_()
        result = model(inputs, training=training or compiled)
        if training:
            differentiate(result["energy"], result["forces"], model)

    return step


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # a peer's banners must not reach the pipe
    build = {"range-e3": ours, "mace-torch": mace_torch}[sys.argv[1]]

    @cache
    def prepared(request: str) -> Step:
        workload = json.loads(request)
        atoms = ase.io.read(workload["path"], 0)
        assert isinstance(atoms, Atoms)
        if not workload["periodic"]:
            atoms = Atoms(atoms.numbers, atoms.positions - atoms.positions.mean(0))
        return build([atoms] * workload["copies"], workload["training"], **json.loads(sys.argv[2]))  # type: ignore[operator]

    for request in sys.stdin:
        step = prepared(request)
        started = time.perf_counter()
        step()
        print(time.perf_counter() - started, file=answers, flush=True)


if __name__ == "__main__":
    main()
