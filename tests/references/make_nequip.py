"""Make nequip.json: tiny random models of the nequip package, their results, and their weights under our names.

Run it in an environment that has nequip 0.19.1. It imports nothing of this project.

The two networks are the same functions, but for how the weights are scaled and three choices:

- nequip's self-connection multiplies a learned embedding of the element, and ours its one-hot vector.
- nequip has no self-connection in the first layer, so ours gets zero weights there.
- We leave out the irreps that cannot reach the energy, with their paths and gates. So does `useful` below.

The harmonics are those of opposite vectors. That is an inversion, which leaves the energy as it is.
"""

import json
from pathlib import Path

import numpy as np
import torch
from ase.build import molecule
from e3nn.o3 import Irrep
from nequip.data import from_ase
from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform
from nequip.model import NequIPGNNModel
from nequip.utils.global_state import set_global_state

SYMBOLS, CUTOFF, NEIGHBOURS, CHANNELS, WIDTH = ["H", "C", "O"], 3.0, 20.0, 2, 4
CASES = {  # a pseudoscalar needs six layers to arise and to reach the energy
    "default": {"layers": 4, "degree": 2, "parity": False, "boost": 2.0},
    "parity": {"layers": 4, "degree": 2, "parity": True, "boost": 2.0},
    "pseudoscalars": {"layers": 6, "degree": 1, "parity": True, "boost": 2.7},
}
SCALAR = Irrep("0e")


def unit_variance_gain(function):
    z, weights = np.polynomial.hermite_e.hermegauss(200)
    return (weights @ function(z) ** 2 / weights.sum()) ** -0.5


SILU_GAIN, TANH_GAIN = unit_variance_gain(lambda z: z / (1 + np.exp(-z))), unit_variance_gain(np.tanh)


def paths_of(conv):
    """(source, edge degree, target) in the order of the radial network's outputs."""
    product = conv.tp_scatter.tp
    return [
        (product.irreps_in1[step.i_in1].ir, product.irreps_in2[step.i_in2].ir.l, product.irreps_out[step.i_out].ir)
        for step in product.instructions
    ]


def useful(layers):
    """The irreps before each layer and after the last, as far as they reach the energy."""
    irreps = [[SCALAR]]
    for layer in reversed(layers):
        irreps.insert(0, sorted({source for source, _, target in paths_of(layer.conv) if target in irreps[0]}))
    return irreps


def by_irrep(module):
    """The weights of an e3nn `Linear` or `FullyConnectedTensorProduct`."""
    return {module.irreps_out[step.i_out].ir: view for _, step, view in module.weight_views(yield_instruction=True)}


def blocks(matrix, numbers, axis):
    """Some of a matrix's blocks of CHANNELS rows or columns."""
    return torch.cat([matrix.narrow(axis, number * CHANNELS, CHANNELS) for number in numbers], axis)


def feature_ratios(gate):
    """Their features over ours. e3nn estimates an activation's gain from random samples, and ours is exact."""
    ratios = {}
    for (_, irrep), activation in zip(gate.irreps_scalars, gate.act_scalars.acts, strict=True):
        ratios[irrep] = activation.cst / (SILU_GAIN if irrep == SCALAR else TANH_GAIN)
    return ratios | {irrep: ratios[SCALAR] for _, irrep in gate.irreps_gated}


