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
    first, *later = (type(block).__name__ for block in model.interactions)
    extras = sorted(dict(model.named_children()).keys() - PARTS)
    faults = {
        f"is a {type(model).__name__}": type(model).__name__ not in ("MACE", "ScaleShiftMACE"),
        f"has the blocks {', '.join([first, *later])}": first not in (FIRST_PLAIN, RESIDUAL) or set(later) - {RESIDUAL},
        "has several heads (pick one with mace_select_head)": len(getattr(model, "heads", [0])) > 1,
        f"has the extra parts {', '.join(extras)}": bool(extras),
        "lacks a readout for each layer": len(model.readouts) != len(model.interactions),
        "shares its products among elements": any(getattr(p, "use_agnostic_product", False) for p in model.products),
        "has a distance transform": hasattr(model.radial_embedding, "distance_transform"),
        "has no Bessel basis": type(model.radial_embedding.bessel_fn).__name__ != "BesselBasis",
        "has cuEquivariance layers (convert it to e3nn)": "cuequivariance"
        in type(model.node_embedding.linear).__module__,
    }
    if found := [fault for fault, present in faults.items() if present]:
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
    one = torch.ones(1)
    return float(activation(one) / torch.nn.functional.silu(one))


def layer_arrays(block: Any, product: Any, readout: Any) -> Arrays:
    from e3nn import o3

    arrays = linear("before", block.linear_up) | element_linear("skip", block.skip_tp) | linear("mix", product.linear)
    arrays |= {name: matrix / block.avg_num_neighbors for name, matrix in linear("after", block.linear).items()}
    gain = 1.0  # of the activation before a layer, so that the arrays go with a plain SiLU
    for number, dense in enumerate(block.conv_tp_weights):
        scale = (dense.h_in * dense.var_in / (1 if dense.act else dense.var_out)) ** -0.5
        arrays[f"radial/{number}"] = dense.weight * scale * gain
        gain = silu_gain(dense.act) * dense.var_out**0.5 if dense.act else 1.0
    convolution = block.conv_tp
    for number, step in enumerate(convolution.instructions):
        irreps = (
            convolution.irreps_in1[step.i_in1],
            convolution.irreps_in2[step.i_in2],
            convolution.irreps_out[step.i_out],
        )
        arrays[f"path/{number}"] = o3.wigner_3j(*(irrep.ir.l for irrep in irreps)) * step.path_weight
    for degree, contraction in enumerate(product.symmetric_contractions.contractions):
        for order, weight in enumerate([contraction.weights_max, *contraction.weights][::-1], start=1):
            arrays[f"U/{degree}/{order}"] = getattr(contraction, f"U_matrix_{order}")
            arrays[f"contraction/{degree}/{order}"] = weight
    if hasattr(readout, "linear"):
        return arrays | linear("readout/0", readout.linear)
    last = linear("readout/1", readout.linear_2)["readout/1/0"] * silu_gain(readout.non_linearity.acts[0])
    return arrays | linear("readout/0", readout.linear_1) | {"readout/1/0": last}


def probe(model: Any) -> Arrays:
    """A rattled lattice of every element, with mace-torch's own energy and forces, for the import to match."""
    from ase import Atoms
    from mace.calculators import MACECalculator

    count, random = max(len(model.atomic_numbers), 27), np.random.default_rng(0)
    side = int(np.ceil(count ** (1 / 3) - 1e-9))
    positions = 1.9 * np.array(list(np.ndindex(side, side, side)))[:count] + random.uniform(-0.35, 0.35, (count, 3))
    atoms = Atoms(random.permutation(np.resize(model.atomic_numbers.numpy(), count)), positions)
    atoms.calc = MACECalculator(models=model, default_dtype="float64")
    found = {"numbers": atoms.numbers, "positions": positions, "forces": atoms.get_forces()}
    return {f"probe/{name}": value for name, value in (found | {"energy": atoms.get_potential_energy()}).items()}


def export(model: Any) -> Arrays:
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    torch.set_default_dtype(torch.float64)
    model = model.double().requires_grad_(False)
    arrays = linear("embedding", model.node_embedding.linear)
    for layer, parts in enumerate(zip(model.interactions, model.products, model.readouts, strict=True)):
        arrays |= {f"layer{layer}/{name}": value for name, value in layer_arrays(*parts).items()}
    scaling = getattr(model, "scale_shift", None)
    facts = {
        "format_version": FORMAT_VERSION,
        "dtype": dtype,
        "elements": model.atomic_numbers.tolist(),
        "reference_energies": (
            model.atomic_energies_fn.atomic_energies.flatten() + getattr(scaling, "shift", 0)
        ).tolist(),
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
