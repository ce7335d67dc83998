"""`range_variant=paper` against inputs and outputs of the authors' own blocks."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from e3nn.o3 import Irreps

from backbones import SCALAR, LayerOutput
from data_lmdb import Structure, collate
from range_e3 import ModelConfig
from range_e3.long_range import Range
from range_e3.long_range.masters.size_gate import SizeGate


@pytest.fixture
def reference(shared):
    with np.load(shared / "data/range-reference/blocks.npz") as file:
        return {name: torch.from_numpy(file[name]) for name in file}


def copy_weights(block, theirs):
    """Their matrices are [out, in] and unscaled."""
    matrices = {
        block.aggregate.query: theirs["agg_Q"].T,
        block.aggregate.key: torch.cat([theirs["agg_K"], theirs["agg_E"]], dim=1).T,
        block.aggregate.value: theirs["agg_V"].T,
        block.aggregate.scores: theirs["agg_a"].reshape(1, -1),
        block.broadcast.query: torch.cat([theirs["bc_Q"], theirs["bc_E"]], dim=1).T,
        block.broadcast.key: theirs["bc_K_head"],
        block.broadcast.value: theirs["bc_V_head"],
        block.broadcast.own_key: (theirs["bc_Q"] + theirs["bc_K_self"]).T,
        block.broadcast.own_value: theirs["bc_V_self"].T,
        block.broadcast.scores: theirs["bc_a"].reshape(1, -1),
        block.hidden: theirs["bc_W1"].T,
        block.output: theirs["bc_W2"].T,
    }
    for module, matrix in matrices.items():
        module.load_state_dict({"weight": matrix / module.scale})
    for norm, side in ((block.master_norm, "agg"), (block.atom_norm, "bc")):
        norm.load_state_dict({name: theirs[f"{side}_norm_{name}"] for name in ("weight", "bias")})


def sized(*sizes):
    return torch.tensor(sizes), torch.zeros(len(sizes), dtype=torch.bool)


def test_the_published_block_is_reproduced(reference):
    config = ModelConfig(range_variant="paper", masters=3, heads=3, master_channels=12)
    atom_range = (int(reference["min_atoms"]), int(reference["max_atoms"]))
    of_the_data = {"mean_neighbours": 20.0, "atom_range": atom_range}
    backbone = SimpleNamespace(layer_irreps=[Irreps("6x0e")] * 2, environment_irreps=[Irreps()] * 2)
    masters = Range(config.block_options, backbone=backbone, cutoff=5.0, **of_the_data).double().requires_grad_(False)
    masters.masters.copy_(reference["masters_initial"])
    masters.gate.load_state_dict({name: reference[f"gate_{name}"] for name in ("p1", "p2", "p3")})
    parts = reference["positions"].split(reference["structure"].bincount().tolist())
    batch = collate([Structure(numbers=np.ones(len(part)), positions=part.numpy()) for part in parts])

    def same(found, expected):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)

    state = masters.start(batch, None, {})
    same(state.encoding, reference["encoding"])
    same(state.gate[batch.structure, :, 0], reference["gate"])
    for layer in range(2):
        theirs = {name.removeprefix(f"layer{layer}_"): value for name, value in reference.items()}
        copy_weights(masters.blocks[str(layer)], theirs)
        features, state = masters.exchange(layer, {}, LayerOutput({SCALAR: theirs["atoms_in"][:, None]}, {}), state)
        same(state.masters, theirs["masters_out"])
        same(features[SCALAR][:, 0], theirs["atoms_out"])


def test_the_gate_is_defined_for_one_size_and_outside_the_training_range():
    gate = SizeGate(2, (10, 20)).requires_grad_(False)
    gate.p1.fill_(-0.5)
    smallest, largest = 0.5**5, 0.5 ** (5 * np.tanh(2))
    assert gate(*sized(3, 10, 20, 90))[:, 1].tolist() == pytest.approx([smallest, smallest, largest, largest])
    gate.smallest = gate.largest = 10
    assert gate(*sized(3, 10)).flatten().tolist() == pytest.approx([1, largest] * 2)
    assert gate.penalty() == 0.5