def layer_weights(layer, sources, targets, ratios, embedding):
    conv, theirs = layer.conv, paths_of(layer.conv)
    ours = sorted(path for path in theirs if path[2] in targets)
    gated = [irrep for _, irrep in layer.equivariant_nonlin.irreps_gated]
    scalar_columns = [0] + [1 + gated.index(irrep) for irrep in targets if irrep.l > 0]  # the scalars, then the gates

    def columns(matrix, irrep):
        return blocks(matrix, scalar_columns, 1) if irrep == SCALAR else matrix

    # Their basis is 2 / cutoff² where ours is 1 / 2 times sin(n π u) / u, and their gain after a SiLU is √2.
    first, second, last = (linear.weight for linear in conv.edge_mlp.mlp[::2])
    weights = {
        "interaction.radial.0": first * 4 / CUTOFF**2,
        "interaction.radial.2": second * 2**0.5 / SILU_GAIN,
        "interaction.radial.4": blocks(last, map(theirs.index, ours), 1) * 2**0.5 / SILU_GAIN,
    }
    for irrep in sources:
        weights[f"interaction.before.maps.{irrep}"] = by_irrep(conv.linear_1)[irrep] * ratios[irrep]
    for irrep in targets:
        arriving = [path for path in theirs if path[2] == irrep]
        order = [arriving.index(path) for path in ours if path[2] == irrep]
        after = columns(blocks(by_irrep(conv.linear_2)[irrep], order, 0), irrep)
        weights[f"interaction.after.maps.{irrep}"] = after
        if irrep not in sources:
            continue
        skip = torch.zeros(len(SYMBOLS) * CHANNELS, after.shape[1])
        if conv.sc is not None:  # they divide by √(channels × embedding), and we by √(channels × elements)
            of_elements = torch.einsum("uvw,ev->euw", by_irrep(conv.sc)[irrep], embedding).flatten(0, 1)
            skip = columns(of_elements, irrep) * ratios[irrep] * (len(SYMBOLS) / CHANNELS) ** 0.5
        weights[f"skip.linear.maps.{irrep}"] = skip
    return weights


def our_weights(network):
    embedding = network.type_embed.embed_module.weight
    layers = [module for name, module in network.named_children() if name.endswith("_convnet")]
    irreps, ratios = useful(layers), {SCALAR: 1.0}
    weights = {"embedding": embedding[:, None] * len(SYMBOLS) ** 0.5}
    for number, layer in enumerate(layers):
        found = layer_weights(layer, irreps[number], irreps[number + 1], ratios, embedding)
        weights |= {f"layers.{number}.{name}": weight for name, weight in found.items()}
        ratios = feature_ratios(layer.equivariant_nonlin)
    weights["output"] = network.per_atom_energy_readout.mlp_module.mlp[0].weight * ratios[SCALAR]
    return {f"{name}.weight": weight.detach().numpy() for name, weight in weights.items()}


def main():
    set_global_state()
    atoms = molecule("CH3CH2OH", cell=[[4.6, 0, 0], [0.5, 3.4, 0], [0.3, -0.4, 2.9]], pbc=True)
    atoms.rattle(0.05, seed=0)
    structure = {"numbers": atoms.numbers.tolist(), "positions": atoms.positions.tolist(), "cell": atoms.cell.tolist()}
    models = {}
    for name, case in CASES.items():
        model = NequIPGNNModel(
            seed=0,
            model_dtype="float64",
            type_names=SYMBOLS,
            r_max=CUTOFF,
            num_layers=case["layers"],
            l_max=case["degree"],
            parity=case["parity"],
            num_features=CHANNELS,
            radial_mlp_depth=2,
            radial_mlp_width=WIDTH,
            avg_num_neighbors=NEIGHBOURS,
            per_type_energy_scales=1.0,
            per_type_energy_shifts=0.0,
        )
        with torch.no_grad():  # as they start, messages are so weak that long paths would hardly count
            for key, weight in model.named_parameters():
                if "edge_mlp" in key:
                    weight *= case["boost"]
        data = ChemicalSpeciesToAtomTypeMapper(SYMBOLS, {symbol: symbol for symbol in SYMBOLS})(from_ase(atoms))
        results = model(NeighborListTransform(r_max=CUTOFF)(data))
        options = {"cutoff": CUTOFF, "channels": CHANNELS, "radial_widths": [WIDTH, WIDTH], "parity": case["parity"]}
        options |= {"layers": case["layers"], "hidden_degree": case["degree"], "edge_degree": case["degree"]}
        weights = {key: weight.tolist() for key, weight in our_weights(model.model.func).items()}
        expected = {key: results[key].squeeze().tolist() for key in ("total_energy", "forces", "stress")}
        models[name] = {"options": options, "weights": weights} | expected
    Path(__file__).with_name("nequip.json").write_text(json.dumps({"structure": structure, "models": models}) + "\n")


if __name__ == "__main__":
    main()
