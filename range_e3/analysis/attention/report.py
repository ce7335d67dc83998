"""Run the whole analysis, and write its files."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import ase.io
import numpy as np
from tqdm import tqdm

from data_lmdb import Structure
from data_lmdb.species import new_atoms
from range_e3.analysis.attention import figures
from range_e3.analysis.attention.response import binned, force_response
from range_e3.analysis.attention.weights import STEPS, attention_weights, decompose, fragments_of, gate_curve
from range_e3.model.force_field import ForceField
from range_e3.report.tables import text_table, write_csv

logger = logging.getLogger(__name__)


def analyse_attention(model: ForceField, structures: Mapping[int, Structure], out: Path, probes: int) -> str:
    """`structures` are keyed by their index in the data, and the model is float64. Returns the tables."""
    out.mkdir(parents=True, exist_ok=True)
    tables = []
    if model.config.long_range == "range":
        tables.append(_weights(model, structures, out))
    else:
        logger.info("This model has no masters, so only its force response is measured.")
    if (curve := gate_curve(model)) is not None:
        header = ["atoms", *(f"master_{master}" for master in range(model.config.masters))]
        write_csv(out / "gate.csv", header, ([size, *gate] for size, gate in zip(*curve, strict=True)))
        figures.plot_gate(*curve).savefig(out / "gate.png")
    if probes and any(len(structure.numbers) > 1 for structure in structures.values()):
        tables.append(_response(model, structures.values(), out, probes))
    return "\n\n".join(tables)


def _weights(model: ForceField, structures: Mapping[int, Structure], out: Path) -> str:
    layers, masters = sorted(set(model.config.range_layers or ())), model.config.masters
    arrays, frames, rows = {"layers": np.array(layers)}, [], []
    values: dict[str, list[np.ndarray]] = {step: [] for step in STEPS}
    for index, structure in structures.items():
        frames.append(
            new_atoms(structure.numbers, positions=structure.positions, cell=structure.cell, pbc=structure.pbc)
        )
        frames[-1].info["index"] = index
        frames[-1].set_array("fragment", fragments_of(model, structure))
        for step, weights in attention_weights(model, structure).items():
            arrays[f"{step}_{index}"] = weights
            singular, leading = decompose(weights, masters)
            values[step].append(singular)
            for block, head in np.ndindex(leading.shape[:2]):
                frames[-1].set_array(f"{step}_layer{layers[block]}_head{head}", leading[block, head])
                rows.append([index, step, layers[block], head, *singular[block, head]])
            if len(frames) == 1:
                figures.plot_on_atoms(structure, leading, layers, step).savefig(out / f"{step}.png")

    np.savez_compressed(out / "weights.npz", allow_pickle=False, **arrays)
    ase.io.write(out / "leading_vectors.xyz", frames)
    header = ["structure", "step", "layer", "head", *(f"sigma_{rank + 1}" for rank in range(masters))]
    write_csv(out / "singular_values.csv", header, rows)
    stacked = {step: np.array(found) for step, found in values.items()}
    figures.plot_singular_values(stacked, layers).savefig(out / "singular_values.png")
    table = [["share of the leading singular value", *(f"head {head}" for head in range(model.config.heads))]]
    for step, found in stacked.items():
        for layer, shares in zip(layers, (found[..., 0] / found.sum(-1)).mean(0), strict=True):
            table.append([f"{step}, layer {layer}", *(f"{share:.3f}" for share in shares)])
    return text_table(table)


def _response(model: ForceField, structures: Iterable[Structure], out: Path, probes: int) -> str:
    shown = tqdm(structures, desc="Displacing atoms", leave=False, disable=None, delay=2)
    distances, norms = map(np.concatenate, zip(*(force_response(model, s, probes) for s in shown), strict=True))
    figures.plot_response(distances, norms, model.config.cutoff, model.backbone.num_layers).savefig(
        out / "response.png"
    )
    shells = binned(distances, norms)
    write_csv(out / "response.csv", ["from_angstrom", "pairs", "rms", "largest"], shells)
    rows = [[f"{inner} to {inner + 1}", str(pairs), f"{rms:.1e}", f"{top:.1e}"] for inner, pairs, rms, top in shells]
    return text_table([["distance (Å)", "pairs", "RMS response (eV/Å²)", "largest"], *rows])
