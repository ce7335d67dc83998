"""Write a trained mace-torch model as plain arrays, for `range-e3 import-mace`.

This file is run by the Python of your MACE environment, and needs nothing of range-e3. Opening a MACE model runs the
code in its pickle, so export only files that you trust.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.data import covalent_radii

FORMAT_VERSION = 2
Arrays = dict[str, Any]


class BlockKind(NamedTuple):
    """What one of mace-torch's interaction blocks is, in the options of range-e3."""

    interaction: str
    residual: bool


BLOCKS = {
    "RealAgnosticInteractionBlock": BlockKind("mean", residual=False),
    "RealAgnosticResidualInteractionBlock": BlockKind("mean", residual=True),
    "RealAgnosticDensityInteractionBlock": BlockKind("density", residual=False),
    "RealAgnosticDensityResidualInteractionBlock": BlockKind("density", residual=True),
    "RealAgnosticResidualNonLinearInteractionBlock": BlockKind("nonlinear", residual=True),
}
PARTS = {"node_embedding", "radial_embedding", "spherical_harmonics", "atomic_energies_fn", "scale_shift"}
PARTS |= {"interactions", "products", "readouts", "pair_repulsion_fn"}
ROUNDING = 5e-7  # a constant that is off by less was rounded to float32, and not trained


def class_name(module: Any) -> str:
    """The name of its class."""
    return type(module).__name__


def require_known_architecture(model: Any) -> None:
    """Exit with every way in which the model differs from the MACEs that range-e3 has."""
    faults = faults_of_layers(model) | faults_of_pairs(model)
    found = [fault for fault, present in faults.items() if present]
    if found:
        sys.exit(f"error: range-e3 cannot import this model, which {' and '.join(found)}.")


def faults_of_layers(model: Any) -> dict[str, bool]:
    """Each with whether the model has it."""
    blocks = [class_name(block) for block in model.interactions]
    readouts = [class_name(readout) for readout in model.readouts]
    usual_readouts = ["LinearReadoutBlock"] * (len(blocks) - 1) + ["NonLinearReadoutBlock"]
    extras = sorted(dict(model.named_children()).keys() - PARTS)
    embedding_module = type(model.node_embedding.linear).__module__
    return {
        f"is a {class_name(model)}": class_name(model) not in ("MACE", "ScaleShiftMACE"),
        f"has the blocks {', '.join(blocks)}": not are_known_blocks(blocks),
        f"has the readouts {', '.join(readouts)}": readouts != usual_readouts,
        f"has the extra parts {', '.join(extras)}": bool(extras),
        "ignores parity (use_so3)": getattr(model, "use_so3", False),
        "has cuEquivariance layers (convert it to e3nn)": "cuequivariance" in embedding_module,
    }


def are_known_blocks(names: list[str]) -> bool:
    """All must be of one kind, and all after the first must be residual."""
    if not BLOCKS.keys() >= set(names):
        return False
    first, *later = (BLOCKS[name] for name in names)
    return set(later) <= {BlockKind(first.interaction, residual=True)}


def faults_of_pairs(model: Any) -> dict[str, bool]:
    """Each with whether the model has it. With the last two, mace-torch's energy jumps at the cutoff."""
    radial = model.radial_embedding
    transform = getattr(radial, "distance_transform", None)
    is_agnesi = class_name(transform) == "AgnesiTransform"
    zbl = getattr(model, "pair_repulsion_fn", None)
    zbl_reach = 2 * covalent_radii[model.atomic_numbers.tolist()].max()
    is_nonlinear = any(hasattr(block, "source_embedding") for block in model.interactions)
    return {
        f"has a {class_name(radial.bessel_fn)}": class_name(radial.bessel_fn) != "BesselBasis",
        f"has a {class_name(transform)}": transform is not None and not is_agnesi,
        "has trained Agnesi parameters": is_agnesi and differs(transform, a=1.0805, q=0.9183, p=4.5791),
        "has trained ZBL parameters": zbl is not None and differs(zbl, a_exp=0.3, a_prefactor=0.4543),
        "has a ZBL repulsion that reaches past its cutoff": zbl is not None and zbl_reach > float(model.r_max),
        "has nonlinear blocks with apply_cutoff": is_nonlinear and not has_late_envelope(model),
    }


