"""Run the whole analysis, and write its files."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np
from ase import Atoms

from data_lmdb import Structure
from data_lmdb.species import new_atoms
from range_e3.analysis.attention import figures
from range_e3.analysis.attention.weights import (
    STEPS,
    Decomposition,
    GateCurve,
    attention_weights,
    decompose,
    fragments_of,
    gate_curve,
)
from range_e3.analysis.response import report_response
from range_e3.long_range import Range
from range_e3.model.force_field import ForceField
from range_e3.report.tables import text_table, write_csv

logger = logging.getLogger(__name__)


class _Attention(NamedTuple):
    """Of one structure."""

    number: int  # its index in the data
    structure: Structure
    fragments: np.ndarray  # [atoms]
    weights: dict[str, np.ndarray]  # by step
    decompositions: dict[str, Decomposition]  # by step


def analyse_attention(model: ForceField, structures: Mapping[int, Structure], out: Path, probes: int) -> str:
    """Write the files of `range-e3 attention` into the folder `out`, and return its tables.

    `model` must be float64, and `structures` are keyed by their index in the data. The force response displaces
    `probes` atoms of each, and is left out if that is 0.
    """
    out.mkdir(parents=True, exist_ok=True)
    tables = []
    if isinstance(model.long_range, Range):
        layers = [int(layer) for layer in model.long_range.blocks]
        found = [_attend(model, number, structure) for number, structure in structures.items()]
        _write_weights(found, layers, out)
        _write_leading_vectors(found, layers, out)
        tables.append(_report_singular_values(found, layers, out))
    else:
        logger.info("This model has no masters, so only its force response is measured.")

    curve = gate_curve(model)
    if curve is not None:
        _write_gate(curve, out)

    has_pairs = any(len(structure.numbers) > 1 for structure in structures.values())
    if probes > 0 and has_pairs:
        tables.append(report_response(model, structures.values(), out, probes))
    return "\n\n".join(tables)


def _attend(model: ForceField, number: int, structure: Structure) -> _Attention:
    weights = attention_weights(model, structure)
    _, _, masters, _ = weights["aggregate"].shape
    decompositions = {step: decompose(weights[step], masters) for step in STEPS}
    return _Attention(number, structure, fragments_of(model, structure), weights, decompositions)


def _write_weights(found: Sequence[_Attention], layers: Sequence[int], out: Path) -> None:
    arrays = {"layers": np.array(layers)}
    for attention in found:
        for step in STEPS:
            arrays[f"{step}_{attention.number}"] = attention.weights[step]
    np.savez_compressed(out / "weights.npz", allow_pickle=False, **arrays)


def _write_leading_vectors(found: Sequence[_Attention], layers: Sequence[int], out: Path) -> None:
    """As columns for all structures, and as pictures for the first."""
    ase.io.write(out / "leading_vectors.xyz", [_with_leading_vectors(attention, layers) for attention in found])
    first = found[0]
    for step in STEPS:
        vectors = first.decompositions[step].leading_vector
        figures.plot_on_atoms(first.structure, vectors, layers, step).savefig(out / f"{step}.png")


def _with_leading_vectors(attention: _Attention, layers: Sequence[int]) -> Atoms:
    structure = attention.structure
    atoms = new_atoms(structure.numbers, positions=structure.positions, cell=structure.cell, pbc=structure.pbc)
    atoms.info["index"] = attention.number
    atoms.set_array("fragment", attention.fragments)
    for step in STEPS:
        for layer, by_head in zip(layers, attention.decompositions[step].leading_vector, strict=True):
            for head, vector in enumerate(by_head):
                atoms.set_array(f"{step}_layer{layer}_head{head}", vector)
    return atoms


def _report_singular_values(found: Sequence[_Attention], layers: Sequence[int], out: Path) -> str:
    """Write their table and their plot, and return a table of the mean σ_1 / Σ σ_n."""
    values = {}  # for each step, [structures, blocks, heads, masters]
    for step in STEPS:
        values[step] = np.array([attention.decompositions[step].singular_values for attention in found])
    _, _, heads, masters = values["aggregate"].shape

    header = ["structure", "step", "layer", "head", *(f"sigma_{rank}" for rank in range(1, masters + 1))]
    rows = []
    for attention in found:
        rows += _singular_value_rows(attention, layers)
    write_csv(out / "singular_values.csv", header, rows)
    figures.plot_singular_values(values, layers).savefig(out / "singular_values.png")

    table = [["share of the leading singular value", *(f"head {head}" for head in range(heads))]]
    for step in STEPS:
        leading_shares = values[step][..., 0] / values[step].sum(-1)
        for layer, by_head in zip(layers, leading_shares.mean(0), strict=True):
            table.append([f"{step}, layer {layer}", *(f"{share:.3f}" for share in by_head)])
    return text_table(table)


def _singular_value_rows(attention: _Attention, layers: Sequence[int]) -> list[list]:
    rows = []
    for step in STEPS:
        for layer, by_head in zip(layers, attention.decompositions[step].singular_values, strict=True):
            for head, singular_values in enumerate(by_head):
                rows.append([attention.number, step, layer, head, *singular_values])
    return rows


def _write_gate(curve: GateCurve, out: Path) -> None:
    _, masters = curve.gate.shape
    header = ["atoms", *(f"master_{master}" for master in range(masters))]
    write_csv(out / "gate.csv", header, zip(curve.sizes, *curve.gate.T, strict=True))
    figures.plot_gate(curve).savefig(out / "gate.png")
