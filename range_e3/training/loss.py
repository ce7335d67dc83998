"""The loss: a list of terms, and the options that choose them. Each option is a `--train.` flag."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from functools import cache
from math import inf
from typing import Annotated, Any

import torch
from torch import Tensor

from backbones import Options, Within
from data_lmdb import LABELS, Batch, Label
from range_e3.model.force_field import ForceField, Outputs
from range_e3.options import as_input_errors, options_in, pick_options, without_none
from range_e3.training.terms import LOSS_TERMS, BlockPenalty, Form, LabelError, LossTerm

Weight = Annotated[float, Within(0, inf)]
FLOOR = 1e-20  # under the root, which has no slope at zero


@dataclass(frozen=True, kw_only=True)
class LossOptions(Options):
    """The options of the loss, apart from the weight of each label."""

    loss: Form = "squared"
    """What is made of each error."""
    outlier_factor: Annotated[float, Within(1, inf)] = 10.0
    """The squared loss weighs an error down if it is over this many times the usual one; inf for never."""
    huber_delta: Annotated[float, Within(1e-12, inf)] = 0.01
    """Below this error, in each label's unit, the huber loss is quadratic."""
    gate_penalty: Weight = 1e-4
    """Weight of the long-range block's penalty, which for masters is the size gate's L1 norm."""
    losses: tuple[str, ...] = ()
    """Further terms, by the names that they were registered under."""

    def idle(self) -> list[str]:
        """Each of these belongs to one form of the loss."""
        forms = {"outlier_factor": "squared", "huber_delta": "huber"}
        return [name for name, form in forms.items() if form != self.loss]


class LossConfig:
    """Which terms there are, from the options that are `given`."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = without_none(given)
        self.general = pick_options(LossOptions, self.given)
        self.label_weights = vars(pick_options(_label_weights(tuple(LABELS.values())), self.given))
        with as_input_errors():
            self.further = {name: pick_options(LOSS_TERMS.options_of(name), self.given) for name in self.general.losses}

    @property
    def has_plug_ins(self) -> bool:
        """Whether there is a term of the user's, which may read any label."""
        return any(name not in LOSS_TERMS.built_in for name in self.further)

    def weight_of(self, label: str) -> float:
        """Of that label's mean error."""
        return self.label_weights[f"{label}_weight"]

    def resolved(self) -> dict[str, Any]:
        """Every option of these terms, with its value."""
        values = self.label_weights | vars(self.general)
        for options in self.further.values():
            values |= vars(options)
        return values

    def unused(self) -> list[str]:
        """The given options of terms that `losses` does not name."""
        return [name for name in self.given if name not in self.resolved()]

    def build(self, model: ForceField) -> "Loss":
        """The loss for this `model`."""
        scale = model.calibration.energy_scale
        form, huber_delta = self.general.loss, self.general.huber_delta
        terms: list[LossTerm] = [
            LabelError(name, self.weight_of(name), form, huber_delta) for name in LABELS if self.weight_of(name) > 0
        ]
        terms.append(BlockPenalty(self.general.gate_penalty))
        supplied = {"cutoff": model.config.cutoff, "energy_scale": scale}
        with as_input_errors():
            terms += [LOSS_TERMS.create(name, options, supplied) for name, options in self.further.items()]
        return Loss(terms, scale, form == "squared", self.general.outlier_factor)


@dataclass(frozen=True)
class Loss:
    """sqrt(Σ_terms total / count) / energy_scale + Σ_terms penalty. Unless it `is_squared`, there is no root.

    Either way the gradient keeps its size as errors fall, so one clipping norm serves a whole run.
    """

    terms: Sequence[LossTerm]
    energy_scale: float
    is_squared: bool = True
    outlier_factor: float = inf

    def weighs(self, label: str) -> bool:
        """Whether that label's error is among the terms."""
        return any(isinstance(term, LabelError) and term.label == label for term in self.terms)

    def limit(self, usual_loss: float) -> float:
        """The weighted squared error beyond which a row is an outlier."""
        return (self.outlier_factor * usual_loss * self.energy_scale) ** 2

    def wants_stress(self, batch: Batch) -> bool:
        """Whether any term does."""
        return any(term.wants_stress(batch) for term in self.terms)

    def wants_born_charges(self, batch: Batch) -> bool:
        """Whether any term does."""
        return any(term.wants_born_charges(batch) for term in self.terms)

    def counts(self, batch: Batch) -> Tensor:  # [terms]
        """Each term's `count`."""
        return _stacked([term.count(batch) for term in self.terms], like=batch.positions)

    def totals(self, outputs: Outputs, batch: Batch, limit: Tensor | None = None) -> Tensor:  # [] → [terms]
        """Each term's `total`. The errors of labels are weighed down beyond the `limit`."""
        totals = [
            term.total(outputs, batch, limit) if isinstance(term, LabelError) else term.total(outputs, batch)
            for term in self.terms
        ]
        return _stacked(totals, like=batch.positions)

    def sum_of_means(self, totals: Tensor, counts: Tensor) -> Tensor:  # [terms], [terms] → []
        """Without a unit. It is linear in `totals`, so the batches of a step add up."""
        unit = self.energy_scale**2 if self.is_squared else self.energy_scale
        return (totals / torch.where(counts > 0, counts, 1)).sum() / unit

    def of_data(self, sum_of_means: Tensor) -> Tensor:  # []
        """The loss without the penalties, which is what gets logged."""
        return (sum_of_means + FLOOR).sqrt() if self.is_squared else sum_of_means

    def penalty(self, model: ForceField) -> Tensor | float:
        """The sum of the terms' penalties."""
        return sum(term.penalty(model) for term in self.terms)


def loss_option_owners() -> dict[str, type]:
    """The dataclasses of the built-in options and of every registered or installed term, by title."""
    owners: dict[str, type] = {"default": _label_weights(tuple(LABELS.values())), "": LossOptions}
    return owners | {f"loss {name}": options for name, options in LOSS_TERMS.all_options().items()}


def every_loss_option() -> dict[str, Any]:
    """The options that some term takes, by name."""
    return {name: option for owner in loss_option_owners().values() for name, option in options_in(owner).items()}


@cache
def _label_weights(labels: tuple[Label, ...]) -> type:
    """A dataclass with the field NAME_weight for each of the `labels`. Its docstring is the flags' help."""
    fields = []
    lines = ["The weights of the labels.", "", "Args:"]
    for label in labels:
        name = f"{label.name}_weight"
        unit = f"{label.unit}/atom" if label.extensive else label.unit
        fields.append((name, Weight, field(default=label.loss_weight)))
        lines.append(f"    {name}: Of the error in {unit}, where the data and the model have this label.")
    return make_dataclass("LabelWeights", fields, namespace={"__doc__": "\n".join(lines)}, frozen=True, kw_only=True)


def _stacked(values: Sequence[Tensor | float], like: Tensor) -> Tensor:
    """Plain numbers are filled in on the device, since copying them there would make the host wait."""
    numbers = {value for value in values if not isinstance(value, Tensor)}
    filled = {number: like.new_full((), number) for number in numbers}
    return torch.stack([value.double() if isinstance(value, Tensor) else filled[value] for value in values])
