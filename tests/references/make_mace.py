"""Make mace/*.npz: exports of tiny random mace-torch models, each with that package's results on a periodic structure.

Run it in an environment that has mace-torch 0.3.17. With `--full-size FOLDER`, it writes .model files of the released
sizes and 89 elements there instead, with the same results beside them. Their weights are random too.

The architectures follow the training scripts in github.com/ACEsuit/mace-foundations. No script was found there for
MPA-0, MATPES and MH-0. They are taken to have the blocks of OMAT-0, with the variations that the comments name.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
import torch
from ase import Atoms
from mace import modules
from mace.calculators import MACECalculator

# isort: split
from e3nn import o3  # after mace, which lets torch open e3nn's constants

HERE = Path(__file__).parent
EXPORTER = runpy.run_path(str(HERE.parents[1] / "range_e3" / "model" / "mace_import" / "exporter.py"))

FEW_ELEMENTS = [8, 1, 55, 26, 14]  # not ascending, as ours are
ALL_ELEMENTS = [*range(1, 84), *range(89, 95)]
HEADS = ["first", "second", "third"]
MP_0B = {"first": "RealAgnosticInteractionBlock", "later": "RealAgnosticResidualInteractionBlock"}
DENSITY = {"first": "RealAgnosticDensityInteractionBlock", "later": "RealAgnosticDensityResidualInteractionBlock"}
NONLINEAR = dict.fromkeys(["first", "later"], "RealAgnosticResidualNonLinearInteractionBlock")
ARCHITECTURES = {
    "mp-0b": MP_0B | {"old_pickle": True},
    "mp-0b2-large": DENSITY | {"hidden_degree": 2, "r_max": 5.0, "old_pickle": True},
    "mp-0b3": DENSITY | {"num_bessel": 10},  # and MPA-0
    "omat-0": DENSITY,
    "matpes": DENSITY | {"num_bessel": 10, "trained_frequencies": True},  # as fine-tuning may leave them
    "mh-0": DENSITY | {"heads": HEADS},
    "mh-1": NONLINEAR
    | {
        "heads": HEADS,
        "num_bessel": 10,
        "widening": 4,
        "apply_cutoff": False,
        "use_edge_irreps_first": True,
        "use_agnostic_product": True,
    },
    "late-envelope": DENSITY | {"first": DENSITY["later"], "apply_cutoff": False, "distance_transform": "None"},
}


def random_model(
    elements, channels, first, later, hidden_degree=1, widening=1, trained_frequencies=False, old_pickle=False, **given
):
    """`channels` are those of the messages, and the features have `widening` times as many."""
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    heads = len(given.get("heads", ["Default"]))

    def irreps(count):
        return o3.Irreps([(count, (l, (-1) ** l)) for l in range(hidden_degree + 1)])

    usual = {
        "r_max": 6.0,
        "num_bessel": 8,
        "num_polynomial_cutoff": 5,
        "max_ell": 3,
        "correlation": 3,
        "num_interactions": 2,
        "interaction_cls_first": modules.interaction_classes[first],
        "interaction_cls": modules.interaction_classes[later],
        "hidden_irreps": irreps(widening * channels),
        "edge_irreps": irreps(channels) if widening > 1 else None,
        "MLP_irreps": o3.Irreps("16x0e"),
        "gate": torch.nn.functional.silu,
        "pair_repulsion": True,
        "distance_transform": "Agnesi",
        "num_elements": len(elements),
        "atomic_numbers": elements,
        "avg_num_neighbors": 61.9,
        "atomic_energies": generator.uniform(-9, -1, (heads, len(elements))).squeeze(),
        "atomic_inter_scale": generator.uniform(0.6, 0.9, heads).squeeze().tolist(),
        "atomic_inter_shift": generator.uniform(0.1, 0.2, heads).squeeze().tolist(),
    }
    model = modules.ScaleShiftMACE(**usual | given)
    as_if_trained(model)
    if trained_frequencies:
        frequencies = model.radial_embedding.bessel_fn.bessel_weights
        frequencies *= 1 + 0.05 * torch.randn_like(frequencies)
    if old_pickle:
        del model.heads, model.apply_cutoff, model.radial_embedding.apply_cutoff, model.use_so3
        del model.readouts[-1].num_heads
        for product in model.products:
            del product.use_agnostic_product
    return model


@torch.no_grad()
def as_if_trained(model):
    """Move every weight, and undo the factors 1 / √elements. Otherwise the ZBL term would hide the network."""
    root = len(model.atomic_numbers) ** 0.5
    for name, weight in model.named_parameters():
        weight += 0.2 * torch.randn_like(weight)
        has_elements = "embedding" in name or ("skip_tp" in name and not model.use_edge_irreps_first)
        if has_elements:
            weight *= root


def crystal(elements):
    """A skewed cell that is shorter than the cutoff, with one close pair."""
    generator = np.random.default_rng(2)
    sites = np.array(list(np.ndindex(2, 2, 3))) / [2, 2, 3]
    cell = np.diag([4.4, 4.7, 6.6]) + generator.uniform(-0.4, 0.4, (3, 3))
    atoms = Atoms(np.resize(elements, len(sites)), scaled_positions=sites, cell=cell, pbc=True)
    atoms.positions += generator.uniform(-0.2, 0.2, (len(atoms), 3))
    atoms.set_distance(2, 3, 1.5, fix=0)
    return atoms


def results(model, head):
    atoms = crystal(FEW_ELEMENTS)
    atoms.calc = MACECalculator(models=model, default_dtype="float64", head=head)
    found = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces(), "stress": atoms.get_stress()}
    found |= {"numbers": atoms.numbers, "positions": atoms.positions, "cell": atoms.cell.array}
    return {f"crystal/{name}": value for name, value in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full-size", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", default=ARCHITECTURES, choices=ARCHITECTURES)
    arguments = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    for name in arguments.only:
        architecture = ARCHITECTURES[name]
        head = "second" if "heads" in architecture else "Default"
        if arguments.full_size:
            model = random_model(ALL_ELEMENTS, 128, **architecture)
            torch.save(model, arguments.full_size / f"{name}.model")
            np.savez(arguments.full_size / f"{name}-results.npz", **results(model, head))
            continue
        # The basis of the products is most of a file, so only one model has the released edge degree.
        small = {"max_ell": 3 if name == "omat-0" else 2, "radial_MLP": [6, 5], "MLP_irreps": o3.Irreps("3x0e")}
        model = random_model(FEW_ELEMENTS, 2, **architecture | small)
        EXPORTER["require_known_architecture"](model)
        export = EXPORTER["export"](model, EXPORTER["chosen_head"](model, head))
        np.savez_compressed(HERE / "mace" / f"{name}.npz", **export, **results(model, head))


if __name__ == "__main__":
    main()