def differs(module: Any, **usual: float) -> bool:
    """Whether any of these attributes has another value."""
    return any(abs(float(getattr(module, name)) / value - 1) > ROUNDING for name, value in usual.items())


def has_late_envelope(model: Any) -> bool:
    """Older models have no `apply_cutoff`, and always apply it to the basis."""
    return not getattr(model.radial_embedding, "apply_cutoff", True)


def head_names(model: Any) -> list[str]:
    """Older models have no `heads`, and mace-torch calls their only one so."""
    return list(getattr(model, "heads", ["Default"]))


def chosen_head(model: Any, name: str | None) -> int:
    """Its position among the model's heads."""
    names = head_names(model)
    if name is None and len(names) == 1:
        return 0
    if name not in names:
        problem = "several heads" if name is None else f"no head {name}"
        sys.exit(f"error: this model has {problem}. Give --head with one of {', '.join(names)}.")
    return names.index(name)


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


def radial_arrays(name: str, network: Any) -> Arrays:
    """Each layer's matrix, with e3nn's normalisation and the gain of the activation before it folded in."""
    arrays = {}
    gain = 1.0
    for number, dense in enumerate(network):
        variance = dense.h_in * dense.var_in
        if not dense.act:
            variance /= dense.var_out
        arrays[f"{name}/{number}"] = dense.weight * variance**-0.5 * gain
        gain = silu_gain(dense.act) * dense.var_out**0.5 if dense.act else 1.0
    return arrays


def element_radial_arrays(name: str, network: Any, block: Any) -> Arrays:
    """A network of the nonlinear `block`. Its first layer reads the basis and an embedding of each of the two elements.

    Those are linear in the one-hot vectors, so each amounts to a bias for every element.
    """
    arrays = {}
    denses = [module for module in network.net if isinstance(module, torch.nn.Linear)]
    norms = [module for module in network.net if isinstance(module, torch.nn.LayerNorm)]
    for number, dense in enumerate(denses):
        arrays[f"{number}"], arrays[f"bias/{number}"] = dense.weight.T, dense.bias
    for number, norm in enumerate(norms, start=1):
        arrays[f"norm_weight/{number}"], arrays[f"norm_bias/{number}"] = norm.weight, norm.bias

    (sender,) = linear("", block.source_embedding).values()  # [elements, width]
    (receiver,) = linear("", block.target_embedding).values()
    width = sender.shape[1]
    of_basis, of_sender, of_receiver = arrays["0"].tensor_split([-2 * width, -width])
    arrays |= {"0": of_basis, "sender": sender @ of_sender, "receiver": receiver @ of_receiver}
    return {f"{name}/{key}": value for key, value in arrays.items()}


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


def readout_arrays(readout: Any, head: int) -> Arrays:
    """One matrix, or two for the last layer. Each head has one output, and its own slice of the hidden channels."""
    if hasattr(readout, "linear"):
        (matrix,) = linear("", readout.linear).values()
        return {"readout/0/0": matrix[:, [head]]}
    (first,) = linear("", readout.linear_1).values()
    (second,) = linear("", readout.linear_2).values()
    hidden, heads = second.shape
    own = torch.arange(hidden).chunk(heads)[head]
    gain = silu_gain(readout.non_linearity.acts[0])
    return {"readout/0/0": first[:, own], "readout/1/0": second[own][:, [head]] * gain}


