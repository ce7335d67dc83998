"""Write a trained mace-torch model as plain arrays, for `range-e3 import-mace`.

Run it with the Python of your MACE environment; it needs nothing of range-e3. Opening a MACE model runs the code in
its pickle, so export only files that you trust.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

FORMAT_VERSION = 1
FIRST_PLAIN, RESIDUAL = "RealAgnosticInteractionBlock", "RealAgnosticResidualInteractionBlock"
PARTS = {"node_embedding", "radial_embedding", "spherical_harmonics", "atomic_energies_fn", "scale_shift"}
PARTS |= {"interactions", "products", "readouts"}
Arrays = dict[str, Any]


def require_standard(model: Any) -> None:
    """Exit with every way in which the model differs from the MACE that range-e3 has."""
    first, *later = (type(block).__name__ for block in model.interactions)
    extras = sorted(dict(model.named_children()).keys() - PARTS)
    has_standard_blocks = first in (FIRST_PLAIN, RESIDUAL) and set(later) <= {RESIDUAL}
    embedding_module = type(model.node_embedding.linear).__module__
    faults = {
        f"is a {type(model).__name__}": type(model).__name__ not in ("MACE", "ScaleShiftMACE"),
        f"has the blocks {', '.join([first, *later])}": not has_standard_blocks,
        "has several heads (pick one with mace_select_head)": len(getattr(model, "heads", [0])) > 1,
        f"has the extra parts {', '.join(extras)}": bool(extras),
        "lacks a readout for each layer": len(model.readouts) != len(model.interactions),
        "shares its products among elements": any(getattr(p, "use_agnostic_product", False) for p in model.products),
        "has a distance transform": hasattr(model.radial_embedding, "distance_transform"),
        "has no Bessel basis": type(model.radial_embedding.bessel_fn).__name__ != "BesselBasis",
        "has cuEquivariance layers (convert it to e3nn)": "cuequivariance" in embedding_module,
    }
    found = [fault for fault, present in faults.items() if present]
    if found:
        sys.exit(f"error: only the standard MACE can be exported, but this model {' and '.join(found)}.")


def linear(name: str, module: Any) -> Arrays:
    """For each degree, the matrix [inputs, outputs] that acts on the channels, with its normalisation."""
    blocks: dict[int, list[torch.Tensor]] = {}
    for step, weight in zip(module.instructions, module.weight_views(), strict=True):
        blocks.setdefault(module.irreps_out[step.i_out].ir.l, []).append(weight * step.path_weight)
    return {f"{name}/{degree}": torch.cat(parts) for degree, parts in blocks.items()}


def element_linear(name: str, module: Any) -> Arrays:
    """For each degree, [elements, inputs, outputs]."""
    irreps = [module.irreps_out[step.i_out].ir for step in module.instructions]
    return {
        f"{name}/{irrep.l}": weight.transpose(0, 1) * step.path_weight / irrep.dim**0.5
        for irrep, step, weight in zip(irreps, module.instructions, module.weight_views(), strict=True)
    }


def silu_gain(activation: Any) -> float:
    """c in activation(x) = c SiLU(x), which e3nn chooses to keep the second moment."""
    one = torch.ones(1)
    return float(activation(one) / torch.nn.functional.silu(one))


def radial_arrays(network: Any) -> Arrays:
    """Each layer's matrix, with e3nn's normalisation and the gain of the activation before it folded in."""
    arrays = {}
    gain = 1.0
    for number, dense in enumerate(network):
        variance = dense.h_in * dense.var_in
        if not dense.act:
            variance /= dense.var_out
        arrays[f"radial/{number}"] = dense.weight * variance**-0.5 * gain
        gain = silu_gain(dense.act) * dense.var_out**0.5 if dense.act else 1.0
    return arrays


def path_arrays(convolution: Any) -> Arrays:
    """Each path's Clebsch-Gordan coefficients, with its normalisation."""
    from e3nn import o3

    arrays = {}
    for number, step in enumerate(convolution.instructions):
        feature_degree = convolution.irreps_in1[step.i_in1].ir.l
        edge_degree = convolution.irreps_in2[step.i_in2].ir.l
        output_degree = convolution.irreps_out[step.i_out].ir.l
        arrays[f"path/{number}"] = o3.wigner_3j(feature_degree, edge_degree, output_degree) * step.path_weight
    return arrays


