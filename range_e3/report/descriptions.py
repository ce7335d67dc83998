"""Descriptions of data and models, for people."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from data_lmdb import LABELS, Summary
from data_lmdb.species import symbol_of
from range_e3.model.force_field import ForceField
from range_e3.report.tables import printable


def describe_data(summary: Summary) -> str:
    return _lines(
        {
            "structures": f"{summary.structures} ({summary.periodic} periodic)",
            "atoms in each": _span(summary.atoms_range),
            "elements": ", ".join(summary.elements),
            **{f"with {name}": count for name, count in summary.labelled.items() if count or LABELS[name].essential},
            "energy (eV/atom)": _span(summary.energy_per_atom_range),
            "force RMS (eV/Å)": "-" if summary.force_rms is None else f"{summary.force_rms:.4g}",
            "charge": _span(summary.charge_range),
            "spin multiplicity": _span(summary.spin_range),
            "metadata": ", ".join(summary.metadata_keys) or "-",
            "dropped arrays": ", ".join(f"{key} ({count})" for key, count in summary.dropped.items()) or "-",
        }
    )


def model_facts(model: ForceField) -> dict[str, Any]:
    parameters = sum(weight.numel() for weight in model.parameters())
    config = model.config.to_json()
    return {"parameters": parameters, "config": config, "calibration": asdict(model.calibration)}


def describe_model(facts: Mapping[str, Any]) -> str:
    elements = ", ".join(symbol_of(number) for number in facts["calibration"]["elements"])
    return _lines({"elements": elements, "parameters": facts["parameters"], **facts["config"]})


def _span(bounds: Sequence[float] | None) -> str:
    return "-" if bounds is None else " to ".join(dict.fromkeys(f"{end:.9g}" for end in bounds))


def _lines(facts: Mapping[str, Any]) -> str:
    return "\n".join(f"{name:20}{printable(str(value))}" for name, value in facts.items())