def interaction_arrays(block: Any) -> Arrays:
    """Of a block that divides its messages by the mean number of neighbours, or by a density."""
    arrays = element_linear("skip", block.skip_tp) | radial_arrays("radial", block.conv_tp_weights)
    after = linear("after", block.linear)
    if hasattr(block, "density_fn"):
        return arrays | after | radial_arrays("density", block.density_fn)
    return arrays | {name: matrix / block.avg_num_neighbors for name, matrix in after.items()}


def nonlinear_interaction_arrays(block: Any) -> Arrays:
    """The gains of its gate are folded into the matrices after it. A gate of ones shows them, scalars first."""
    arrays = linear("skip", block.skip_tp) | linear("after", block.linear_1) | linear("own", block.linear_res)
    arrays |= element_radial_arrays("radial", block.conv_tp_weights, block)
    arrays |= element_radial_arrays("density", block.density_fn, block)
    arrays |= {"divisor/constant": block.alpha.reshape(1), "divisor/slope": block.beta.reshape(1)}

    gated = block.equivariant_nonlin(torch.ones(1, block.irreps_nonlin.dim))[0]
    gains = gated / torch.sigmoid(torch.ones(()))  # SiLU(1) = σ(1)
    for name, matrix in linear("output", block.linear_2).items():
        arrays[name] = matrix * (gains[0] if name == "output/0" else gains[-1])
    return arrays


def layer_arrays(block: Any, product: Any, readout: Any, head: int) -> Arrays:
    """All of one layer: mace-torch's interaction `block`, its `product` basis and its `readout`."""
    is_nonlinear = BLOCKS[class_name(block)].interaction == "nonlinear"
    arrays = nonlinear_interaction_arrays(block) if is_nonlinear else interaction_arrays(block)
    arrays |= linear("before", block.linear_up) | path_arrays(block.conv_tp)
    return arrays | contraction_arrays(product) | linear("mix", product.linear) | readout_arrays(readout, head)


def lattice(elements: np.ndarray) -> Atoms:
    """Every element, on rattled sites at ordinary distances."""
    count = max(len(elements), 27)
    side = int(np.ceil(count ** (1 / 3) - 1e-9))
    sites = np.array(list(np.ndindex(side, side, side)))[:count]
    generator = np.random.default_rng(0)
    positions = 1.9 * sites + generator.uniform(-0.35, 0.35, (count, 3))
    return Atoms(generator.permutation(np.resize(elements, count)), positions)


def tight_chain(elements: np.ndarray) -> Atoms:
    """Every element, with links of 0.4 to 0.7 of a covalent bond. There the ZBL repulsion is strong."""
    count = max(len(elements), 8)
    generator = np.random.default_rng(1)
    numbers = generator.permutation(np.resize(elements, count))
    radii = covalent_radii[numbers]
    lengths = (radii + np.roll(radii, 1)) * generator.uniform(0.4, 0.7, count)
    directions = generator.uniform(-0.5, 0.5, (count, 3)) + [1, 0, 0]
    links = directions * (lengths / np.linalg.norm(directions, axis=1))[:, None]
    return Atoms(numbers, links.cumsum(axis=0))


def probes(model: Any, head: int) -> Arrays:
    """Two structures with mace-torch's own energy and forces, for the import to match."""
    from mace.calculators import MACECalculator

    elements = model.atomic_numbers.numpy()
    calculator = MACECalculator(models=model, default_dtype="float64", head=head_names(model)[head])
    arrays = {}
    for name, atoms in {"probe": lattice(elements), "close_probe": tight_chain(elements)}.items():
        atoms.calc = calculator
        arrays[f"{name}/numbers"], arrays[f"{name}/positions"] = atoms.numbers, atoms.positions
        arrays[f"{name}/forces"], arrays[f"{name}/energy"] = atoms.get_forces(), atoms.get_potential_energy()
    return arrays