def contraction_arrays(product: Any) -> Arrays:
    """The basis U and the weights, for each degree of the output and each number of factors."""
    arrays = {}
    for degree, contraction in enumerate(product.symmetric_contractions.contractions):
        by_falling_order = [contraction.weights_max, *contraction.weights]
        for order, weight in enumerate(reversed(by_falling_order), start=1):
            arrays[f"U/{degree}/{order}"] = getattr(contraction, f"U_matrix_{order}")
            arrays[f"contraction/{degree}/{order}"] = weight
    return arrays


def readout_arrays(readout: Any) -> Arrays:
    """One matrix, or two for the last layer."""
    if hasattr(readout, "linear"):
        return linear("readout/0", readout.linear)
    arrays = linear("readout/0", readout.linear_1) | linear("readout/1", readout.linear_2)
    arrays["readout/1/0"] *= silu_gain(readout.non_linearity.acts[0])
    return arrays


def layer_arrays(block: Any, product: Any, readout: Any) -> Arrays:
    """All of one layer: mace-torch's interaction `block`, its `product` basis and its `readout`."""
    arrays = linear("before", block.linear_up) | element_linear("skip", block.skip_tp) | linear("mix", product.linear)
    arrays |= {name: matrix / block.avg_num_neighbors for name, matrix in linear("after", block.linear).items()}
    arrays |= radial_arrays(block.conv_tp_weights) | path_arrays(block.conv_tp)
    return arrays | contraction_arrays(product) | readout_arrays(readout)


def probe(model: Any) -> Arrays:
    """A rattled lattice of every element, with mace-torch's own energy and forces, for the import to match."""
    from ase import Atoms
    from mace.calculators import MACECalculator

    count = max(len(model.atomic_numbers), 27)
    side = int(np.ceil(count ** (1 / 3) - 1e-9))
    sites = np.array(list(np.ndindex(side, side, side)))[:count]
    generator = np.random.default_rng(0)
    positions = 1.9 * sites + generator.uniform(-0.35, 0.35, (count, 3))
    numbers = generator.permutation(np.resize(model.atomic_numbers.numpy(), count))
    atoms = Atoms(numbers, positions, calculator=MACECalculator(models=model, default_dtype="float64"))
    return {
        "probe/numbers": atoms.numbers,
        "probe/positions": positions,
        "probe/forces": atoms.get_forces(),
        "probe/energy": atoms.get_potential_energy(),
    }


def export(model: Any) -> Arrays:
    """The weights in float64, the probe, and the other facts as JSON."""
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    torch.set_default_dtype(torch.float64)
    model = model.double().requires_grad_(False)
    arrays = linear("embedding", model.node_embedding.linear)
    for layer, parts in enumerate(zip(model.interactions, model.products, model.readouts, strict=True)):
        arrays |= {f"layer{layer}/{name}": value for name, value in layer_arrays(*parts).items()}
    scaling = getattr(model, "scale_shift", None)
    reference_energies = model.atomic_energies_fn.atomic_energies.flatten() + getattr(scaling, "shift", 0)
    facts = {
        "format_version": FORMAT_VERSION,
        "dtype": dtype,
        "elements": model.atomic_numbers.tolist(),
        "reference_energies": reference_energies.tolist(),
        "energy_scale": float(getattr(scaling, "scale", 1)),
        "mean_neighbours": float(model.interactions[0].avg_num_neighbors),
        "cutoff": float(model.r_max),
        "envelope_power": int(model.radial_embedding.cutoff_fn.p),
        "layers": len(model.interactions),
        "first_residual": type(model.interactions[0]).__name__ == RESIDUAL,
    }
    return {name: np.asarray(value) for name, value in (arrays | probe(model)).items()} | {"facts": json.dumps(facts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a .model file of mace-torch, not the _compiled one")
    parser.add_argument("out", type=Path, help="the .npz file to write")
    arguments = parser.parse_args()
    if not arguments.model.is_file() or arguments.out.exists():
        parser.error(f"{arguments.model} must be a file, and {arguments.out} must not exist yet")
    try:
        import mace  # noqa: F401 (it sets up the e3nn that the pickle needs)
    except ImportError:
        sys.exit("error: mace-torch is not installed here. Run this with the Python of your MACE environment.")
    model = torch.load(arguments.model, map_location="cpu", weights_only=False)
    if isinstance(model, torch.jit.ScriptModule) or not hasattr(model, "interactions"):
        sys.exit(f"error: {arguments.model} is a checkpoint or a compiled model. Give the plain .model file.")
    require_standard(model)
    arrays = export(model)
    with arguments.out.open("xb") as file:
        np.savez_compressed(file, **arrays)


if __name__ == "__main__":
    main()