def later_options(model: Any, energy_scale: float) -> dict[str, Any]:
    """The options of range-e3 for the parts that the first MACE did not have."""
    options: dict[str, Any] = {
        "interaction": BLOCKS[class_name(model.interactions[0])].interaction,
        "agnesi": hasattr(model.radial_embedding, "distance_transform"),
        "late_envelope": has_late_envelope(model),
        "shared_products": bool(getattr(model.products[0], "use_agnostic_product", False)),
    }
    frequencies = model.radial_embedding.bessel_fn.bessel_weights.numpy() * float(model.r_max) / np.pi
    if not np.allclose(frequencies, np.arange(1, len(frequencies) + 1), rtol=ROUNDING, atol=0):
        options["bessel_frequencies"] = frequencies.tolist()
    if hasattr(model, "pair_repulsion"):  # mace-torch scales it with the network's energy
        power = int(model.pair_repulsion_fn.p)
        options |= {"zbl": True, "zbl_form": "mace", "zbl_power": power, "zbl_scale": energy_scale}
    return options


def scale_and_shift(model: Any, head: int) -> tuple[float, float]:
    """Of each atom's energy, in eV."""
    if not hasattr(model, "scale_shift"):
        return 1.0, 0.0
    heads = len(head_names(model))
    scale, shift = (values.flatten().expand(heads) for values in (model.scale_shift.scale, model.scale_shift.shift))
    return float(scale[head]), float(shift[head])


def export(model: Any, head: int) -> Arrays:
    """The weights in float64, the probes, and the other facts as JSON."""
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    torch.set_default_dtype(torch.float64)
    model = model.double().requires_grad_(False)
    arrays = linear("embedding", model.node_embedding.linear)
    for layer, (block, product, readout) in enumerate(
        zip(model.interactions, model.products, model.readouts, strict=True)
    ):
        arrays |= {f"layer{layer}/{name}": value for name, value in layer_arrays(block, product, readout, head).items()}
    scale, shift = scale_and_shift(model, head)
    reference_energies = torch.atleast_2d(model.atomic_energies_fn.atomic_energies)[head] + shift
    facts = {
        "format_version": FORMAT_VERSION,
        "dtype": dtype,
        "head": head_names(model)[head],
        "elements": model.atomic_numbers.tolist(),
        "reference_energies": reference_energies.tolist(),
        "energy_scale": scale,
        "mean_neighbours": float(model.interactions[0].avg_num_neighbors),
        "cutoff": float(model.r_max),
        "envelope_power": int(model.radial_embedding.cutoff_fn.p),
        "layers": len(model.interactions),
        "first_residual": BLOCKS[class_name(model.interactions[0])].residual,
        "options": later_options(model, scale),
    }
    arrays |= probes(model, head)
    return {name: np.asarray(value) for name, value in arrays.items()} | {"facts": json.dumps(facts)}


def main() -> None:
    """Export the model that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a .model file of mace-torch, not the _compiled one")
    parser.add_argument("out", type=Path, help="the .npz file to write")
    parser.add_argument("--head", help="the name of one, if the model has several")
    arguments = parser.parse_args()
    if not arguments.model.is_file() or arguments.out.exists():
        parser.error(f"{arguments.model} must be a file, and {arguments.out} must not exist yet")
    try:
        import mace  # noqa: F401 (it sets up the e3nn that the pickle needs)
    except ImportError:
        sys.exit(
            f"error: mace-torch is not installed here ({sys.executable}). Use the Python of your MACE environment."
        )
    try:
        model = torch.load(arguments.model, map_location="cpu", weights_only=False)
    except Exception as error:  # a pickle can raise anything
        sys.exit(f"error: {arguments.model} is damaged, or is no model that this mace-torch knows ({error!r:.200}).")
    if isinstance(model, torch.jit.ScriptModule) or not hasattr(model, "interactions"):
        sys.exit(f"error: {arguments.model} is a checkpoint or a compiled model. Give the plain .model file.")
    require_known_architecture(model)
    arrays = export(model, chosen_head(model, arguments.head))
    with arguments.out.open("xb") as file:
        np.savez_compressed(file, **arrays)


if __name__ == "__main__":
    main()
